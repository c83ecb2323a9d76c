//! Rows and weights in E4M3, with a scale for each block.

use moe_core::contract::{QuantizeWeightsRequest, SCALE_BLOCK};
use moe_core::{Result, ViewMut};

use super::scales::{largest_finite, scale_of};
use crate::Cpu;
use crate::matrix::{Matrix, MatrixMut};
use crate::parallel::{for_each_range, for_each_task};
use crate::simd::floats::E4M3;
use crate::simd::with_simd;

const LARGEST: f32 = 448.0;

/// Unlike in a conversion, infinity does not saturate: it must reach the token's output.
#[inline(always)]
fn code(value: f32, scale: f32) -> u8 {
    E4M3.encode(if value.is_finite() { value / scale } else { f32::NAN })
}

/// See [`ExpertsOps::quantize_rows`](moe_core::contract::ExpertsOps::quantize_rows).
pub(super) fn quantize_rows(cpu: &Cpu, [values, scales]: [ViewMut<'_, Cpu>; 2], x: Matrix<'_>) {
    let (values, scales) = (MatrixMut::new(values), MatrixMut::new(scales));
    for_each_range(x.rows(), x.columns() * x.dtype().size(), |rows| {
        let mut buffer = [0.0; SCALE_BLOCK];
        with_simd!(cpu, |simd| for row in rows {
            for column in (0..x.columns()).step_by(SCALE_BLOCK) {
                let block = &mut buffer[..SCALE_BLOCK.min(x.columns() - column)];
                x.read(simd, row, column, block);
                let scale = scale_of(largest_finite(block), LARGEST);
                // SAFETY: each row is in one range, and so has one thread.
                unsafe {
                    scales.write_raw(row, column / SCALE_BLOCK, &[scale], |scale| scale);
                    values.write_raw(row, column, block, |value| code(value, scale));
                }
            }
        });
    });
}

pub(super) fn quantize_weights(cpu: &Cpu, request: QuantizeWeightsRequest<'_, Cpu>) -> Result<()> {
    let QuantizeWeightsRequest { weights, codes, scales, transposed, .. } = request;
    let matrices = (0..weights.shape()[0]).map(|expert| weights.select(expert).map(Matrix::new));
    let matrices = matrices.collect::<Result<Vec<_>>>()?;
    let stacks = |planes: [_; 2]| planes.map(|plane| Vec::from_iter(MatrixMut::stack(plane)));
    let ([codes, scales], transposed) = (stacks([codes, scales]), transposed.map(stacks));
    let [down, across] = [1, 2].map(|axis| weights.shape()[axis].div_ceil(SCALE_BLOCK));
    for_each_task(matrices.len() * down * across, |task| {
        let (expert, block_row, block_column) = (task / (down * across), task / across % down, task % across);
        let (matrix, top, left) = (&matrices[expert], block_row * SCALE_BLOCK, block_column * SCALE_BLOCK);
        let (height, width) =
            (SCALE_BLOCK.min(matrix.rows() - top), SCALE_BLOCK.min(matrix.columns() - left));
        let (mut buffer, mut block) = ([0.0; SCALE_BLOCK], [[0; SCALE_BLOCK]; SCALE_BLOCK]);
        let (values, mut largest) = (&mut buffer[..width], 0);
        // SAFETY: each block of each output belongs to one task.
        with_simd!(cpu, |simd| unsafe {
            for row in top..top + height {
                matrix.read(simd, row, left, values);
                largest = largest_finite(values).max(largest);
            }
            let scale = scale_of(largest, LARGEST);
            scales[expert].write_raw(block_row, block_column, &[scale], |scale| scale);
            for (row, line) in (top..).zip(&mut block[..height]) {
                matrix.read(simd, row, left, values);
                line.iter_mut().zip(&*values).for_each(|(slot, &value)| *slot = code(value, scale));
                codes[expert].write_raw(row, left, &line[..width], |code| code);
            }
            if let Some([codes, scales]) = &transposed {
                scales[expert].write_raw(block_column, block_row, &[scale], |scale| scale);
                let lines = block.each_ref();
                for column in 0..width {
                    codes[expert].write_raw(left + column, top, &lines[..height], |line| line[column]);
                }
            }
        });
    });
    Ok(())
}
