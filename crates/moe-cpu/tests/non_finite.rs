//! NaN and infinities reach the same outputs in PyTorch, in the reference and in the kernels of every instruction set.

use moe_cpu::InstructionSet::*;
use moe_cpu::internal::{ACTIVATIONS, Format};
use moe_cpu::ndarray::{Array2, arr2};
use moe_cpu::{
    Activation, Cpu, DType, Gate, Groups, Packed, Result, Tensor, activate, activate_backward, array,
    convert, grouped_matmul, reference, top_k_backward,
};

const NAN: f32 = f32::NAN;
const INFINITY: f32 = f32::INFINITY;

fn processors() -> impl Iterator<Item = Cpu> {
    let sets = [Portable, Avx2, Avx512, Avx512Bf16, Amx, Neon, NeonBf16];
    sets.into_iter().filter_map(|set| Cpu::with_instructions(set).ok())
}

#[track_caller]
fn assert_agree<'a>(results: impl IntoIterator<Item = &'a f32>, expected: &[f32], context: &str) {
    let results: Vec<f32> = results.into_iter().copied().collect();
    assert_eq!(results.len(), expected.len(), "{context}");
    for (index, (&result, &expected)) in results.iter().zip(expected).enumerate() {
        let is_close = expected.is_finite() && (result - expected).abs() <= 1e-5 * (1.0 + expected.abs());
        let agrees = is_close || result == expected || (result.is_nan() && expected.is_nan());
        assert!(agrees, "{context}: element {index} is {result}, expected {expected}");
    }
}

#[test]
fn the_reference_gives_the_gradients_that_pytorch_gives() -> Result<()> {
    let clamped = Activation::ClampedSwiGlu { limit: 7.0, alpha: 1.702 };
    let cases: [(Activation, &[f32], f32, &[f32]); 12] = [
        (Activation::SwiGlu, &[INFINITY, 2.0], 1.0, &[NAN, INFINITY]),
        (Activation::GeGlu, &[-INFINITY, 2.0], 1.0, &[NAN, NAN]),
        (Activation::GeGluTanh, &[INFINITY, 2.0], 1.0, &[NAN, INFINITY]),
        (Activation::GeluTanh, &[NAN], 1.0, &[NAN]),
        (clamped, &[NAN, 2.0], 1.0, &[0.0, NAN]),
        (clamped, &[1.0, NAN], 1.0, &[NAN, 0.0]),
        (clamped, &[9.0, 9.0], NAN, &[0.0, 0.0]),
        (Activation::Relu, &[NAN], 1.0, &[1.0]),
        (Activation::Relu, &[-1.0], NAN, &[0.0]),
        (Activation::Relu, &[9.0], INFINITY, &[INFINITY]),
        (Activation::ReluSquared, &[NAN], 1.0, &[NAN]),
        (Activation::ReluSquared, &[-1.0], INFINITY, &[0.0]),
    ];
    for (activation, x, gradient, expected) in cases {
        let row = Array2::from_shape_fn((1, x.len()), |(_, column)| x[column]);
        let result = reference::activate_backward(arr2(&[[gradient]]).view(), row.view(), activation)?;
        assert_agree(&result, expected, &format!("{activation:?} of {x:?}"));
    }
    Ok(())
}

#[test]
fn activations_and_their_gradients_follow_the_reference() -> Result<()> {
    const VALUES: [f32; 8] = [NAN, INFINITY, -INFINITY, 0.0, -2.0, 1.5, 7.0, 9.0];
    // Every combination of a gate, an up value and a gradient.
    let digit = |row: usize, place: usize| VALUES[row >> (3 * place) & 7];
    let gradient = Array2::from_shape_fn((512, 1), |(row, _)| digit(row, 2));
    for activation in ACTIVATIONS {
        let x = Array2::from_shape_fn((512, activation.operands()), |(row, column)| digit(row, column));
        let values: Vec<f32> = reference::activate(x.view(), activation)?.into_iter().collect();
        let grad_x: Vec<f32> =
            reference::activate_backward(gradient.view(), x.view(), activation)?.into_iter().collect();
        for cpu in processors() {
            let (x, context) = (array::view(&x)?, format!("{activation:?} on {cpu:?}"));
            assert_agree(&activate(&cpu, x, activation)?.to_vec()?, &values, &context);
            let result = activate_backward(&cpu, array::view(&gradient)?, x, activation)?;
            assert_agree(&result.to_vec()?, &grad_x, &context);
        }
    }
    Ok(())
}

