//! How GEMM and GEMV read their right operand: as dense elements, or through the decoder of a format.

use moe_core::internal::Format;
use moe_core::{DType, Layout, Packed, Result, View};

use crate::launch::Launch;
use crate::launch::operand::has_quads;
use crate::shader::{DECODED_WEIGHTS, Decoder, sources};
use crate::{Wgpu, unsupported};

/// What quantised weights have besides their codes.
#[derive(Clone, Copy)]
pub(super) struct Quantized<'a> {
    pub scales: View<'a, Wgpu>,
    /// Whether `scales` are words, of which a decoder loads four at a time.
    has_scale_quads: bool,
    pub rows_per_scale: usize,
    block: usize,
    /// None for float codes in rows that a decoder cannot load, which are read as dense elements and then scaled.
    pub decoder: Option<Decoder>,
}

impl<'a> Quantized<'a> {
    /// Also returns the codes, as the shader takes them.
    pub fn of(op: &'static str, packed: Packed<'a, Wgpu>) -> Result<(View<'a, Wgpu>, Self)> {
        let (format, codes, scales) = (Format::of(packed.packing()), packed.codes(), packed.scales());
        let (decoder, inputs) = (Decoder::of(format), packed.stored_shape()[2]);
        let words = as_words(codes).filter(|_| inputs.is_multiple_of(DECODED_WEIGHTS));
        let are_scaled_floats = codes.dtype().is_float() && scales.dtype() == DType::F32;
        let (codes, decoder) = match words {
            Some(words) if has_quads(words) || !are_scaled_floats => (words, Some(decoder)),
            _ if are_scaled_floats => (codes, None),
            _ => {
                return Err(unsupported(
                    op,
                    &format!("{} `weights` with codes {:?}", format.name(), codes.layout()),
                ));
            }
        };
        let loads_quads = decoder.is_some_and(Decoder::loads_scale_quads);
        let quads = as_words(scales).filter(|&words| loads_quads && has_quads(words));
        let (scales, has_scale_quads) = (quads.unwrap_or(scales), quads.is_some());
        let (rows_per_scale, block) = (packed.rows_per_scale(), format.block());
        Ok((codes, Self { scales, has_scale_quads, rows_per_scale, block, decoder }))
    }
}

/// A contiguous plane of codes or scales as i32, if its rows are whole words.
///
/// The strides are worked out anew, because an axis of one element is contiguous with any stride.
fn as_words(plane: View<'_, Wgpu>) -> Option<View<'_, Wgpu>> {
    let &[experts, rows, length] = plane.shape() else { return None };
    let bytes = Some(length * plane.dtype().size()).filter(|bytes| bytes.is_multiple_of(4))?;
    let (shape, strides) = ([experts, rows, bytes / 4], [rows * (bytes / 4), bytes / 4, 1]);
    let layout = Layout::strided(DType::I32, &shape, &strides, plane.layout().byte_offset()).ok()?;
    View::new(plane.memory(), layout).ok()
}

impl<'a> Launch<'a> {
    /// Adds weights_dense.wgsl or weights_quantized.wgsl. `in_quads` says how the right operand is bound.
    pub(super) fn with_weights(self, quantized: Option<Quantized<'a>>, in_quads: bool) -> Self {
        let scales_in_quads = quantized.is_some_and(|quantized| quantized.has_scale_quads);
        let launch = match quantized.and_then(|quantized| quantized.decoder) {
            Some(decoder) => {
                let constants = decoder.constants([in_quads, scales_in_quads]).into_iter();
                let launch = self.with(&decoder.sources()).using_codebooks(decoder.has_large_codebook());
                constants.fold(launch, |launch, (name, value)| launch.constant(name, value))
            }
            None => self
                .with(sources!["matmul/weights_dense"])
                .constant("SCALED", quantized.is_some())
                .size("BLOCK", quantized.map_or(1, |quantized| quantized.block)),
        };
        launch
            .input("scales", quantized.map(|quantized| quantized.scales))
            .quads(&["scales"], scales_in_quads)
            .bits("rows_per_scale_log2", quantized.map_or(0, |quantized| quantized.rows_per_scale.ilog2()))
    }
}
