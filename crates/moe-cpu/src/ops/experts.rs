//! The expert MLP in two passes: gather + matmul + activation + matmul, and combine.

use moe_core::contract::{ExpertsInputs, ExpertsOps, ExpertsRequest, ExpertsShape, Runs};
use moe_core::{Layout, Result, Weights};

use crate::activation::ActivationKernel;
use crate::gemm::{Fusion, Product, Rows, compute};
use crate::matrix::{Matrix, MatrixMut};
use crate::ops::permute::combine;
use crate::{Cpu, unsupported};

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
        let second = Product::for_groups(
            MatrixMut::new(results.view_mut()),
            *activated.as_matrix(),
            experts.down(),
            experts.down_bias(),
            &rows,
        )?;
        // SAFETY: groups do not overlap, and each of the second products reads only its own group's rows.
        unsafe { compute(self, [&first, &second]) };
        combine(self, out.into(), results.view().into(), Some(weights), routing, add);
        Ok(())
    }
}
