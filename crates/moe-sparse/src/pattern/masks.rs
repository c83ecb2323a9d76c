//! Patterns from and to dense masks.

use moe_core::contract::Device;
use moe_core::{Backend, DType, Result, Tensor, View, convert};

use super::{CHECK, Format, Grid, Pattern, Structure};
use crate::check::zeros;

impl<B: Backend> Pattern<B> {
    /// An entry wherever `mask`, of any dtype, is not zero. It is `[M, N]`, or for blocks `[C, M, N]`, and a block is
    /// stored whole if any of it is set.
    pub fn from_mask<'a>(device: &B, mask: impl Into<View<'a, B>>, format: Format) -> Result<Self> {
        let mask = mask.into();
        Self::covering(device, mask, Grid::new(format, "mask", mask.shape())?, format.block())
    }

    /// A block of `block` by `block` wherever `layout`, `[C, M / block, N / block]` of any dtype, is not zero.
    pub fn from_layout<'a>(device: &B, layout: impl Into<View<'a, B>>, block: usize) -> Result<Self> {
        let (layout, format) = (layout.into(), Format::Blocks(block));
        CHECK.axes("layout", layout.shape(), &[("heads", None), ("rows", None), ("columns", None)])?;
        let (shape, block) = (layout.shape(), format.checked_block()?);
        let shape = [shape[0], shape[1].saturating_mul(block), shape[2].saturating_mul(block)];
        Self::covering(device, layout, Grid::new(format, "layout", &shape)?, 1)
    }

    /// The places that are not zero in any of the copies of `grid` in `view`, where a place is `side` by `side`.
    pub(crate) fn covering(device: &B, view: View<'_, B>, grid: Grid, side: usize) -> Result<Self> {
        let (dtype, bytes) = (view.dtype(), convert(device, view, view.dtype())?.to_bytes()?);
        if bytes.is_empty() {
            return Self::upload(device, Structure::from_runs(grid, |_| None)?);
        }
        let mut is_set = zeros::<bool>(grid.lines().saturating_mul(grid.columns))?;
        let row_bytes = grid.columns * side * dtype.size();
        for (row, bytes) in bytes.chunks_exact(row_bytes).enumerate() {
            let flags = &mut is_set[row / side % grid.lines() * grid.columns..][..grid.columns];
            for (flag, run) in flags.iter_mut().zip(bytes.chunks_exact(side * dtype.size())) {
                *flag |= run.chunks_exact(dtype.size()).any(|element| !is_zero(dtype, element));
            }
        }
        let runs_of = |line: usize| {
            let flags = is_set[line * grid.columns..][..grid.columns].iter().enumerate();
            flags.filter(|(_, flag)| **flag).map(|(column, _)| column..column + 1)
        };
        Self::upload(device, Structure::from_runs(grid, runs_of)?)
    }
}

impl<B: Device> Pattern<B> {
    /// A u8 for each place, 1 at the entries: the mask `[M, N]` of CSR, or the layout `[C, M / block, N / block]`.
    pub fn to_mask(&self) -> Result<Tensor<B>> {
        let grid = self.structure().grid;
        let mut flags = zeros::<u8>(grid.lines().saturating_mul(grid.columns))?;
        self.coordinates().for_each(|[line, column]| flags[line * grid.columns + column] = 1);
        Tensor::adopt(self.device(), DType::U8, flags, &self.dense_shape(0, [grid.rows, grid.columns])[1..])
    }
}

/// For the little-endian bytes of one element. A float's sign does not count.
fn is_zero(dtype: DType, element: &[u8]) -> bool {
    let (last, magnitude) = (element.len() - 1, if dtype.is_float() { 0x7f } else { 0xff });
    element[last] & magnitude == 0 && element[..last].iter().all(|&byte| byte == 0)
}
