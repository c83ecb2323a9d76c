//! Dense weights in FP8, with a scale for each 128 x 128 block.

use crate::contract::{Device, QuantizeWeightsRequest, SCALE_BLOCK};
use crate::internal::check::{Check, WIDE_FLOATS, any, is};
use crate::{Backend, DType, OwnedWeights, Packing, Result, Tensor, View, ViewMut};

const CHECK: Check = Check("quantize_weights");

/// `weights`, `[E, outputs, inputs]`, in [`Packing::Fp8`] with a scale for each 128 x 128 block.
///
/// A scale brings its block's largest finite magnitude to 448, and is never below `f32::MIN_POSITIVE`. Infinity
/// becomes NaN.
pub fn quantize_weights<'a, B: Backend>(
    device: &B,
    weights: impl Into<View<'a, B>>,
) -> Result<OwnedWeights<B>> {
    let weights = weights.into();
    let [mut codes, mut scales] = empty_fp8(device, check_weights(weights)?)?;
    quantize_weights_into(device, [codes.view_mut(), scales.view_mut()], None, weights)?;
    OwnedWeights::packed(Packing::Fp8, codes, scales)
}

/// [`quantize_weights`] into the contiguous codes and scales of `out`: E4M3 in the shape of `weights`, and f32
/// `[E, ceil(outputs / 128), ceil(inputs / 128)]`.
///
/// `transposed` gets the same two with their last two axes swapped, for
/// [`Experts::with_fp8_copy`](crate::Experts::with_fp8_copy).
pub fn quantize_weights_into<'o, 'w, B: Backend>(
    device: &B,
    out: [ViewMut<'o, B>; 2],
    transposed: Option<[ViewMut<'o, B>; 2]>,
    weights: impl Into<View<'w, B>>,
) -> Result<()> {
    let weights = weights.into();
    let shape @ [experts, outputs, inputs] = check_weights(weights)?;
    device.check_memory(CHECK.0, "weights", weights.memory())?;
    check_destination(device, "out", &out, shape)?;
    if let Some(transposed) = &transposed {
        check_destination(device, "transposed", transposed, [experts, inputs, outputs])?;
    }
    if shape.contains(&0) {
        return Ok(());
    }
    let [codes, scales] = out;
    device.quantize_weights(QuantizeWeightsRequest { weights, codes, scales, transposed })
}

/// Room for the codes and the scales of weights of this shape.
pub(crate) fn empty_fp8<B: Device>(device: &B, shape: [usize; 3]) -> Result<[Tensor<B>; 2]> {
    Ok([Tensor::empty(device, DType::F8E4M3, &shape)?, Tensor::empty(device, DType::F32, &blocks(shape))?])
}

fn blocks([experts, rows, columns]: [usize; 3]) -> [usize; 3] {
    [experts, rows.div_ceil(SCALE_BLOCK), columns.div_ceil(SCALE_BLOCK)]
}

fn check_weights<B: Device>(weights: View<'_, B>) -> Result<[usize; 3]> {
    CHECK.tensor("weights", weights.layout(), WIDE_FLOATS, [any("experts"), any("outputs"), any("inputs")])
}

fn check_destination<B: Device>(
    device: &B,
    name: &str,
    [codes, scales]: &[ViewMut<'_, B>; 2],
    shape: [usize; 3],
) -> Result<()> {
    let planes = [("codes", codes, DType::F8E4M3, shape), ("scales", scales, DType::F32, blocks(shape))];
    planes.into_iter().try_for_each(|(plane, view, dtype, [experts, rows, columns])| {
        let (name, layout) = (format!("{name}.{plane}"), view.layout());
        let axes = [is("experts", experts), is("rows", rows), is("columns", columns)];
        CHECK.tensor(&name, layout, &[dtype], axes)?;
        CHECK.that(layout.is_contiguous(), || format!("`{name}` is {layout:?}, which is not contiguous"))?;
        device.check_memory(CHECK.0, &name, view.view().memory())
    })
}
