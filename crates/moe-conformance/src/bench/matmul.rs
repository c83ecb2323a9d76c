//! One projection of a layer as a grouped matmul on ragged groups, and its two gradients.

use moe_core::{
    Backend, DType, Groups, MatmulOptions, Result, Tensor, grouped_matmul_into, weight_gradient_into,
};
use moe_cpu::reference;

use super::data::{download, download_rows, random_ids};
use super::verify::worst_row_error;
use super::{LayerShape, Prepared, random_tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pass {
    Forward,
    InputGradient,
    WeightGradient,
}

pub(super) fn prepare<B: Backend>(
    device: &B,
    shape: LayerShape,
    [inputs, outputs]: [usize; 2],
    pass: Pass,
    dtype: DType,
) -> Result<Prepared> {
    let (rows, experts, device) = (shape.tokens * shape.top_k, shape.experts, device.clone());
    let mut sizes = vec![0; experts];
    random_ids(shape.tokens, shape.top_k, experts).into_iter().for_each(|expert| sizes[expert as usize] += 1);
    let groups = Groups::from_sizes(&device, &sizes, rows)?;
    let (x, y, weights) = (&[rows, inputs][..], &[rows, outputs][..], &[experts, outputs, inputs][..]);
    let [left, right, out] = match pass {
        Pass::Forward => [x, weights, y],
        Pass::InputGradient => [y, weights, x],
        Pass::WeightGradient => [y, x, weights],
    };
    let (left, right) =
        (random_tensor(&device, dtype, left, 1.0, 0)?, random_tensor(&device, dtype, right, 1.0, 1)?);
    let mut out = Tensor::empty(&device, dtype, out)?;
    let run = move |out: &mut Tensor<B>, left: &Tensor<B>, right: &Tensor<B>| match pass {
        Pass::Forward => grouped_matmul_into(left.device(), out, left, right, &groups, MatmulOptions::new()),
        Pass::InputGradient => grouped_matmul_into(
            left.device(),
            out,
            left,
            right.view().transpose(1, 2)?,
            &groups,
            MatmulOptions::new(),
        ),
        Pass::WeightGradient => {
            weight_gradient_into(left.device(), out, left, right, &groups, MatmulOptions::new())
        }
    };
    run(&mut out, &left, &right)?;

    // The last group's product, as `results = left * transpose(right)`, is checked on its first and last row.
    let (last, length) = (experts - 1, sizes[experts - 1]);
    let own_rows = |tensor| Tensor::view(tensor).narrow(0, rows - length, length);
    let [results, own_left, own_right] = match pass {
        Pass::Forward => [own_rows(&out)?, own_rows(&left)?, right.view().select(last)?],
        Pass::InputGradient => {
            [own_rows(&out)?, own_rows(&left)?, right.view().select(last)?.transpose(0, 1)?]
        }
        Pass::WeightGradient => {
            [out.view().select(last)?, own_rows(&left)?.transpose(0, 1)?, own_rows(&right)?.transpose(0, 1)?]
        }
    };
    let ends = [0, results.shape()[0] - 1];
    let expected = reference::linear(
        download_rows(&device, own_left, &ends)?.view(),
        download(&device, own_right)?.view(),
    )?;
    worst_row_error(&download_rows(&device, results, &ends)?, &expected, dtype)?;

    let bytes = (rows * (inputs + outputs) + experts * inputs * outputs) * dtype.size();
    Ok(Prepared::new(
        move || run(&mut out, &left, &right),
        2.0 * (rows * inputs) as f64 * outputs as f64,
        bytes as f64,
    ))
}
