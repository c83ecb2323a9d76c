//! Quantised weights as a dense tensor.

use moe_core::Result;
use moe_core::contract::DequantizeRequest;

use crate::Cpu;
use crate::formats::{MAX_BLOCK, QuantizedMatrix};
use crate::matrix::MatrixMut;
use crate::parallel::for_each_range;
use crate::simd::with_simd;

/// The weights that are decoded at a time. They are whole blocks of any format, and stay in L1.
const PIECE: usize = 4 * MAX_BLOCK;

pub(super) fn dequantize(cpu: &Cpu, request: DequantizeRequest<'_, Cpu>) -> Result<()> {
    let DequantizeRequest { out, weights, .. } = request;
    let (rows, columns) = (out.shape()[1], out.shape()[2]);
    let matrices = MatrixMut::stack(out)
        .enumerate()
        .map(|(expert, out)| Ok((out, QuantizedMatrix::new(weights, expert)?)));
    let matrices = matrices.collect::<Result<Vec<_>>>()?;
    for_each_range(matrices.len() * rows, columns * size_of::<f32>(), |range| {
        let mut values = [0.0; PIECE];
        with_simd!(cpu, |simd| for index in range {
            let ((out, weights), row) = (&matrices[index / rows], index % rows);
            for start in (0..columns).step_by(PIECE) {
                let values = &mut values[..PIECE.min(columns - start)];
                weights.read::<_, false>(simd, row, start..start + values.len(), values);
                // SAFETY: each row is in one range, and so has one thread.
                unsafe { out.write(simd, row, start, values) };
            }
        });
    });
    Ok(())
}
