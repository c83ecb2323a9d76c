//! The settings that every GEMM and GEMV kernel is compiled with.

use std::ffi::CStr;

use moe_core::DType;
use moe_core::internal::{Format, for_each_format};

use crate::jit::{Interface, Program, Setting, Source, cuda_enum, source};
use crate::ops::activation::{ACTIVATION_HEADER, ActivationKind};

const DENSE_HEADER: Source = source!("formats/dense.cuh");
const HEADERS: &[Source] = &[
    ACTIVATION_HEADER,
    DENSE_HEADER,
    source!("formats/decoder.cuh"),
    source!("gemm/epilogue.cuh"),
    source!("gemm/problem.cuh"),
    source!("gemm/scheduler.cuh"),
    source!("gemm/variant.cuh"),
];

macro_rules! decoder_files {
    ($($format:ident $name:ident),*) => {
        /// The file that defines a struct with the name of `format`.
        fn decoder_file(format: Format) -> Source {
            match format {
                $(Format::$format => source!(concat!("formats/", stringify!($name), ".cuh")),)*
            }
        }
    };
}
for_each_format!(decoder_files);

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
    pub activation: ActivationKind,
}

impl Variant {
    /// The outputs that a tile of this many weight rows gives.
    pub fn outputs_of(self, weight_rows: usize) -> usize {
        weight_rows / self.activation.operands()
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
        program
            .set_type("WeightFormat", decoder_file(format), &format!("{format:?}"))
            .expect("WeightFormat::BLOCK", format.block())
            .expect("WeightFormat::CODE_BYTES", format.code_bytes())
            .expect("WeightFormat::SCALE_BYTES", format.scale_bytes())
            .expect("WeightFormat::RAGGED_ROWS", has_ragged_rows(format).into())
    }
}

/// Whether rows of this format may start at any address. In the others, each block is as aligned as its decoder needs.
pub(super) fn has_ragged_rows(format: Format) -> bool {
    format.alignment()[0] == 1
}
