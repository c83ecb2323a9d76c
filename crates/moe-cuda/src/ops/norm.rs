//! The RMS norm, and its gradients.

use moe_core::contract::{RmsNorm, RmsNormBackwardRequest, RmsNormRequest};
use moe_core::{Result, ViewMut};

use crate::Cuda;
use crate::jit::{Program, cuda_struct, fixed_kernel, source};
use crate::ops::arguments::{Arguments, Matrix};

cuda_struct! {
    pub(crate) struct Norm {
        x: Matrix,
        weight: Matrix,
        rows: i64,
        columns: i32,
        epsilon: f32,
    }
}

impl Norm {
    fn new(arguments: Arguments<'_>, norm: RmsNorm<'_, Cuda>) -> Result<Self> {
        Ok(Self {
            x: arguments.matrix("x", norm.x)?,
            weight: arguments.matrix("weight", norm.weight)?,
            rows: norm.x.shape()[0] as i64,
            columns: norm.x.shape()[1] as i32,
            epsilon: norm.epsilon,
        })
    }
}

fixed_kernel!(Forward(Matrix, Norm) = Program::new(source!("activation/norm.cu"), c"rms_norm"));
fixed_kernel!(
    Backward(Matrix, Matrix, Matrix, Norm, i32) =
        Program::new(source!("activation/norm.cu"), c"rms_norm_backward")
);

pub(super) fn rms_norm(cuda: &Cuda, request: RmsNormRequest<'_, Cuda>) -> Result<()> {
    let arguments = cuda.arguments("rms_norm");
    let (out, norm) = (arguments.matrix("out", request.out.view())?, Norm::new(arguments, request.norm)?);
    // SAFETY: the core checked the shapes.
    unsafe { cuda.launch(Forward, norm.rows as usize, (out, norm)) }
}

pub(super) fn rms_norm_backward(cuda: &Cuda, request: RmsNormBackwardRequest<'_, Cuda>) -> Result<()> {
    let arguments = cuda.arguments("rms_norm_backward");
    let out = arguments.optional("out", request.out.as_ref().map(ViewMut::view))?;
    let terms = arguments.optional("weight_terms", request.weight_terms.as_ref().map(ViewMut::view))?;
    let (gradient, norm) =
        (arguments.matrix("gradient", request.gradient)?, Norm::new(arguments, request.norm)?);
    // SAFETY: the core checked the shapes.
    unsafe { cuda.launch(Backward, norm.rows as usize, (out, terms, gradient, norm, request.add.into())) }
}

#[cfg(test)]
pub(super) fn programs() -> Vec<Program> {
    vec![Program::of(Forward), Program::of(Backward)]
}
