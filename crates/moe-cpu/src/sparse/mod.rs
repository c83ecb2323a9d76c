//! CSR and block-sparse tensors: everything of the crate `moekit-sparse`.

mod attention;
mod blocks;
mod csr;
mod dense_rows;
mod elements;
mod operands;
mod panels;
mod row_softmax;
mod unpacked;

use moe_core::{Layout, Result};
use moe_sparse::contract::{
    AttentionBackwardRequest, AttentionRequest, AttentionShape, ElementwiseRequest, MoveRequest,
    SampledMatmulRequest, SoftmaxBackwardRequest, SoftmaxRequest, SparseMatmulRequest, SparseOps,
};
pub use moe_sparse::*;

use crate::Cpu;

impl SparseOps for Cpu {
    fn sampled_matmul(&self, request: SampledMatmulRequest<'_, Self>) -> Result<()> {
        if request.index.block == 1 {
            csr::sampled_matmul(self, request)
        } else {
            blocks::sampled_matmul(self, request)
        }
    }

    fn sparse_matmul(&self, request: SparseMatmulRequest<'_, Self>) -> Result<()> {
        if request.index.block == 1 {
            csr::sparse_matmul(self, request)
        } else {
            blocks::sparse_matmul(self, request)
        }
    }

    fn sparse_softmax(&self, request: SoftmaxRequest<'_, Self>) -> Result<()> {
        row_softmax::forward(self, request)
    }

    fn sparse_softmax_backward(&self, request: SoftmaxBackwardRequest<'_, Self>) -> Result<()> {
        row_softmax::backward(self, request)
    }

    fn move_entries(&self, request: MoveRequest<'_, Self>) -> Result<()> {
        elements::move_entries(self, request)
    }

    fn elementwise(&self, request: ElementwiseRequest<'_, Self>) -> Result<()> {
        elements::elementwise(self, request)
    }

    fn attention_scratch(&self, shape: AttentionShape<'_, Self>) -> Result<Vec<Layout>> {
        attention::scratch(shape)
    }

    fn attention(&self, request: AttentionRequest<'_, Self>) -> Result<()> {
        attention::forward(self, request)
    }

    fn attention_backward(&self, request: AttentionBackwardRequest<'_, Self>) -> Result<()> {
        attention::backward(self, request)
    }
}
