//! The grouped matmul of rows that are rounded to int8.

use super::matmul::checked_request;
use crate::contract::{Int8MatmulRequest, MatmulOps, MatmulRequest};
use crate::internal::check::Check;
use crate::quant::composite::for_each_half;
use crate::{Backend, DType, Groups, MatmulOptions, Result, Tensor, View, ViewMut, Weights};

/// [`grouped_matmul_into`](crate::grouped_matmul_into) with [int8 activations](crate::ActivationFormat::Int8). It
/// allocates its own scratch.
pub fn int8_matmul_into<'a, B: Backend>(
    device: &B,
    out: ViewMut<'a, B>,
    x: View<'a, B>,
    weights: Weights<'a, B>,
    groups: &'a Groups<B>,
    options: MatmulOptions<'a, B>,
) -> Result<()> {
    let request = checked_request(device, out, x, weights, groups, options)?;
    weights.check_for_int8(Check("grouped_matmul"), "weights")?;
    device.check_int8()?;
    project_int8(device, request, Tensor::empty(device, DType::F32, x.shape())?.view_mut())
}

/// [`MatmulOps::int8_matmul`], once for each half if the weights have two.
pub(crate) fn project_int8<B: MatmulOps>(
    device: &B,
    request: MatmulRequest<'_, B>,
    mut rounded: ViewMut<'_, B>,
) -> Result<()> {
    for_each_half(request, |product| {
        device.int8_matmul(Int8MatmulRequest { product, rounded: rounded.view_mut() })
    })
}
