//! A program written against the last release, with a back end of its own. It must compile and run for good.
//!
//! Only add to it. `scripts/check-api` also compiles it against the release, so it cannot follow a change that breaks
//! the API.

mod simple;

/// Calls each function with arguments of the listed types, and expects a result of the listed type.
macro_rules! signatures {
    ($($($function:ident)::+($($argument:ty),*) -> $result:ty;)*) => {
        $(let _: $result = $($function)::+($(crate::any::<$argument>()),*);)*
    };
}

mod dense;
mod features;
mod sparse;

use moekit::{Activation, DType, Gate, Layer, Packed, Packing, Parameter, Result, Tensor, f16};
use simple::Simple;

/// A value for a call that is compiled but never made.
#[allow(dead_code)]
fn any<T>() -> T {
    unreachable!()
}

#[test]
fn an_outside_back_end_runs_and_trains_a_layer() -> Result<()> {
    let tensor = |values: &[f32], shape: &[usize]| Tensor::from_slice(&Simple, values, shape);
    let (router, up, down) =
        (tensor(&[0.0; 2], &[2, 1])?, tensor(&[3.0, 1.0], &[2, 1, 1])?, tensor(&[5.0, 7.0], &[2, 1, 1])?);
    let layer = Layer::new(router, Gate::softmax(2), up, down, Activation::Relu)?;
    let x = tensor(&[2.0], &[1, 1])?;
    let (y, tape) = layer.forward_taped(&x)?;
    assert_eq!(y.to_vec::<f32>()?, [22.0]);

    let gradients = layer.backward(&tensor(&[1.0], &[1, 1])?, &x, &tape)?;
    assert_eq!(gradients.input.to_vec::<f32>()?, [11.0]);
    let listed = Vec::from_iter(gradients.parameters.iter().map(|(parameter, _)| *parameter));
    assert_eq!(listed, [Parameter::Router, Parameter::GateUp, Parameter::Down]);
    assert_eq!(gradients.parameters[2].1.to_vec::<f32>()?, [3.0, 1.0]);
    Ok(())
}

#[test]
fn the_formats_keep_their_names_numbers_and_layouts() -> Result<()> {
    use DType::{F8E4M3, F16, F32, U8};
    let formats = [
        (Packing::Fp8, "fp8", 128, [(F8E4M3, 128), (F32, 1)]),
        (Packing::Mxfp4, "mxfp4", 32, [(U8, 16), (U8, 1)]),
        (Packing::Q8_0, "q8_0", 32, [(U8, 32), (F16, 1)]),
        (Packing::Q4K, "q4_k", 256, [(U8, 128), (U8, 16)]),
        (Packing::Q6K, "q6_k", 256, [(U8, 208), (F16, 1)]),
    ];
    for (number, (packing, name, block, parts)) in formats.into_iter().enumerate() {
        assert_eq!((packing as usize, &*packing.to_string()), (number, name));
        assert_eq!((packing.block(), packing.parts()), (block, parts));
    }

    let codes = Tensor::from_slice(&Simple, &[3u8; 32], &[1, 1, 32])?;
    let scales = Tensor::from_slice(&Simple, &[f16::from_f32(0.5)], &[1, 1, 1])?;
    let x = Tensor::from_slice(&Simple, &[1.0f32; 32], &[1, 32])?;
    let groups = moekit::Groups::from_sizes(&Simple, &[1], 1)?;
    let y = moekit::grouped_matmul(&Simple, &x, Packed::new(Packing::Q8_0, &codes, &scales)?, &groups)?;
    assert_eq!(y.to_vec::<f32>()?, [48.0]);
    Ok(())
}
