//! The cases for CSR and block-sparse tensors. Examples named `xformers_*` are the tests of that library.

mod attention;
mod dense_mask;
mod known;
mod masked_matmul;
mod matmul;
mod oracle;
mod patterns;
mod refusals;
mod softmax;
mod tensors;

use moe_sparse::SparseBackend;

use super::Suite;

pub(super) fn add_all<B: SparseBackend>(suite: &mut Suite, device: &B) {
    suite.add_case::<B, masked_matmul::MaskedMatmul>(device);
    suite.add_case::<B, matmul::Matmul>(device);
    suite.add_case::<B, softmax::Softmax>(device);
    suite.add_case::<B, tensors::Tensors>(device);
    suite.add_case::<B, dense_mask::DenseMask>(device);
    suite.add_case::<B, attention::Attention>(device);
    suite.add_scenarios(device, "sparse_known", known::all());
    suite.add_scenarios(device, "sparse_refusals", refusals::all());
}
