//! CSR and block-sparse tensors.

mod attention;
mod blocks;
mod csr;
mod elements;
mod kernels;
mod operands;
mod softmax;

use moe_core::{Layout, Result};
use moe_sparse::contract::{
    AttentionBackwardRequest, AttentionRequest, AttentionShape, ElementwiseRequest, MoveRequest,
    SampledMatmulRequest, SoftmaxBackwardRequest, SoftmaxRequest, SparseMatmulRequest, SparseOps,
};

use crate::Cuda;

/// A sample of the programs that these ops can ask for on `target`.
#[cfg(test)]
pub(crate) fn programs(target: crate::jit::nvrtc::Target) -> Vec<crate::jit::Program> {
    [kernels::programs(target), attention::programs(target)].concat()
}

impl SparseOps for Cuda {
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
        softmax::forward(self, request)
    }

    fn sparse_softmax_backward(&self, request: SoftmaxBackwardRequest<'_, Self>) -> Result<()> {
        softmax::backward(self, request)
    }

    fn move_entries(&self, request: MoveRequest<'_, Self>) -> Result<()> {
        elements::move_entries(self, request)
    }

    fn elementwise(&self, request: ElementwiseRequest<'_, Self>) -> Result<()> {
        elements::elementwise(self, request)
    }

    fn attention_scratch(&self, shape: AttentionShape<'_, Self>) -> Result<Vec<Layout>> {
        attention::scratch(self, shape)
    }

    fn attention(&self, request: AttentionRequest<'_, Self>) -> Result<()> {
        attention::forward(self, request)
    }

    fn attention_backward(&self, request: AttentionBackwardRequest<'_, Self>) -> Result<()> {
        attention::backward(self, request)
    }
}
