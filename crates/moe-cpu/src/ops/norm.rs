//! The RMS norm, and its gradients.

use moe_core::Result;
use moe_core::contract::{RmsNorm, RmsNormBackwardRequest, RmsNormRequest};

use crate::Cpu;
use crate::activation::LINE;
use crate::matrix::{Matrix, MatrixMut};
use crate::memory::zeroed;
use crate::parallel::try_for_each_range;
use crate::simd::floats::sum;
use crate::simd::{Simd, with_simd};

/// The mean of the products, in partial sums that vectorise.
#[inline(always)]
fn mean_product(left: &[f32], right: &[f32]) -> f32 {
    let mut partial = [0.0; LINE];
    for (left, right) in left.chunks(LINE).zip(right.chunks(LINE)) {
        partial.iter_mut().zip(left).zip(right).for_each(|((sum, left), right)| *sum += left * right);
    }
    sum(&mut partial) / left.len() as f32
}

/// Reads a row of `x` and normalises it, without the weight. Returns the factor that this took.
#[inline(always)]
fn read_normalized(simd: impl Simd, x: &Matrix<'_>, row: usize, epsilon: f32, values: &mut [f32]) -> f32 {
    x.read(simd, row, 0, values);
    let factor = (mean_product(values, values) + epsilon).sqrt().recip();
    values.iter_mut().for_each(|value| *value *= factor);
    factor
}

pub(super) fn rms_norm(cpu: &Cpu, request: RmsNormRequest<'_, Cpu>) -> Result<()> {
    let RmsNorm { x, weight, epsilon, .. } = request.norm;
    let (out, [x, weight]) = (MatrixMut::new(request.out), [x, weight].map(Matrix::new));
    try_for_each_range(x.rows(), 8 * x.columns(), |rows| {
        let mut values = zeroed::<f32>(x.columns())?;
        with_simd!(cpu, |simd| for row in rows {
            read_normalized(simd, &x, row, epsilon, &mut values);
            weight.merge(simd, 0, 0, &mut values, |value, weight| value * weight);
            // SAFETY: each row is in one range, and so has one thread.
            unsafe { out.write(simd, row, 0, &values) };
        });
        Ok(())
    })
}

pub(super) fn rms_norm_backward(cpu: &Cpu, request: RmsNormBackwardRequest<'_, Cpu>) -> Result<()> {
    let RmsNormBackwardRequest { out, add, weight_terms, gradient, norm, .. } = request;
    let [out, weight_terms] = [out, weight_terms].map(|view| view.map(MatrixMut::new));
    let [gradient, x, weight] = [gradient, norm.x, norm.weight].map(Matrix::new);
    try_for_each_range(x.rows(), 16 * x.columns(), |rows| {
        let (mut normalized, mut results) = (zeroed::<f32>(x.columns())?, zeroed::<f32>(x.columns())?);
        with_simd!(cpu, |simd| for row in rows {
            let factor = read_normalized(simd, &x, row, norm.epsilon, &mut normalized);
            if let Some(out) = &out {
                gradient.read(simd, row, 0, &mut results);
                weight.merge(simd, 0, 0, &mut results, |gradient, weight| gradient * weight);
                let mean = mean_product(&results, &normalized);
                results
                    .iter_mut()
                    .zip(&normalized)
                    .for_each(|(result, value)| *result = (*result - value * mean) * factor);
                // SAFETY: each row is in one range, and so has one thread.
                unsafe {
                    if add {
                        out.add_to(simd, row, 0, &mut results);
                    }
                    out.write(simd, row, 0, &results);
                }
            }
            if let Some(weight_terms) = &weight_terms {
                gradient.merge(simd, row, 0, &mut normalized, |value, gradient| value * gradient);
                // SAFETY: as above.
                unsafe { weight_terms.write(simd, row, 0, &normalized) };
            }
        });
        Ok(())
    })
}
