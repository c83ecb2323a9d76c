//! The two block-sparse products.

use moe_core::{DType, Result, View};
use moe_sparse::contract::{self, SampledMatmulRequest, SparseMatmulRequest};

use super::kernels::{BlockMatmul, Common};
use super::operands::{Index, Stack, sources};
use crate::Cuda;
use crate::ops::arguments::Arguments;

/// `out = left * transpose(right)`, as block_matmul.cu takes it.
struct Product<'a> {
    out: View<'a, Cuda>,
    /// With their names.
    factors: [(&'static str, View<'a, Cuda>); 2],
    index: contract::Index<'a, Cuda>,
    sources: Option<View<'a, Cuda>>,
    sampled: bool,
}

pub(super) fn sparse_matmul(cuda: &Cuda, request: SparseMatmulRequest<'_, Cuda>) -> Result<()> {
    let SparseMatmulRequest { out, index, values, sources, x, .. } = request;
    let factors = [("values", values), ("dense", x.transpose(2, 3)?)];
    Product { out: out.view(), factors, index, sources, sampled: false }
        .run(cuda, cuda.arguments("sparse_matmul"))
}

pub(super) fn sampled_matmul(cuda: &Cuda, request: SampledMatmulRequest<'_, Cuda>) -> Result<()> {
    let SampledMatmulRequest { out, index, left, right, .. } = request;
    let factors = [("a", left), ("b", right)];
    Product { out: out.view(), factors, index, sources: None, sampled: true }
        .run(cuda, cuda.arguments("masked_matmul"))
}

impl Product<'_> {
    fn run(self, cuda: &Cuda, arguments: Arguments<'_>) -> Result<()> {
        let Self { out, factors: [(left_name, left), (right_name, right)], index: pattern, sampled, .. } =
            self;
        let (batches, block, dtypes) =
            (out.shape()[0], pattern.block, [out.dtype(), left.dtype(), right.dtype()]);
        let (length, units, width) = match sampled {
            true => (left.shape()[3], out.shape()[1], block),
            false => (out.shape()[3], pattern.falling_lengths.len(), out.shape()[3]),
        };
        let columns =
            if sampled { BlockMatmul::tile_rows(block) } else { width.next_power_of_two().clamp(64, 128) };
        let tiles = batches * units * (block / BlockMatmul::tile_rows(block)) * width.div_ceil(columns);

        let [(left_turned, left_aligned), (right_turned, right_aligned)] =
            [orientation(arguments, left_name, left)?, orientation(arguments, right_name, right)?];
        let tensor_cores =
            dtypes[1] == dtypes[2] && dtypes[1] != DType::F32 && cuda.context.target.features >= 80;
        let (transposed, aligned) =
            ([left_turned, right_turned], tensor_cores && left_aligned && right_aligned);
        let kernel = BlockMatmul {
            common: Common { dtypes, block },
            sampled,
            columns,
            transposed,
            tensor_cores,
            aligned,
        };

        let (out, index) = (Stack::new(arguments, "out", out)?, Index::new(arguments, pattern, batches)?);
        let (left, right) =
            (Stack::new(arguments, left_name, left)?, Stack::new(arguments, right_name, right)?);
        let sources = sources(arguments, self.sources)?;
        // SAFETY: the core checked the shapes, and the pattern is valid.
        unsafe { cuda.launch(kernel, tiles, (out, left, right, index, sources, length as i32)) }
    }
}

/// Whether an operand's lines lie closer together than its inputs, and whether it is aligned that way round.
fn orientation(arguments: Arguments<'_>, name: &str, operand: View<'_, Cuda>) -> Result<(bool, bool)> {
    let is_transposed = operand.layout().strides()[2] < operand.layout().strides()[3];
    let stored = if is_transposed { operand.transpose(2, 3)? } else { operand };
    Ok((is_transposed, Stack::new(arguments, name, stored)?.is_aligned()))
}