#[test]
fn the_routers_gradient_is_nan_only_where_it_depends_on_nan() -> Result<()> {
    let logits = arr2(&[[0.0f32, NAN, 1.0], [0.0, 0.5, 1.0], [0.0, 0.5, 1.0]]);
    let (ids, gradient) =
        (arr2(&[[0i64, 1], [0, 1], [0, -1]]), arr2(&[[1.0f32, 1.0], [1.0, NAN], [1.0, NAN]]));
    let plain = reference::top_k_backward(gradient.view(), logits.view(), ids.view(), Gate::sigmoid(2))?;
    assert_agree(&plain, &[0.25, NAN, 0.0, 0.25, NAN, 0.0, 0.25, 0.0, 0.0], "the reference");
    for gate in [Gate::sigmoid(2), Gate::softmax(2)].map(|gate| [gate, gate.renormalize()]).concat() {
        let expected: Vec<f32> = reference::top_k_backward(gradient.view(), logits.view(), ids.view(), gate)?
            .into_iter()
            .collect();
        let result = top_k_backward(
            &Cpu::new(),
            array::view(&gradient)?,
            array::view(&logits)?,
            array::view(&ids.mapv(|id| id as i32))?,
            gate,
        )?;
        assert_agree(&result.to_vec()?, &expected, &format!("{gate:?}"));
    }
    Ok(())
}

#[test]
fn a_non_finite_token_reaches_its_own_row_of_a_quantised_product() -> Result<()> {
    const SIDE: usize = 256;
    for (&format, cpu) in Format::ALL.iter().flat_map(|format| processors().map(move |cpu| (format, cpu))) {
        let [(code_dtype, codes), (scale_dtype, _)] = format.packing().parts();
        let planes =
            [(code_dtype, SIDE / format.block() * codes), (scale_dtype, format.scale_row_length(SIDE))];
        let [codes, scales] = planes.map(|(dtype, length)| {
            // Small bytes are finite as the codes and as the scales of any format.
            let bytes: Vec<u8> =
                (0..SIDE * length * dtype.size()).map(|index| (index * 7 % 23) as u8).collect();
            Tensor::from_bytes(&cpu, dtype, &bytes, &[1, SIDE, length])
        });
        let (codes, scales) = (codes?, scales?);
        let stored = Packed::new(format.packing(), &codes, &scales)?;
        // The GEMV for one token and for several, the GEMM, and the backward pass.
        for (rows, weights) in
            [(1, stored), (3, stored), (9, stored), (1, stored.transpose()), (3, stored.transpose())]
        {
            for (value, dtype) in
                [(NAN, DType::BF16), (INFINITY, DType::BF16), (NAN, DType::F32), (INFINITY, DType::F16)]
            {
                let mut x = Array2::from_elem((rows, SIDE), 0.125f32);
                x[[0, 77]] = value;
                let x = convert(&cpu, array::view(&x)?, dtype)?;
                let out = grouped_matmul(&cpu, &x, weights, &Groups::from_sizes(&cpu, &[rows], rows)?)?;
                for (index, result) in
                    convert(&cpu, &out, DType::F32)?.to_vec::<f32>()?.into_iter().enumerate()
                {
                    assert_eq!(
                        result.is_finite(),
                        index >= SIDE,
                        "{format:?}, {rows} rows of {dtype}, {cpu:?}"
                    );
                }
            }
        }
    }
    Ok(())
}

#[test]
fn the_z_loss_of_nan_logits_is_nan() -> Result<()> {
    for logits in [[NAN, NAN], [NAN, INFINITY], [NAN, 1.0]] {
        let (logits, ids, mask) = (arr2(&[logits]), arr2(&[[0]]), moe_cpu::ndarray::arr1(&[true]));
        assert!(
            reference::router_losses(logits.view(), ids.view(), mask.view(), Gate::softmax(1))?
                .z_loss
                .is_nan()
        );
    }
    Ok(())
}
