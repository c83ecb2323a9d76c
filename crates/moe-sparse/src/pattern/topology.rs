//! The block-diagonal pattern of a layer's experts.

use moe_core::{Backend, DType, Result, View};

use super::{CHECK, Format, Grid, Pattern, Structure};

impl<B: Backend> Pattern<B> {
    /// MegaBlocks' `topology`, whose result is this pattern's [`columns`](Self::columns).
    ///
    /// It has one head of `rows` by `E * columns` blocks. `padded_bins`, i32 or i64 `[E]`, says where each expert's rows
    /// of elements end, on whole blocks. Expert `e` has the columns `e * columns..(e + 1) * columns`, and rows past the
    /// last expert are empty.
    pub fn topology<'a>(
        device: &B,
        padded_bins: impl Into<View<'a, B>>,
        block: usize,
        rows: usize,
        columns: usize,
    ) -> Result<Self> {
        let (bins, format) = (padded_bins.into(), Format::Blocks(block));
        CHECK.axes("padded_bins", bins.shape(), &[("experts", None)])?;
        let ends: Vec<i64> = match bins.dtype() {
            DType::I32 => bins.to_vec::<i32>(device)?.into_iter().map(i64::from).collect(),
            DType::I64 => bins.to_vec(device)?,
            dtype => return Err(CHECK.error(format!("`padded_bins` is {dtype}, expected i32 or i64"))),
        };
        let block = format.checked_block()?;
        let height = CHECK.extent("`rows` times `block`", rows.saturating_mul(block))?;
        let width = columns.saturating_mul(block).saturating_mul(ends.len());
        let width = CHECK.extent("`columns` times `block` times the experts", width)?;
        for (expert, (&start, &end)) in [0].iter().chain(&ends).zip(&ends).enumerate() {
            CHECK.that((start..=height as i64).contains(&end) && end % block as i64 == 0, || {
                format!("`padded_bins` takes expert {expert} from row {start} to {end}, which is not whole blocks of {block} within {height} rows")
            })?;
        }
        let run_of = |row: usize| {
            let expert = ends.partition_point(|&end| end <= (row * block) as i64);
            (expert < ends.len()).then(|| expert * columns..(expert + 1) * columns)
        };
        Self::upload(
            device,
            Structure::from_runs(Grid::new(format, "padded_bins", &[1, height, width])?, run_of)?,
        )
    }
}
