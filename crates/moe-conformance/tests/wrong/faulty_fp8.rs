//! The faults of FP8 activations.

use std::cell::RefCell;

use moe_core::Result;
use moe_core::contract::*;
use ndarray::{Array2, ArrayView1};

use crate::faulty::{Fault, Faulty};
use crate::simple::host::*;
use crate::simple::permute::gathered;
use crate::simple::{fp8, matmul};

thread_local! {
    /// What was last quantised.
    static FLOATS: RefCell<Array2<f32>> = RefCell::default();
}

pub fn quantize_rows(fault: Fault, request: &mut QuantizeRowsRequest<'_, Faulty>) -> Result<()> {
    fp8::quantize_rows(request)?;
    let (x, mut codes, scales) =
        (floats(request.x), floats(request.values.view()), floats(request.scales.view()));
    for (index @ (row, column), code) in codes.indexed_iter_mut() {
        match fault {
            Fault::InfinitySaturates if x[index].is_infinite() => *code = 448f32.copysign(x[index]),
            Fault::ScalesMayBeZero if scales[[row, column / SCALE_BLOCK]] == f32::MIN_POSITIVE => {
                *code = x[index] / 0.0
            }
            _ => {}
        }
    }
    FLOATS.set(x);
    store(&mut request.values, &codes)
}

pub fn scaled_matmul(fault: Fault, request: &mut ScaledMatmulRequest<'_, Faulty>) -> Result<()> {
    let (scales, product) = (request.scales, &mut request.product);
    match (fault, product.runs) {
        (Fault::Unquantized { tokens: true }, Runs::Gathered(routing)) => {
            matmul::multiply(product, &gathered(&FLOATS.take(), None, routing), |rows, weights| {
                rows.dot(&weights.t())
            })
        }
        (Fault::Unquantized { tokens: false }, Runs::Groups(_)) => {
            matmul::multiply(product, &FLOATS.take(), |rows, weights| rows.dot(&weights.t()))
        }
        (Fault::ShortSums(bits), runs) => {
            matmul::multiply(product, &fp8::rows_read(product.x.scaled_by(scales), runs), |rows, weights| {
                Array2::from_shape_fn((rows.nrows(), weights.nrows()), |(row, output)| {
                    short_dot(rows.row(row), weights.row(output), bits)
                })
            })
        }
        _ => fp8::scaled_matmul(request),
    }
}

/// As on a tensor core: 32 products and the sum so far are cut off below the largest of them, and the sum moves to f32
/// after every 128.
fn short_dot(left: ArrayView1<'_, f32>, right: ArrayView1<'_, f32>, bits: i32) -> f32 {
    let add = |sum: f32, terms: &[f32]| {
        let largest = terms.iter().fold(sum.abs(), |largest, term| largest.max(term.abs()));
        let step =
            (f32::from_bits(largest.to_bits() & 0x7f80_0000) / (1 << bits) as f32).max(f32::MIN_POSITIVE);
        terms.iter().chain([&sum]).map(|term| (term / step).trunc()).sum::<f32>() * step
    };
    let products = Vec::from_iter(left.iter().zip(right).map(|(left, right)| left * right));
    products.chunks(SCALE_BLOCK).map(|block| block.chunks(32).fold(0.0, add)).sum()
}
