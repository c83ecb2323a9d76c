//! Activations and their gradients, as passes of their own.

use moe_core::Result;
use moe_core::contract::{
    ActivateBackwardRequest, ActivateRequest, ActivationOps, RmsNormBackwardRequest, RmsNormRequest,
};

use crate::Cpu;
use crate::activation::{ActivationKernel, LINE, Line};
use crate::matrix::{Matrix, MatrixMut, indices};
use crate::parallel::for_each_range;
use crate::simd::floats::sum;
use crate::simd::{Simd, with_simd};

/// `length` columns of each half of a row of pre-activations, from `start` on, and then zeros.
#[inline(always)]
fn read_operands(
    simd: impl Simd,
    kernel: &ActivationKernel,
    x: &Matrix<'_>,
    row: usize,
    start: usize,
    length: usize,
) -> [Line; 2] {
    let (mut operands, width) = ([[0.0; LINE]; 2], x.columns() / kernel.operands());
    for (half, line) in operands[..kernel.operands()].iter_mut().enumerate() {
        x.read(simd, row, half * width + start, &mut line[..length]);
    }
    operands
}

struct Backward<'a> {
    kernel: ActivationKernel,
    out: MatrixMut<'a>,
    gradient: Matrix<'a>,
    x: Matrix<'a>,
    weighted: Option<MatrixMut<'a>>,
}

impl Backward<'_> {
    /// Writes one row of each output, and returns the dot product of its activation and its gradient.
    ///
    /// # Safety
    /// No other thread may use that row.
    #[inline(always)]
    unsafe fn row(&self, simd: impl Simd, row: usize, weight: f32) -> f32 {
        let (width, mut partial) = (self.gradient.columns(), [0.0; LINE]);
        for start in (0..width).step_by(LINE) {
            let (length, mut gradients) = (LINE.min(width - start), [0.0; LINE]);
            self.gradient.read(simd, row, start, &mut gradients[..length]);
            let operands = read_operands(simd, &self.kernel, &self.x, row, start, length);
            let mut weighted_gradients = gradients;
            weighted_gradients.iter_mut().for_each(|gradient| *gradient *= weight);
            let (mut values, grad_operands) =
                self.kernel.backward(simd, operands.each_ref(), &weighted_gradients);
            for index in 0..LINE {
                partial[index] += values[index] * gradients[index];
                values[index] *= weight;
            }
            // SAFETY: the caller's promise.
            unsafe {
                for (half, line) in grad_operands[..self.kernel.operands()].iter().enumerate() {
                    self.out.write(simd, row, half * width + start, &line[..length]);
                }
                if let Some(weighted) = &self.weighted {
                    weighted.write(simd, row, start, &values[..length]);
                }
            }
        }
        sum(&mut partial)
    }
}

impl ActivationOps for Cpu {
    fn rms_norm(&self, request: RmsNormRequest<'_, Self>) -> Result<()> {
        super::norm::rms_norm(self, request)
    }

    fn rms_norm_backward(&self, request: RmsNormBackwardRequest<'_, Self>) -> Result<()> {
        super::norm::rms_norm_backward(self, request)
    }

    fn activate(&self, request: ActivateRequest<'_, Self>) -> Result<()> {
        let kernel = ActivationKernel::new(request.activation);
        let (out, x) = (MatrixMut::new(request.out), Matrix::new(request.x));
        for_each_range(x.rows(), 4 * x.columns(), |rows| {
            with_simd!(self, |simd| for row in rows {
                for start in (0..out.columns()).step_by(LINE) {
                    let length = LINE.min(out.columns() - start);
                    let operands = read_operands(simd, &kernel, &x, row, start, length);
                    let values = kernel.forward(simd, operands.each_ref());
                    // SAFETY: each row is in one range, and so has one thread.
                    unsafe { out.write(simd, row, start, &values[..length]) };
                }
            });
        });
        Ok(())
    }

    fn activate_backward(&self, request: ActivateBackwardRequest<'_, Self>) -> Result<()> {
        let ActivateBackwardRequest { out, gradient, x, activation, mut routed, .. } = request;
        let backward = Backward {
            kernel: ActivationKernel::new(activation),
            out: MatrixMut::new(out),
            gradient: Matrix::new(gradient),
            x: Matrix::new(x),
            weighted: routed.as_mut().and_then(|routed| routed.weighted.take()).map(MatrixMut::new),
        };
        let row_bytes = 8 * backward.x.columns();
        let Some(routed) = routed else {
            for_each_range(backward.x.rows(), row_bytes, |rows| {
                with_simd!(self, |simd| for row in rows {
                    // SAFETY: each row is in one range, and so has one thread.
                    unsafe { backward.row(simd, row, 1.0) };
                });
            });
            return Ok(());
        };
        let (row_of_pair, top_k) = (indices(routed.routing.row_of_pair()), routed.routing.top_k());
        let (weights, offsets) = (Matrix::new(routed.weights), routed.offsets.map(Matrix::new));
        let dots = routed.weights_gradient.map(MatrixMut::new);
        for_each_range(row_of_pair.len(), row_bytes, |pairs| {
            with_simd!(self, |simd| for pair in pairs {
                let (token, choice, mut dot) = (pair / top_k, pair % top_k, 0.0);
                // SAFETY: each pair is in one range, and no two pairs share a row.
                unsafe {
                    if let Ok(row) = usize::try_from(row_of_pair[pair]) {
                        dot = backward.row(simd, row, weights.float(token, choice))
                            + offsets.map_or(0.0, |offsets| offsets.float(row, 0));
                    }
                    if let Some(dots) = &dots {
                        dots.write(simd, token, choice, &[dot]);
                    }
                }
            });
        });
        Ok(())
    }
}
