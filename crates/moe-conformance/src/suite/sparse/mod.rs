//! The cases for CSR and block-sparse tensors. Examples named `xformers_*` are the tests of that library.

mod attention;
mod dense_mask;
mod fused;
mod known;
mod masked_matmul;
mod matmul;
mod oracle;
mod patterns;
mod refusals;
mod softmax;
mod tensors;

use moe_sparse::SparseBackend;

use super::{Suite, misuse};

pub(super) fn add_all<B: SparseBackend>(suite: &mut Suite, device: &B) {
    suite.add_case(device, masked_matmul::MaskedMatmul::check);
    suite.add_case(device, matmul::Matmul::check);
    suite.add_case(device, softmax::Softmax::check);
    suite.add_case(device, tensors::Tensors::check);
    suite.add_case(device, dense_mask::DenseMask::check);
    suite.add_case(device, attention::Attention::check);
    fused::add_all(suite, device);
    suite.add_scenarios(device, "misuse", misuse::sparse_ops());
    suite.add_scenarios(device, "sparse_known", known::all());
    suite.add_scenarios(device, "sparse_refusals", refusals::all());
}
