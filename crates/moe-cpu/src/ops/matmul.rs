//! Grouped matmul and its gradients, as one product for each group.

use std::ops::Range;

use moe_core::contract::{
    BiasGradientRequest, DequantizeRequest, Int8MatmulRequest, MatmulOps, MatmulRequest,
    QuantizeWeightsRequest, ReorderRequest, RepackRequest, ScaledMatmulRequest, UnpackRequest,
    WeightGradientRequest,
};
use moe_core::{OutputMode, Packed, Result, View};

use super::{bias_gradient, dequantize, quantize, reorder, repack};
use crate::gemm::operand::Operand;
use crate::gemm::{Product, Rows, Tokens, compute};
use crate::matrix::{Matrix, MatrixMut};
use crate::parallel::for_each_range;
use crate::{Cpu, int8, unsupported};

/// Zeroes the rows outside `ranges`, which are in order.
fn clear_gaps(out: MatrixMut<'_>, ranges: &[Range<usize>]) {
    let mut end = 0;
    for rows in ranges.iter().chain([&(out.rows()..out.rows())]) {
        for_each_range(rows.start - end, out.columns(), |gap| {
            // SAFETY: each row is in one range, and so has one thread.
            gap.for_each(|offset| unsafe { out.clear_row(end + offset) });
        });
        end = rows.end;
    }
}

impl Cpu {
    /// `adapt` tells each product the format of its rows.
    fn multiply<'a>(&self, request: MatmulRequest<'a, Self>, adapt: impl Fn(&mut Product<'a>)) -> Result<()> {
        let MatmulRequest { out, x, weights, runs, local, bias, mode, .. } = request;
        if !matches!(mode, OutputMode::Replace | OutputMode::ReplaceLocal | OutputMode::Add) {
            return Err(unsupported("grouped_matmul", "this output mode"));
        }
        let (out, rows) = (MatrixMut::new(out), Rows::new(runs, local));
        let mut products = Product::for_groups(out, Matrix::new(x), weights, bias, &rows)?;
        for product in &mut products {
            product.add = mode == OutputMode::Add;
            adapt(product);
        }
        // SAFETY: groups do not overlap.
        unsafe { compute(self, [&products]) };
        if mode == OutputMode::Replace {
            clear_gaps(out, &rows.ranges);
        }
        Ok(())
    }
}

impl MatmulOps for Cpu {
    fn grouped_matmul(&self, request: MatmulRequest<'_, Self>) -> Result<()> {
        self.multiply(request, |_| ())
    }

    fn check_fp8(&self) -> Result<()> {
        Ok(())
    }

    fn scaled_matmul(&self, request: ScaledMatmulRequest<'_, Self>) -> Result<()> {
        self.multiply(request.product, |product| product.x.scales = Some(Matrix::new(request.scales)))
    }

    fn check_int8(&self) -> Result<()> {
        Ok(())
    }

    fn int8_matmul(&self, request: Int8MatmulRequest<'_, Self>) -> Result<()> {
        let Int8MatmulRequest { product, mut rounded, .. } = request;
        int8::round_rows(self, MatrixMut::new(rounded.view_mut()), Matrix::new(product.x));
        let mut product: MatmulRequest<'_, Self> = product;
        product.x = rounded.view();
        self.multiply(product, |product| product.is_int8 = true)
    }

    fn quantize_weights(&self, request: QuantizeWeightsRequest<'_, Self>) -> Result<()> {
        quantize::quantize_weights(self, request)
    }

    fn weight_gradient(&self, request: WeightGradientRequest<'_, Self>) -> Result<()> {
        let WeightGradientRequest { out, gradient, x, runs, local, add, .. } = request;
        // Results are stored along rows, so a transposed output is taken as the product in the other order.
        let swaps = matches!(*out.layout().strides(), [_, 1, stride] if stride != 1);
        let (out, rows) = (if swaps { out.transpose(1, 2)? } else { out }, Rows::new(runs, local));
        let mut products = Vec::new();
        for (out, range) in MatrixMut::stack(out).zip(rows.ranges) {
            // Transposed, a group's rows are the inputs of an ordinary product.
            let own = |view| {
                View::narrow(view, 0, range.start, range.len())
                    .map(|rows| Operand::columns(Matrix::new(rows), None))
            };
            let left = match rows.tokens {
                Some(tokens) => Operand::columns(
                    Matrix::new(gradient),
                    Some(Tokens { pair_of_row: &tokens.pair_of_row[range.clone()], ..tokens }),
                ),
                None => own(gradient)?,
            };
            let (left, right) = if swaps { (own(x)?, left) } else { (left, own(x)?) };
            products.push(Product { add, ..Product::new(out, left, right, 0..out.rows()) });
        }
        // SAFETY: the matrices of a writable view do not overlap.
        unsafe { compute(self, [&products]) };
        Ok(())
    }

    fn bias_gradient(&self, request: BiasGradientRequest<'_, Self>) -> Result<()> {
        bias_gradient::bias_gradient(self, request);
        Ok(())
    }

    fn reads_blocks(&self) -> bool {
        true
    }

    fn repacked_bytes(&self, weights: Packed<'_, Self>) -> Option<usize> {
        repack::repacked_bytes(self, weights)
    }

    fn repack(&self, request: RepackRequest<'_, Self>) -> Result<()> {
        repack::repack(self, request)
    }

    fn unpack(&self, request: UnpackRequest<'_, Self>) -> Result<()> {
        repack::unpack(request)
    }

    fn dequantize(&self, request: DequantizeRequest<'_, Self>) -> Result<()> {
        dequantize::dequantize(self, request)
    }

    fn reorder_columns(&self, request: ReorderRequest<'_, Self>) -> Result<()> {
        reorder::reorder_columns(self, request);
        Ok(())
    }
}
