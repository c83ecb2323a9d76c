//! What only the CUDA back end can get wrong.

use std::ptr::null_mut;

use cudarc::driver::sys;
use moe_conformance::internal::{LayerShape, random_tensor};
use moekit::DType::{BF16, F32};
use moekit::contract::{Device, Memory};
use moekit::{
    Activation, ActivationFormat, Cpu, Cuda, DType, ErrorKind, Experts, Gate, Groups, MatmulOptions,
    OwnedWeights, Packed, Packing, RouterLosses, Routing, RoutingSpec, Tensor, Weights, bf16, convert_into,
};

#[test]
#[ignore = "needs a GPU"]
fn a_tensor_outlives_its_device() {
    for _ in 0..20 {
        let device = Cuda::new(0).unwrap();
        let x = Tensor::from_slice(&device, &[1.5f32, -2.0], &[2]).unwrap();
        let y = moekit::convert(&device, &x, DType::F32).unwrap();
        drop((device, x));
        assert_eq!(y.to_vec::<f32>().unwrap(), [1.5, -2.0]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn memory_of_another_stream_is_refused() {
    let (first, second) = (Cuda::new(0).unwrap(), Cuda::new(0).unwrap());
    let x = Tensor::zeros(&first, DType::F32, &[2]).unwrap();
    let error = moekit::convert(&second, &x, DType::F16).unwrap_err();
    assert!(error.to_string().contains("`x` belongs to another `Cuda`"), "{error}");
    assert!(moekit::convert(&first.clone(), &x, DType::F16).is_ok());
}

#[test]
fn a_missing_gpu_is_an_error() {
    let error = Cuda::new(usize::MAX).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_follows_the_sizes_on_the_device() {
    let device = Cuda::new(0).unwrap();
    let x = Tensor::from_slice(&device, &[1f32, 2.0, 3.0], &[3, 1]).unwrap();
    let weights = Tensor::from_slice(&device, &[10f32, 100.0], &[2, 1, 1]).unwrap();
    let mut sizes = Tensor::from_slice(&device, &[2i32, 1], &[2]).unwrap();
    let mut groups = Groups::from_device_sizes(&device, &sizes, 3).unwrap();
    let mut y = Tensor::zeros(&device, F32, &[3, 1]).unwrap();
    let work = || {
        groups.set_sizes(&sizes)?;
        moekit::grouped_matmul_into(&device, &mut y, &x, &weights, &groups, MatmulOptions::new())
    };
    // SAFETY: the groups always have three rows.
    let mut graph = unsafe { device.capture(work) }.unwrap();
    assert_eq!(y.to_vec::<f32>().unwrap(), [0.0; 3]);
    drop((x, weights, groups));
    let _in_their_place = Tensor::zeros(&device, F32, &[3]).unwrap();
    graph.replay().unwrap();
    assert_eq!(y.to_vec::<f32>().unwrap(), [10.0, 20.0, 300.0]);
    convert_into(&device, &mut sizes, &Tensor::from_slice(&device, &[0i32, 3], &[2]).unwrap()).unwrap();
    graph.replay().unwrap();
    assert_eq!(y.to_vec::<f32>().unwrap(), [100.0, 200.0, 300.0]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_larger_call_leaves_a_graph_intact() {
    let device = Cuda::new(0).unwrap();
    let layer = LayerShape::new([1, 256, 128, 8, 2]).random_layer(&device, BF16, 0).unwrap();
    let [x, many] =
        [1, 4096].map(|tokens| random_tensor(&device, BF16, &[tokens, 256], 1.0, tokens as u64).unwrap());
    let [mut y, mut y_of_many] = [&x, &many].map(|x| Tensor::empty(&device, BF16, x.shape()).unwrap());
    let mut workspace = layer.workspace(4096, BF16).unwrap();
    // SAFETY: each call plans before it reads its routing, and nothing else does.
    let graphs = unsafe {
        [
            device.capture(|| layer.forward_into(&mut y, &x, &mut workspace)),
            device.capture(|| convert_into(&device, &mut y, &layer.forward(&x)?)),
        ]
    };
    layer.forward_into(&mut y_of_many, &many, &mut workspace).unwrap();
    drop(workspace);
    let bystanders: Vec<_> =
        (0..24).map(|power| Tensor::zeros(&device, DType::U8, &[1 << power]).unwrap()).collect();
    for mut graph in graphs.map(Result::unwrap) {
        convert_into(&device, &mut y, &x).unwrap();
        (0..2).for_each(|_| graph.replay().unwrap());
        assert!(y.to_bytes().unwrap() == layer.forward(&x).unwrap().to_bytes().unwrap());
    }
    assert!(y_of_many.to_bytes().unwrap() == layer.forward(&many).unwrap().to_bytes().unwrap());
    assert!(bystanders.iter().all(|zeros| zeros.to_bytes().unwrap().iter().all(|&byte| byte == 0)));
}

#[test]
#[ignore = "needs a GPU"]
fn another_thread_may_close_a_device_during_a_capture() {
    let device = Cuda::new(0).unwrap();
    let x = Tensor::from_slice(&device, &[1.5f32, -2.0], &[2]).unwrap();
    let mut y = Tensor::zeros(&device, BF16, &[2]).unwrap();
    let open_and_close = || {
        let other = Cuda::new(0).unwrap();
        // SAFETY: the stream is that of `other`, which is dropped last.
        let borrower = unsafe { other.on_stream(other.raw_stream()) }.unwrap();
        moekit::convert(&borrower, &Tensor::zeros(&borrower, F32, &[2]).unwrap(), BF16).unwrap();
    };
    let work = || {
        std::thread::spawn(open_and_close).join().unwrap();
        convert_into(&device, &mut y, &x)
    };
    // SAFETY: there is no routing.
    unsafe { device.capture(work) }.unwrap().replay().unwrap();
    assert_eq!(y.to_vec::<bf16>().unwrap(), [1.5, -2.0].map(bf16::from_f32));
}

#[test]
#[ignore = "needs a GPU"]
fn a_whole_step_replays_with_other_routings() {
    let device = Cuda::new(0).unwrap();
    let layer = LayerShape::new([1000, 256, 128, 16, 4]).random_layer(&device, BF16, 0).unwrap();
    let tokens = |spread, seed| random_tensor(&device, BF16, &[1000, 256], spread, seed).unwrap();
    let (mut x, gradient) = (tokens(1.0, 0), tokens(1.0, 1));
    let (mut y, mut tape) = layer.forward_taped(&x).unwrap();
    let mut gradients = layer.backward(&gradient, &x, &tape).unwrap();
    let mut scratch = layer.training_scratch(1000, BF16).unwrap();
    let mut losses = RouterLosses::new(&device, 16, layer.gate()).unwrap();
    let mut grad_logits = Tensor::empty(&device, F32, &[1000, 16]).unwrap();
    let mut step = |x: &Tensor<Cuda>, gradients: &mut moekit::LayerGradients<Cuda>| {
        layer.forward_taped_into(&mut y, x, &mut tape, &mut scratch)?;
        losses.measure(tape.logits(), tape.expert_ids(), None)?;
        losses.gradient_into(&mut grad_logits, tape.logits(), None, 10.0, 1.0)?;
        layer.backward_into(gradients.into(), &gradient, Some(grad_logits.view()), x, &tape, &mut scratch)
    };
    let bytes = |gradients: &moekit::LayerGradients<Cuda>| -> Vec<_> {
        let all = gradients.parameters.iter().map(|(_, gradient)| gradient).chain([&gradients.input]);
        all.map(|gradient| gradient.to_bytes().unwrap()).collect()
    };
    // SAFETY: every pass has 1000 tokens.
    let mut graph = unsafe { device.capture(|| step(&x, &mut gradients)) }.unwrap();
    // Tokens of zeros all go to the first four experts.
    for (spread, seed) in [(1.0, 2), (0.0, 3), (3.0, 4)] {
        convert_into(&device, &mut x, &tokens(spread, seed)).unwrap();
        graph.replay().unwrap();
        let replayed = bytes(&gradients);
        step(&x, &mut gradients).unwrap();
        assert!(replayed == bytes(&gradients), "seed {seed}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_capture_refuses_to_wait_and_recovers() {
    let device = Cuda::new(0).unwrap();
    let x = Tensor::from_slice(&device, &[1f32], &[1]).unwrap();
    let works: [&dyn Fn() -> moekit::Result<()>; 3] =
        [&|| x.to_bytes().map(drop), &|| device.synchronize(), &|| {
            Tensor::from_slice(&device, &[1f32], &[1]).map(drop)
        }];
    for work in works {
        // SAFETY: there is no routing.
        let error = unsafe { device.capture(work) }.unwrap_err();
        assert!(error.to_string().contains("cannot be captured"), "{error}");
        work().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_callers_stream_and_memory_are_used_in_order() {
    let device = Cuda::new(0).unwrap();
    let (mut context, mut stream, mut address, mut results) = (null_mut(), null_mut(), 0, [0f32; 2]);
    let succeeds = |status| assert_eq!(status, sys::CUresult::CUDA_SUCCESS);
    // SAFETY: the stream and the 16 bytes are freed only after the wait, and the two halves do not overlap.
    unsafe {
        succeeds(sys::cuDevicePrimaryCtxRetain(&mut context, 0));
        succeeds(sys::cuCtxSetCurrent(context));
        succeeds(sys::cuStreamCreate(&mut stream, 1));
        succeeds(sys::cuMemAlloc_v2(&mut address, 16));
        for stream in [stream, null_mut()] {
            let borrower = device.on_stream(stream.cast()).unwrap();
            assert_eq!(borrower.raw_stream(), stream.cast());
            let half = |start| {
                Tensor::from_buffer(&borrower, F32, borrower.borrow_memory(start, 8).unwrap(), &[1, 2])
                    .unwrap()
            };
            let (x, mut y) = (half(address), half(address + 8));
            assert_eq!(y.view().memory().address() as u64, address + 8);
            succeeds(sys::cuMemsetD32Async(address, 3f32.to_bits(), 4, stream));
            moekit::activate_into(&borrower, &mut y, &x, Activation::ReluSquared).unwrap();
            drop((x, y, borrower));
            succeeds(sys::cuMemcpyDtoHAsync_v2(results.as_mut_ptr().cast(), address + 8, 8, stream));
            succeeds(sys::cuStreamSynchronize(stream));
            assert_eq!(results, [9.0; 2]);
        }
        for (address, bytes) in
            [(results.as_ptr() as u64, 8), (0, 8), (address, 1 << 44), (address, usize::MAX)]
        {
            assert!(
                device
                    .borrow_memory(address, bytes)
                    .is_err_and(|error| error.kind() == ErrorKind::InvalidArgument)
            );
        }
        succeeds(sys::cuMemFree_v2(address));
        succeeds(sys::cuStreamDestroy_v2(stream));
        succeeds(sys::cuDevicePrimaryCtxRelease_v2(0));
    }
}

/// Which of `values` are NaN or infinite.
fn non_finite(values: &Tensor<Cuda>) -> Vec<bool> {
    values.to_vec::<f32>().unwrap().iter().map(|value| !value.is_finite()).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn the_gradient_of_tanh_gelu_shows_an_overflow() {
    let device = Cuda::new(0).unwrap();
    let row = |values: [f32; 5]| Tensor::from_slice(&device, &values, &[1, 5]).unwrap();
    let x = row([f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e30, -1e30]);
    let grad_x = moekit::activate_backward(&device, &row([1.0; 5]), &x, Activation::GeluTanh).unwrap();
    assert_eq!(non_finite(&grad_x), [true, true, true, false, false]);
    assert_eq!(grad_x.to_vec::<f32>().unwrap()[3..], [1.0, 0.0]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_clamp_stops_a_non_finite_gradient() {
    let device = Cuda::new(0).unwrap();
    let row = |values: &[f32]| Tensor::from_slice(&device, values, &[1, values.len()]).unwrap();
    let gradient = row(&[f32::NAN; 2]);
    let grad_x = moekit::activate_backward(&device, &gradient, &row(&[-1.0, 1.0]), Activation::Relu).unwrap();
    assert_eq!(non_finite(&grad_x), [false, true]);
    let (x, clamped) = (row(&[8.0, 1.0, 1.0, 8.0]), Activation::ClampedSwiGlu { limit: 7.0, alpha: 1.702 });
    let grad_x = moekit::activate_backward(&device, &gradient, &x, clamped).unwrap();
    assert_eq!(non_finite(&grad_x), [false, true, true, false]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_choice_of_no_expert_passes_no_gradient() {
    let device = Cuda::new(0).unwrap();
    let matrix = |values: [f32; 4]| Tensor::from_slice(&device, &values, &[2, 2]).unwrap();
    let ids = Tensor::from_slice(&device, &[0i32, -1, -1, -1], &[2, 2]).unwrap();
    let (gradient, logits) = (matrix([1.0, f32::NAN, 1.0, 1.0]), matrix([0.0, 0.0, f32::NAN, 0.0]));
    let grad_logits = moekit::top_k_backward(&device, &gradient, &logits, &ids, Gate::softmax(2)).unwrap();
    assert_eq!(grad_logits.to_vec::<f32>().unwrap(), [0.25, -0.25, 0.0, 0.0]);
}

/// Row `r` has the byte `r` in all its scales, which covers their whole range, with infinities and NaN.
#[test]
#[ignore = "needs a Hopper GPU"]
fn repacking_keeps_weights_with_extreme_scales() {
    use Packing::*;
    const SIZE: usize = 256;
    let (device, cpu) = (Cuda::new(0).unwrap(), Cpu::new());
    let identity =
        Vec::from_iter((0..SIZE * SIZE).map(|index| bf16::from(u8::from(index % (SIZE + 1) == 0))));
    let x = Tensor::from_slice(&device, &identity, &[SIZE, SIZE]).unwrap();
    let groups = Groups::from_sizes(&device, &[SIZE / 16; 16], SIZE).unwrap();
    for packing in [Mxfp4, Fp8, Int4, Int8G32, Q4_0, Q4K, Q6K] {
        let fills: [fn(usize, usize) -> usize; 2] = [|row, byte| (row + byte * byte / 3) % 127, |row, _| row];
        let planes = Vec::from_iter(packing.parts().into_iter().zip(fills).map(|((dtype, count), fill)| {
            let length = SIZE / packing.block() * count;
            let row = |row| (0..length * dtype.size()).map(move |byte| (fill(row % SIZE, byte) * 129) as u8);
            (dtype, Vec::from_iter((0..16 * SIZE).flat_map(row)), [16, SIZE, length])
        }));
        fn upload<B: Device>(device: &B, planes: &[(DType, Vec<u8>, [usize; 3])]) -> [Tensor<B>; 2] {
            [0, 1].map(|index| {
                Tensor::from_bytes(device, planes[index].0, &planes[index].1, &planes[index].2).unwrap()
            })
        }
        let ([codes, scales], host) = (upload(&device, &planes), upload(&cpu, &planes));
        let expected =
            moekit::cpu::reference::unpack::<f64>(Packed::new(packing, &host[0], &host[1]).unwrap()).unwrap();
        let weights = OwnedWeights::packed(packing, codes, scales).unwrap().repacked().unwrap();
        assert!(matches!(Weights::from(&weights), Weights::Repacked(_)), "{packing}");

        let mut y = Tensor::empty(&device, F32, &[SIZE, SIZE]).unwrap();
        moekit::grouped_matmul_into(&device, &mut y, &x, &weights, &groups, MatmulOptions::new()).unwrap();
        for (index, result) in y.to_vec::<f32>().unwrap().into_iter().enumerate() {
            let (input, row) = (index / SIZE, index % SIZE);
            let (result, weight) = (f64::from(result), expected[[0, row, input]]);
            let all = |is: fn(f64) -> bool| (0..SIZE).all(|input| is(expected[[0, row, input]]));
            let is_close = (result - weight).abs() <= weight.abs() * (1.0 / 256.0 + 1e-6) + 2f64.powi(-121);
            // A weight that overflows bf16 may spoil its whole row, and one that is not finite must.
            let is_right = match (all(f64::is_finite), all(|weight| weight.abs() < 3e38)) {
                (true, true) => is_close,
                (true, false) => is_close || !result.is_finite(),
                (false, _) => !result.is_finite(),
            };
            assert!(is_right, "{packing} has {result:e} for {weight:e} in row {row}");
        }
    }
}

/// Such groups are multiplied by copies of the weights in the scratch, a few experts at a time. The suite's reference
/// would take minutes over them.
#[test]
#[ignore = "needs a Hopper GPU"]
fn very_long_groups_match_the_dequantised_experts() {
    let (device, [tokens, hidden, width, count]) = (Cuda::new(0).unwrap(), [8200, 256, 768, 23]);
    let random =
        |dtype, shape: &[usize], spread, seed| random_tensor(&device, dtype, shape, spread, seed).unwrap();
    let (x, weights) = (random(BF16, &[tokens, hidden], 1.0, 0), random(F32, &[tokens, 2], 1.0, 1));
    // The lengths differ, and some are zero.
    let ids = Vec::from_iter((0..2 * tokens).map(|pair| ((pair / 2 * pair % 1009).pow(2) % count) as i32));
    let ids = Tensor::from_slice(&device, &ids, &[tokens, 2]).unwrap();
    let routing = Routing::new(&device, &ids, RoutingSpec::new(count)).unwrap();
    let biases = [2 * width, hidden].map(|outputs| random(BF16, &[count, outputs], 1.0, outputs as u64));
    for (packing, rows_per_scale, unit) in [(Packing::Iq3S, 1, 4e-4), (Packing::Fp8, 128, 1e-3)] {
        let [gate_up, down] = [[2 * width, hidden], [hidden, width]].map(|[outputs, inputs]| {
            let ([(code_dtype, codes), (scale_dtype, _)], blocks) =
                (packing.parts(), inputs / packing.block());
            // No byte is FP8's NaN.
            let bytes =
                Vec::from_iter((0..count * outputs * blocks * codes).map(|at| (at * at % 1013) as u8 & 0xf7));
            let codes =
                Tensor::from_bytes(&device, code_dtype, &bytes, &[count, outputs, blocks * codes]).unwrap();
            let scales = random(scale_dtype, &[count, outputs / rows_per_scale, blocks], unit, 2);
            OwnedWeights::packed(packing, codes, scales).unwrap()
        });
        let dense = [&gate_up, &down].map(|packed| moekit::dequantize(&device, packed, BF16).unwrap());
        let both = [
            Experts::new(&gate_up, &down, Activation::SwiGlu),
            Experts::new(&dense[0], &dense[1], Activation::SwiGlu),
        ];
        let [results, expected] = both.map(|experts| {
            let experts = experts.unwrap().with_biases(biases[0].view(), biases[1].view()).unwrap();
            moekit::experts(&device, &x, &experts, &weights, &routing).unwrap().to_vec::<bf16>().unwrap()
        });
        for (index, (result, expected)) in results.into_iter().zip(expected).enumerate() {
            let (result, expected) = (result.to_f32(), expected.to_f32());
            assert!(
                result == expected && result.is_finite(),
                "{packing} has {result} for {expected} at {index}"
            );
        }
    }
}

/// With FP8 activations, such groups are multiplied by FP8 copies of MXFP4. The suite checks the shorter ones.
#[test]
#[ignore = "needs a Hopper GPU"]
fn very_long_groups_with_fp8_activations_match_shorter_ones() {
    let (device, [tokens, hidden, width, count]) = (Cuda::new(0).unwrap(), [8200, 320, 1984, 23]);
    let random =
        |dtype, shape: &[usize], spread, seed| random_tensor(&device, dtype, shape, spread, seed).unwrap();
    let (x, weights) = (random(BF16, &[tokens, hidden], 1.0, 0), random(F32, &[tokens, 2], 1.0, 1));
    let ids = Vec::from_iter((0..2 * tokens).map(|pair| ((pair / 2 * pair % 1009).pow(2) % count) as i32));
    let ids = Tensor::from_slice(&device, &ids, &[tokens, 2]).unwrap();
    let biases = [(2 * width, 1.0), (hidden, 1e-9)]
        .map(|(outputs, spread)| random(BF16, &[count, outputs], spread, 2));
    let [gate_up, down] = [[2 * width, hidden], [hidden, width]].map(|[outputs, inputs]| {
        let plane = |columns, byte: fn(usize, usize) -> usize| {
            let bytes = (0..count * outputs * columns).map(|at| byte(at / columns, at * at % 1013) as u8);
            Tensor::from_slice(&device, &Vec::from_iter(bytes), &[count, outputs, columns]).unwrap()
        };
        // A row's scales span all that a copy holds exactly, and every fourth row is far smaller than its neighbours.
        let scales = plane(inputs / 32, |row, noise| if row % 4 == 3 { 80 } else { 110 } + noise % 15);
        let codes = plane(inputs / 2, |_, noise| noise);
        OwnedWeights::packed(Packing::Mxfp4, codes, scales).unwrap()
    });
    let experts = Experts::new(&gate_up, &down, Activation::SwiGlu)
        .and_then(|experts| experts.with_biases(biases[0].view(), biases[1].view()))
        .and_then(|experts| experts.with_activation_format(ActivationFormat::Fp8))
        .unwrap();
    let run = |first, length| {
        let [x, weights, ids] = [&x, &weights, &ids].map(|all| all.view().narrow(0, first, length).unwrap());
        let routing = Routing::new(&device, ids, RoutingSpec::new(count)).unwrap();
        moekit::experts(&device, x, &experts, weights, &routing).unwrap().to_vec::<bf16>().unwrap()
    };
    let (results, expected) = (run(0, tokens), [run(0, tokens / 2), run(tokens / 2, tokens / 2)].concat());
    let mut errors =
        Vec::from_iter(results.chunks(hidden).zip(expected.chunks(hidden)).map(|(own, other)| {
            let pairs = || {
                own.iter()
                    .zip(other)
                    .zip([1.0, 1.0, 1.0, 2f32.powi(30)].into_iter().cycle())
                    .map(|((own, other), unit)| (own.to_f32() * unit, other.to_f32() * unit))
            };
            let squares: f32 = pairs().map(|(own, other)| (own - other).powi(2)).sum();
            (squares / pairs().map(|(_, other)| other * other).sum::<f32>()).sqrt()
        }));
    errors.sort_by(f32::total_cmp);
    // The sums have another order, so a few activations take the neighbouring code.
    let [median, worst] = [errors[tokens / 2], errors[tokens - 1]];
    assert!(
        errors[0] >= 0.0 && median < 0.01 && worst < 0.06,
        "rows differ by {median}, and by up to {worst}"
    );
}
