//! The settings that every GEMM and GEMV kernel is compiled with.

use std::ffi::CStr;

use moe_core::DType;
use moe_core::internal::Format;

use super::formats::{DECODER_HEADER, with_layout};
use super::repack::Recipe;
use crate::jit::{Interface, Program, Setting, Source, cuda_enum, source};
use crate::ops::activation::{ACTIVATION_HEADER, ActivationKind};

const DENSE_HEADER: Source = source!("formats/dense.cuh");
const HEADERS: &[Source] = &[
    ACTIVATION_HEADER,
    DENSE_HEADER,
    DECODER_HEADER,
    source!("gemm/epilogue.cuh"),
    source!("gemm/problem.cuh"),
    source!("gemm/scheduler.cuh"),
    source!("gemm/variant.cuh"),
];

cuda_enum! {
    /// gemm/problem.cuh says what each computes.
    pub(crate) enum Form {
        Plain,
        TransposedWeights,
        WeightGradient,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub form: Form,
    /// Whether a row of the input is its pair's token.
    pub gathered: bool,
    /// Whether there may be a bias, or an old output to add to.
    pub extras: bool,
    /// `None` for dense weights.
    pub format: Option<Format>,
    pub is_repacked: bool,
    pub activation: ActivationKind,
}

impl Variant {
    /// The outputs that a tile of this many weight rows gives.
    pub fn outputs_of(self, weight_rows: usize) -> usize {
        weight_rows / self.activation.operands()
    }

    /// Set if the weights are repacked.
    pub(super) fn recipe(self) -> Option<Recipe> {
        self.format.filter(|_| self.is_repacked).and_then(Recipe::of)
    }

    /// The function `entry` of `file`. Dense weights have `dense_dtype`, unless the kernel learns that at run time.
    pub fn program(self, file: Source, entry: &'static CStr, dense_dtype: Option<DType>) -> Program {
        let program = Program::new(file, entry)
            .headers(HEADERS)
            .set("FORM", self.form)
            .set("GATHERED", self.gathered)
            .set("EXTRAS", self.extras)
            .set("NONLINEARITY", self.activation.nonlinearity)
            .set("GATED", self.activation.gated);
        let Some(format) = self.format else {
            let dense = format!("Dense<{}>", dense_dtype.literal(&mut Interface::default()));
            return program.set_type("WeightFormat", DENSE_HEADER, &dense);
        };
        with_layout(program, format, self.is_repacked)
    }
}
