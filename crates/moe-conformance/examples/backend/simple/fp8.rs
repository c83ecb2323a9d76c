//! The three optional ops of FP8 activations.

use moe_core::contract::*;
use moe_core::{Result, Scaled};
use moe_cpu::reference::Fp8Matrix;
use ndarray::Array2;

use super::host::*;
use super::matmul::multiply;
use super::permute::gathered;

pub fn quantize_rows<B: Host>(request: &mut QuantizeRowsRequest<'_, B>) -> Result<()> {
    let rows = Fp8Matrix::of_rows(floats(request.x).view());
    store(&mut request.values, &rows.codes)?;
    store(&mut request.scales, &rows.scales)
}

pub fn quantize_weights<B: Host>(request: &mut QuantizeWeightsRequest<'_, B>) -> Result<()> {
    for expert in 0..request.weights.shape()[0] {
        let matrix = Fp8Matrix::of_weights(floats(request.weights.select(expert)?).view());
        for (plane, (out, values)) in
            [(&mut request.codes, matrix.codes), (&mut request.scales, matrix.scales)].into_iter().enumerate()
        {
            store(&mut out.view_mut().select(expert)?, &values)?;
            if let Some(transposed) = &mut request.transposed {
                store(&mut transposed[plane].view_mut().select(expert)?.transpose(0, 1)?, &values)?;
            }
        }
    }
    Ok(())
}

pub fn scaled_matmul<B: Host>(request: &mut ScaledMatmulRequest<'_, B>) -> Result<()> {
    let x = rows_read(request.product.x.scaled_by(request.scales), request.product.runs);
    multiply(&mut request.product, &x, |rows, weights| rows.dot(&weights.t()))
}

/// The real values of the rows that `runs` reads from `x`.
pub fn rows_read<B: Host>(x: Scaled<'_, B>, runs: Runs<'_, B>) -> Array2<f32> {
    match runs {
        Runs::Gathered(routing) => gathered(&real_values(x), None, routing),
        _ => real_values(x),
    }
}
