//! Batched CSR and block-sparse tensors in f32, f16 and bf16, with gradients.
//!
//! | [`Format`] | Dense shape | [`Pattern`] | Values |
//! |---|---|---|---|
//! | `Csr` | `[B, M, N]` | one for the whole batch | `[B, entries]` |
//! | `Blocks(b)` | `[B, C, M, N]` | one for each of `C` heads | `[B, entries, b, b]` |
//!
//! An *entry* is a stored element, or a stored block. Entries are in order of head, row and column. Dense operands
//! have the same leading axes, written `...`, and any strides. Each tensor of an op may have its own dtype.
//!
//! The `_into` form of an op never allocates on the device, reads back or waits, once any [`Pattern::transpose`] that
//! it needs has been built. Where the result is sparse, it takes the values alone as its destination. To write a back
//! end, see [`contract`].

#![forbid(unsafe_code)]

pub mod contract;

mod arithmetic;
mod attention;
mod check;
mod dense;
mod dense_mask;
#[cfg(feature = "files")]
mod file;
mod masked_matmul;
mod matmul;
mod pattern;
mod softmax;
mod tensor;
mod view;

pub use arithmetic::{add, add_into, mul, mul_into, scale, scale_into};
pub use attention::{Attention, AttentionBuilder, AttentionGradients};
pub use contract::SparseBackend;
pub use dense::{sample, sample_into, to_dense, to_dense_into};
pub use dense_mask::{dense_masked_matmul, dense_masked_matmul_backward};
pub use masked_matmul::{masked_matmul, masked_matmul_backward, masked_matmul_into};
pub use matmul::{
    dense_sparse_matmul, dense_sparse_matmul_backward, dense_sparse_matmul_into, sparse_dense_matmul,
    sparse_dense_matmul_backward, sparse_dense_matmul_into,
};
pub use pattern::{Format, Pattern};
pub use softmax::{SoftmaxOptions, softmax, softmax_backward, softmax_backward_into, softmax_into};
pub use tensor::SparseTensor;
pub use view::SparseView;
