//! Repacking: which weights get the layout of kernels/repacked/layout.cuh, its sizes, and the kernel that writes it.

use moe_core::contract::RepackRequest;
use moe_core::internal::Format;
use moe_core::{Packed, Result};

use super::formats::{DECODER_HEADER, planes, with_format};
use crate::Cuda;
use crate::jit::nvrtc::Target;
use crate::jit::{Kernel, Program, Source, cuda_struct, source};
use crate::ops::arguments::Matrix;

/// The rows of a panel, and the inputs of a step.
pub(super) const PANEL: usize = 64;

const FORMAT_HEADER: Source = source!("repacked/format.cuh");
/// What the kernels that are made for the layout multiply it with.
pub(super) const FRAGMENT_HEADERS: &[Source] = &[
    source!("ptx/pairs.cuh"),
    source!("repacked/fragments.cuh"),
    source!("repacked/pair_table.cuh"),
    source!("repacked/scaled_sums.cuh"),
    source!("repacked/step.cuh"),
];
pub(super) const LAYOUT_HEADERS: &[Source] =
    &[source!("repacked/codes.cuh"), source!("repacked/layout.cuh"), source!("repacked/recipes.cuh")];

/// The bytes of one row of a format that kernels/repacked/recipes.cuh has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Recipe {
    /// Of the codes and the fields in a step.
    step_bytes: usize,
    header_bytes: usize,
    /// The steps that share a header.
    pub header_steps: usize,
}

impl Recipe {
    /// The codebook formats below 4 bits have none, since these layouts would make them larger.
    pub fn of(format: Format) -> Option<Self> {
        use Format::*;
        let [code_bits, field_bytes, header_bytes, header_steps] = match format {
            Q2K => [2, 4, 4, 4],
            Q3K => [3, 3, 2, 4],
            Mxfp4 => [4, 2, 0, 1],
            Nvfp4 => [4, 4, 4, 8],
            Int4 => [4, 0, 4, 2],
            Q4_0 | Iq4Nl => [4, 4, 0, 1],
            Q4_1 | Int4G32 => [4, 8, 0, 1],
            Q4K => [4, 3, 4, 4],
            Iq4Xs => [4, 2, 2, 4],
            Q5_0 => [5, 4, 0, 1],
            Q5_1 => [5, 8, 0, 1],
            Q5K => [5, 3, 4, 4],
            Q6K => [6, 4, 2, 4],
            Fp8 | Int8 => [8, 0, 4, 2],
            Q8_0 => [8, 4, 0, 1],
            Int8G32 => [8, 8, 0, 1],
            Iq3S | Iq3Xxs | Iq2S | Iq2Xs | Iq2Xxs | Iq1S | Iq1M => return None,
        };
        Some(Self { step_bytes: PANEL * code_bits / 8 + field_bytes, header_bytes, header_steps })
    }

    /// Of a row's first `steps`, with their headers.
    pub fn bytes_of(self, steps: usize) -> usize {
        steps * self.step_bytes + steps.div_ceil(self.header_steps) * self.header_bytes
    }
}

/// Sets the type `name` to the repacked form of `format`, and checks it against its [`Recipe`].
pub(super) fn with_repacked_format(program: Program, name: &str, format: Format) -> Program {
    let recipe = Recipe::of(format).expect("only a format with a recipe is repacked");
    program
        .headers(LAYOUT_HEADERS)
        .set_type(name, FORMAT_HEADER, &format!("Repacked<recipes::{format:?}>"))
        .expect("PANEL_ROWS", PANEL)
        .expect("PANEL_STEP", PANEL)
        .expect(&format!("{name}::Layout::STEP_BYTES"), PANEL * recipe.step_bytes)
        .expect(&format!("{name}::Layout::HEADER_BYTES"), PANEL * recipe.header_bytes)
        .expect(&format!("{name}::Layout::HEADER_STEPS"), recipe.header_steps)
}

/// Lets `program` decode weights of any format into shared memory.
pub(super) fn with_weight_box(program: Program) -> Program {
    program.headers(&[&[source!("gemm/weight_box.cuh")], LAYOUT_HEADERS, FRAGMENT_HEADERS].concat())
}

cuda_struct! {
    pub(super) struct Repacking {
        out: u64,
        codes: Matrix,
        scales: Matrix,
        matrices: i32,
        rows: i32,
        inputs: i32,
        scale_rows: i32,
        rows_per_scale_log2: i32,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Repack(pub Format);

impl Kernel for Repack {
    type Parameters = (Repacking,);

    fn program(self) -> Program {
        let program = Program::new(source!("repacked/repack.cu"), c"repack").headers(&[DECODER_HEADER]);
        with_repacked_format(with_format(program, self.0), "RepackedFormat", self.0)
            .threads("THREADS", 2 * PANEL)
    }
}

/// The layout needs arithmetic on pairs of bf16, and a conversion instruction for E4M3 codes or scales.
pub(super) fn can_decode(target: Target, format: Format) -> bool {
    target.features >= if matches!(format, Format::Fp8 | Format::Nvfp4) { 89 } else { 80 }
}

/// Of one matrix. Weights are repacked only if the kernels that are made for the layout can run on them.
pub(super) fn byte_count(cuda: &Cuda, weights: Packed<'_, Cuda>) -> Option<usize> {
    let [matrices, rows, inputs] = weights.stored_shape();
    let has_whole_panels = matrices > 0 && [rows, inputs].iter().all(|&size| size > 0 && size % PANEL == 0);
    let format = Format::of(weights.packing());
    let row_bytes = Recipe::of(format)?.bytes_of(inputs / PANEL);
    // The kernels count the bytes of a panel in 32 bits.
    let fits = u32::try_from(PANEL * row_bytes).is_ok();
    (can_decode(cuda.context.target, format) && has_whole_panels && fits).then(|| rows * row_bytes)
}

pub(super) fn launch(cuda: &Cuda, request: RepackRequest<'_, Cuda>) -> Result<()> {
    let (arguments, weights) = (cuda.arguments("repack"), request.weights);
    let ([mut codes, mut scales], [matrices, rows, inputs]) =
        (planes(arguments, weights)?, weights.stored_shape());
    // The kernel steps through the rows of all matrices, even if each has only one.
    for (plane, view) in [(&mut codes, weights.codes()), (&mut scales, weights.scales())] {
        plane.row_stride = (view.shape()[2] * view.dtype().size()) as i64;
    }
    let problem = Repacking {
        out: arguments.address("out", request.out.view())?,
        codes,
        scales,
        matrices: matrices as i32,
        rows: rows as i32,
        inputs: inputs as i32,
        scale_rows: weights.scales().shape()[1] as i32,
        rows_per_scale_log2: weights.rows_per_scale().ilog2() as i32,
    };
    let blocks = matrices * (rows / PANEL) * (inputs / PANEL);
    // SAFETY: both planes are contiguous, and `out` is a new buffer of the size that `byte_count` gave.
    unsafe { cuda.launch(Repack(Format::of(weights.packing())), blocks, (problem,)) }
}
