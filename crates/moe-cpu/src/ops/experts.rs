//! The expert MLP in two passes: gather + matmul + activation + matmul, and combine.
//!
//! With FP8 activations, the tokens and the activation are each quantised in a pass of their own. With int8 ones,
//! only the tokens are: the first product rounds its own results.

use moe_core::contract::{
    ExpertsInputs, ExpertsOps, ExpertsRequest, ExpertsShape, QuantizeRowsRequest, Runs,
};
use moe_core::{ActivationFormat, DType, Layout, Result, ViewMut, Weights};

use crate::activation::ActivationKernel;
use crate::gemm::{Fusion, Product, Rows, compute};
use crate::matrix::{Matrix, MatrixMut};
use crate::ops::permute::combine;
use crate::ops::quantize::quantize_rows;
use crate::{Cpu, int8, unsupported};

impl ExpertsOps for Cpu {
    fn experts_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        Ok(vec![shape.rows_of(shape.width)?, shape.rows_of(shape.hidden)?])
    }

    fn fuses_halves(&self, _: [Weights<'_, Self>; 2]) -> bool {
        true
    }

    fn experts(&self, request: ExpertsRequest<'_, Self>) -> Result<()> {
        let ExpertsRequest { out, add, pre_activation, inputs, mut scratch, .. } = request;
        let ExpertsInputs { x, experts, weights, routing, .. } = inputs;
        let [activated, results] = scratch.as_mut_slice() else {
            return Err(unsupported("experts", "this scratch"));
        };
        let fusion = Fusion {
            activation: ActivationKernel::new(experts.activation()),
            saved: pre_activation.map(MatrixMut::new),
        };

        let rows = Rows::new(Runs::Gathered(routing), 0..experts.count());
        let activated = MatrixMut::new(activated.view_mut());
        let mut first =
            Product::for_groups(activated, Matrix::new(x), experts.gate_up(), experts.gate_up_bias(), &rows)?;
        first.iter_mut().for_each(|product| product.fusion = Some(fusion));

        let rows = Rows { tokens: None, ..rows };
        let mut second = Product::for_groups(
            MatrixMut::new(results.view_mut()),
            *activated.as_matrix(),
            experts.down(),
            experts.down_bias(),
            &rows,
        )?;
        let is_int8 = experts.activation_format() == ActivationFormat::Int8;
        first.iter_mut().chain(&mut second).for_each(|product| product.is_int8 = is_int8);
        // SAFETY: groups do not overlap, and each of the second products reads only its own group's rows.
        unsafe { compute(self, [&first, &second]) };
        combine(self, out.into(), results.view().into(), Some(weights), routing, add);
        Ok(())
    }

    fn int8_experts_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        let words = |rows, columns| Layout::contiguous(DType::F32, &[rows, columns]);
        Ok(vec![
            words(shape.rows, shape.width)?,
            shape.rows_of(shape.hidden)?,
            words(shape.tokens, shape.hidden)?,
        ])
    }

    fn int8_experts(&self, mut request: ExpertsRequest<'_, Self>) -> Result<()> {
        let mut rounded = request.scratch.pop().ok_or_else(|| unsupported("experts", "this scratch"))?;
        int8::round_rows(self, MatrixMut::new(rounded.view_mut()), Matrix::new(request.inputs.x));
        let mut request: ExpertsRequest<'_, Self> = request;
        request.inputs.x = rounded.view();
        self.experts(request)
    }

    fn quantize_rows(&self, request: QuantizeRowsRequest<'_, Self>) -> Result<()> {
        quantize_rows(self, [request.values, request.scales], Matrix::new(request.x));
        Ok(())
    }

    fn fp8_experts_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        let floats =
            [Layout::contiguous(DType::F32, &[shape.rows, shape.width])?, shape.rows_of(shape.hidden)?];
        Ok([floats, shape.fp8_tokens()?, shape.fp8_rows_of(shape.width)?].concat())
    }

    fn fp8_experts(&self, request: ExpertsRequest<'_, Self>) -> Result<()> {
        let ExpertsRequest { out, add, pre_activation, inputs, mut scratch, .. } = request;
        let ExpertsInputs { x, experts, weights, routing, .. } = inputs;
        let [activated, results, token_codes, token_scales, row_codes, row_scales] = scratch.as_mut_slice()
        else {
            return Err(unsupported("experts", "this scratch"));
        };
        let fusion = Fusion {
            activation: ActivationKernel::new(experts.activation()),
            saved: pre_activation.map(MatrixMut::new),
        };
        let multiply = |out: &mut ViewMut<'_, Self>,
                        x,
                        mut fp8: [&mut ViewMut<'_, Self>; 2],
                        (weights, bias, fusion),
                        runs| {
            quantize_rows(self, fp8.each_mut().map(|plane| plane.view_mut()), Matrix::new(x));
            let [codes, scales] = fp8.each_ref().map(|plane| Matrix::new(plane.view()));
            let rows = Rows::new(runs, 0..experts.count());
            let mut products =
                Product::for_groups(MatrixMut::new(out.view_mut()), codes, weights, bias, &rows)?;
            for product in &mut products {
                (product.fusion, product.x.scales) = (fusion, Some(scales));
            }
            // SAFETY: groups do not overlap.
            unsafe { compute(self, [&products]) };
            Result::<()>::Ok(())
        };
        let first = (experts.gate_up(), experts.gate_up_bias(), Some(fusion));
        multiply(activated, x, [token_codes, token_scales], first, Runs::Gathered(routing))?;
        let second = (experts.down(), experts.down_bias(), None);
        multiply(results, activated.view(), [row_codes, row_scales], second, Runs::Groups(routing.groups()))?;
        combine(self, out.into(), results.view().into(), Some(weights), routing, add);
        Ok(())
    }
}
