//! What only the wgpu back end can get wrong.
//!
//! Many of these open a device as an application would. NVIDIA's driver can hang if several threads do that at once, so
//! use `--test-threads 1` there.

use moe_conformance::internal::{LayerShape, random_tensor};
use moekit::DType::{BF16, F16, F32, I32, U8};
use moekit::contract::{Device, Measure};
use moekit::{
    Activation, ErrorKind, F8E4M3, Gate, Groups, Layout, MatmulOptions, Packed, Packing, Routing,
    RoutingSpec, Tensor, View, Wgpu, bf16, convert, convert_into, f16,
};
use wgpu::{BufferUsages, Limits};

/// An application's own adapter, device and queue.
fn application(limits: Limits) -> (Wgpu, wgpu::Device, wgpu::Queue) {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.flags = wgpu::InstanceFlags::empty();
    let adapter =
        pollster::block_on(wgpu::Instance::new(descriptor).request_adapter(&Default::default())).unwrap();
    let descriptor = wgpu::DeviceDescriptor { required_limits: limits, ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
    (Wgpu::from_device(&adapter, &device, &queue).unwrap(), device, queue)
}

fn buffer(device: &wgpu::Device, size: u64, usage: BufferUsages) -> wgpu::Buffer {
    device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
}

/// The bytes of `y` and of every gradient.
fn training_step(
    device: &Wgpu,
    [tokens, hidden, width, experts]: [usize; 4],
    dtype: moekit::DType,
) -> Vec<Vec<u8>> {
    let layer = LayerShape::new([tokens, hidden, width, experts, 2]).random_layer(device, dtype, 0).unwrap();
    let [x, gradient] =
        [1, 2].map(|seed| random_tensor(device, dtype, &[tokens, hidden], 1.0, seed).unwrap());
    let (y, tape) = layer.forward_taped(&x).unwrap();
    let gradients = layer.backward(&gradient, &x, &tape).unwrap();
    let all = gradients.parameters.iter().map(|(_, gradient)| gradient).chain([&gradients.input, &y]);
    all.map(|tensor| tensor.to_bytes().unwrap()).collect()
}

#[test]
fn other_types_than_those_of_wgpu_are_refused() {
    let error = Wgpu::from_device(&1, &2, &3).unwrap_err();
    assert!(error.to_string().contains("`adapter` is not a `wgpu::Adapter`"), "{error}");
}

#[test]
#[ignore = "needs an adapter"]
fn threads_open_and_close_devices_at_once() {
    let open_and_close = |value: u8| {
        let device = Wgpu::new().unwrap();
        let x = Tensor::from_slice(&device, &[f32::from(value)], &[1]).unwrap();
        assert_eq!(convert(&device, &x, F16).unwrap().to_vec::<f16>().unwrap(), [f16::from(value)]);
    };
    std::thread::scope(|scope| {
        for first in 0..8 {
            scope.spawn(move || (first..first + 2).for_each(open_and_close));
        }
    });
}

#[test]
#[ignore = "needs an adapter"]
fn an_applications_buffers_are_used_in_order() {
    let (own, device, queue) = application(Limits::default());
    let [input, output] = [BufferUsages::COPY_DST, BufferUsages::COPY_SRC]
        .map(|usage| buffer(&device, 8, BufferUsages::STORAGE | usage));
    let shared = |buffer: &wgpu::Buffer| {
        Tensor::from_buffer(&own, F32, own.share_buffer(buffer).unwrap(), &[1, 2]).unwrap()
    };
    queue.write_buffer(&input, 0, &[3f32.to_le_bytes(), 4f32.to_le_bytes()].concat());
    moekit::activate_into(&own, &mut shared(&output), &shared(&input), Activation::ReluSquared).unwrap();

    let copy = Tensor::zeros(&own, F32, &[2]).unwrap();
    let mut encoder = device.create_command_encoder(&Default::default());
    encoder.copy_buffer_to_buffer(
        &output,
        0,
        copy.view().memory().raw_buffer().downcast_ref().unwrap(),
        0,
        8,
    );
    queue.submit([encoder.finish()]);
    assert_eq!(copy.to_vec::<f32>().unwrap(), [9.0, 16.0]);

    let refusals = [
        (convert_into(&own, &mut shared(&input), &shared(&input)), "are in one buffer"),
        (shared(&input).to_bytes().map(drop), "COPY_SRC"),
        (own.share_buffer(&buffer(&device, 8, BufferUsages::UNIFORM)).map(drop), "lacks the usage STORAGE"),
    ];
    for (outcome, words) in refusals {
        let error = outcome.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

fn raw_buffer(view: View<'_, Wgpu>) -> wgpu::Buffer {
    view.memory().raw_buffer().downcast_ref::<wgpu::Buffer>().unwrap().clone()
}

fn shared_indices(device: &Wgpu, buffer: &wgpu::Buffer) -> Tensor<Wgpu> {
    Tensor::from_buffer(device, I32, device.share_buffer(buffer).unwrap(), &[buffer.size() as usize / 4])
        .unwrap()
}

#[test]
#[ignore = "needs an adapter"]
fn an_application_cannot_change_the_indices_that_shaders_trust() {
    let (own, _, queue) = application(Limits::default());
    let ids = Tensor::from_slice(&own, &[1, 0, 1], &[3, 1]).unwrap();
    let routing = Routing::new(&own, &ids, RoutingSpec::new(2)).unwrap();
    let groups = Groups::from_sizes(&own, &[1, 2], 3).unwrap();
    let views = [
        groups.starts(),
        groups.lengths(),
        routing.groups().starts(),
        routing.groups().lengths(),
        routing.row_of_pair(),
        routing.pair_of_row(),
        routing.counts(),
        routing.planner_scratch(),
    ];
    for view in views {
        let (before, buffer) = (view.to_vec::<i32>(&own).unwrap(), raw_buffer(view));
        let mut shared = shared_indices(&own, &buffer);
        assert_eq!(shared.to_vec::<i32>().unwrap(), before);

        queue.write_buffer(&buffer, 0, &7i32.to_le_bytes());
        assert_eq!(view.to_vec::<i32>(&own).unwrap(), before);
        let nines = Tensor::from_slice(&own, &vec![9; before.len()], shared.shape()).unwrap();
        moekit::round_up_into(&own, &mut shared, &nines, 1).unwrap();
        assert_eq!(shared.to_vec::<i32>().unwrap(), vec![9; before.len()]);
        assert_eq!(view.to_vec::<i32>(&own).unwrap(), before);
    }
    let x = Tensor::from_slice(&own, &[10f32, 20.0, 30.0], &[3, 1]).unwrap();
    assert_eq!(moekit::gather(&own, &x, &routing).unwrap().to_vec::<f32>().unwrap(), [20.0, 10.0, 30.0]);
}

#[test]
#[ignore = "needs an adapter"]
fn an_applications_copy_of_a_routing_follows_each_new_plan() {
    let own = application(Limits::default()).0;
    let [first, second] = [[1, 0, 1], [0, 0, 0]].map(|ids| Tensor::from_slice(&own, &ids, &[3, 1]).unwrap());
    let mut routing = Routing::new(&own, &first, RoutingSpec::new(2)).unwrap();
    let read = |buffer| shared_indices(&own, buffer).to_vec::<i32>().unwrap();

    // This copy is asked for before the plan is submitted.
    let lengths =
        own.batch(|| routing.replan(&second).map(|()| raw_buffer(routing.groups().lengths()))).unwrap();
    assert_eq!(read(&lengths), [3, 0]);
    routing.replan(&first).unwrap();
    assert_eq!(read(&lengths), [1, 2]);

    lengths.destroy();
    routing.replan(&second).unwrap();
    assert_eq!(routing.statistics().unwrap().load, [3, 0]);
}

#[test]
#[ignore = "needs an adapter"]
fn codes_may_have_any_stride_along_an_axis_of_one_element() {
    let device = Wgpu::new().unwrap();
    let bytes = Tensor::from_slice(&device, &(0..32).collect::<Vec<u8>>(), &[32]).unwrap();
    let layout = Layout::strided(U8, &[1, 1, 32], &[3, 5, 1], 0).unwrap();
    let scales = Tensor::from_slice(&device, &[f16::from_f32(0.5)], &[1, 1, 1]).unwrap();
    let weights =
        Packed::new(Packing::Q8_0, View::new(bytes.view().memory(), layout).unwrap(), &scales).unwrap();
    let x = Tensor::from_slice(&device, &[1f32; 32], &[1, 32]).unwrap();
    let y =
        moekit::grouped_matmul(&device, &x, weights, &Groups::from_sizes(&device, &[1], 1).unwrap()).unwrap();
    assert_eq!(y.to_vec::<f32>().unwrap(), [248.0]);
}

#[test]
#[ignore = "needs an adapter"]
fn bf16_tokens_and_quantized_weights_may_lie_far_outside_the_range_of_f16() {
    const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let (device, [rows, lines, inputs]) = (Wgpu::new().unwrap(), [9, 2184, 160]);
    // With fewer lines the GEMV would run. The first 64 are usual ones, so that a tile may misfit by its rows alone. Every
    // sum is exact in f32.
    let line_power = |line: usize| if line < 64 { -6 } else { [-60, -20, -16, 0, 1, 9, 50][line % 7] };
    let scale_power = |line: usize, block: usize| line_power(line) - (line + block) as i32 % 3;
    let code = |line: usize, input: usize| (line + input / 2) % 8;
    let codes = Vec::from_iter((0..lines * inputs / 2).map(|at| 0x11 * code(at / 80, at % 80 * 2) as u8));
    let scales = Vec::from_iter((0..lines * inputs / 32).map(|at| (127 + scale_power(at / 5, at % 5)) as u8));
    let codes = Tensor::from_slice(&device, &codes, &[1, lines, inputs / 2]).unwrap();
    let scales = Tensor::from_slice(&device, &scales, &[1, lines, inputs / 32]).unwrap();
    let weights = Packed::new(Packing::Mxfp4, &codes, &scales).unwrap();
    let groups = Groups::from_sizes(&device, &[rows], rows).unwrap();

    for row_powers in [[0; 9], [-50, -30, -12, -11, 0, 9, 10, 16, 60]] {
        let token = |row: usize, input: usize| ((row + 3 * input) % 7) as f32 * 2f32.powi(row_powers[row]);
        let x = Vec::from_iter((0..rows * inputs).map(|at| bf16::from_f32(token(at / inputs, at % inputs))));
        let x = Tensor::from_slice(&device, &x, &[rows, inputs]).unwrap();
        let mut y = Tensor::zeros(&device, F32, &[rows, lines]).unwrap();
        moekit::grouped_matmul_into(&device, &mut y, &x, weights, &groups, MatmulOptions::new()).unwrap();
        for (at, found) in y.to_vec::<f32>().unwrap().into_iter().enumerate() {
            let (row, line) = (at / lines, at % lines);
            let weight = |input| E2M1[code(line, input)] * 2f32.powi(scale_power(line, input / 32));
            let expected: f32 = (0..inputs).map(|input| token(row, input) * weight(input)).sum();
            assert_eq!(found, expected, "row {row} of {row_powers:?}, line {line}");
        }
    }
}

#[test]
#[ignore = "needs an adapter"]
fn quantized_weights_may_end_within_a_step_of_the_gemm() {
    let (device, [rows, lines, inputs]) = (Wgpu::new().unwrap(), [70, 2180, 48]);
    let (token, weight) = (|at: usize| (at % 5) as f32, |at: usize| (at % 13) as f32 - 6.0);
    let x = Vec::from_iter((0..rows * inputs).map(|at| f16::from_f32(token(at))));
    let x = Tensor::from_slice(&device, &x, &[rows, inputs]).unwrap();
    let codes = Vec::from_iter((0..lines * inputs).map(|at| F8E4M3::from_f32(weight(at))));
    let codes = Tensor::from_slice(&device, &codes, &[1, lines, inputs]).unwrap();
    let scales = Tensor::from_slice(&device, &vec![1f32 / 64.0; lines], &[1, lines, 1]).unwrap();
    let weights = Packed::new(Packing::Fp8, &codes, &scales).unwrap();
    let groups = Groups::from_sizes(&device, &[rows], rows).unwrap();
    let y = moekit::grouped_matmul(&device, &x, weights, &groups).unwrap();
    for (at, found) in y.to_vec::<f16>().unwrap().into_iter().enumerate() {
        let product = |input| token(at / lines * inputs + input) * weight(at % lines * inputs + input);
        assert_eq!(found.to_f32(), (0..inputs).map(product).sum::<f32>() / 64.0, "at {at}");
    }
}

#[test]
#[ignore = "needs an adapter"]
fn one_token_takes_separate_kernels_where_the_fused_ones_lack_bindings() {
    let output = |limits| {
        let device = application(limits).0;
        let layer = LayerShape::new([1, 64, 64, 12, 3]).random_layer(&device, F32, 0).unwrap();
        let layer = layer.with_selection_bias(random_tensor(&device, F32, &[12], 0.1, 2).unwrap()).unwrap();
        let y = layer.forward(&random_tensor(&device, F32, &[1, 64], 1.0, 1).unwrap()).unwrap();
        (y.to_vec::<f32>().unwrap(), device.kernel_count())
    };
    let (fused, fewer) = output(Limits { max_storage_buffers_per_shader_stage: 16, ..Limits::default() });
    // A selection bias is the router's ninth operand, and the second projection takes three bindings.
    let (separate, more) = output(Limits { max_storage_buffer_binding_size: 72 << 10, ..Limits::default() });
    assert_eq!(more, fewer + 2);
    let largest = fused.iter().fold(0.0, |largest, value| value.abs().max(largest));
    assert!(fused.iter().zip(separate).all(|(fused, separate)| (fused - separate).abs() < 1e-5 * largest));
}

#[test]
#[ignore = "needs an adapter"]
fn gradients_are_not_finite_where_the_reference_says_so() {
    let (device, nan, infinity) = (Wgpu::new().unwrap(), f32::NAN, f32::INFINITY);
    let row = |values: &[f32]| Tensor::from_slice(&device, values, &[1, values.len()]).unwrap();
    let backward = |activation: Activation, x: &[f32]| {
        let gradient = row(&vec![1.0; x.len() / activation.operands()]);
        moekit::activate_backward(&device, &gradient, &row(x), activation).unwrap().to_vec::<f32>().unwrap()
    };
    let found = backward(Activation::GeluTanh, &[nan, infinity, -infinity, 1e30, -1e30]);
    assert!(found[..3].iter().all(|value| value.is_nan()) && found[3..] == [1.0, 0.0], "{found:?}");
    // As in PyTorch, a clamp stops the gradient of NaN too.
    let found = backward(Activation::ClampedSwiGlu { limit: 7.0, alpha: 1.702 }, &[8.0, nan, nan, 8.0]);
    assert_eq!(found, [0.0; 4]);

    // A dropped choice has no gradient, whatever is given for it, and whatever the logits are.
    let router = |gradient: &[f32], logits: &[f32], ids: [i32; 2]| {
        let ids = Tensor::from_slice(&device, &ids, &[1, 2]).unwrap();
        let gate = Gate::softmax(2);
        moekit::top_k_backward(&device, &row(gradient), &row(logits), &ids, gate)
            .unwrap()
            .to_vec::<f32>()
            .unwrap()
    };
    assert_eq!(router(&[1.0, nan], &[0.0, 0.0], [0, -1]), [0.25, -0.25]);
    assert_eq!(router(&[1.0, 1.0], &[nan, 0.0], [-1, -1]), [0.0, 0.0]);
}

#[test]
#[ignore = "needs an adapter"]
fn memory_of_another_device_is_refused() {
    let (first, second) = (Wgpu::new().unwrap(), Wgpu::new().unwrap());
    let x = Tensor::from_slice(&first, &[1.5f32], &[1]).unwrap();
    let error = convert(&second, &x, F16).unwrap_err();
    assert!(error.to_string().contains("`x` belongs to another `Wgpu`"), "{error}");
    let y = convert(&first.clone(), &x, F32).unwrap();
    drop((first, x));
    assert_eq!(y.to_vec::<f32>().unwrap(), [1.5]);
}

#[test]
#[ignore = "needs an adapter"]
fn small_bindings_and_short_dispatches_change_no_bit() {
    let whole = application(Limits::default()).0;
    let limits = Limits {
        max_storage_buffer_binding_size: 32 << 10,
        max_compute_workgroups_per_dimension: 23,
        ..Limits::default()
    };
    let split = application(limits).0;
    // Both stacks of weights take several bindings, and the rows take two.
    for (shape, dtype) in [([120, 64, 32, 7], F32), ([211, 61, 30, 11], BF16)] {
        assert!(training_step(&split, shape, dtype) == training_step(&whole, shape, dtype), "{dtype}");
    }
}

#[test]
#[ignore = "needs an adapter"]
fn an_output_may_take_any_number_of_bindings_and_an_input_may_not() {
    let device = application(Limits { max_storage_buffer_binding_size: 4096, ..Limits::default() }).0;
    let values: Vec<_> = (0..800).map(|value| value as f32).collect();
    let x = Tensor::from_slice(&device, &values, &[2, 400]).unwrap();
    let ids =
        Tensor::from_slice(&device, &(0..32).map(|pair| pair % 16).collect::<Vec<i32>>(), &[2, 16]).unwrap();
    let routing = Routing::new(&device, &ids, RoutingSpec::new(16)).unwrap();
    let rows = moekit::gather(&device, &x, &routing).unwrap();
    assert_eq!(rows.to_vec::<f32>().unwrap(), values.repeat(16));

    let error = moekit::scatter(&device, &rows, &routing).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("8 bindings of 4096 bytes"),
        "{error}"
    );
}

/// The values of `[matrices, rows, 256]` weights whose codes vary, in a format that has one f16 scale for 256 weights.
fn dequantized(device: &Wgpu, packing: Packing, [matrices, rows]: [usize; 2]) -> moekit::Result<Vec<f32>> {
    let [(_, length), _] = packing.parts();
    let codes: Vec<_> = (0..matrices * rows * length).map(|index| (index % 251) as u8).collect();
    let scales: Vec<_> = (1..=matrices * rows).map(|scale| f16::from_f32(scale as f32)).collect();
    let codes = Tensor::from_slice(device, &codes, &[matrices, rows, length])?;
    let scales = Tensor::from_slice(device, &scales, &[matrices, rows, 1])?;
    moekit::dequantize(device, Packed::new(packing, &codes, &scales)?, F32)?.to_vec()
}

#[test]
#[ignore = "needs an adapter"]
fn dequantized_weights_may_take_any_number_of_bindings() {
    let whole = application(Limits::default()).0;
    let split = application(Limits { max_storage_buffer_binding_size: 4096, ..Limits::default() }).0;
    // In the first, the codes alone would take more than all the bindings. In the second, one matrix of values does.
    for shape in [[601, 1], [2, 41]] {
        let [found, expected] =
            [&split, &whole].map(|device| dequantized(device, Packing::Iq2Xs, shape).unwrap());
        assert!(found == expected && !found.contains(&0.0), "{shape:?}");
    }
}

#[test]
#[ignore = "needs an adapter"]
fn a_device_without_textures_refuses_only_the_formats_that_need_one() {
    let device = application(Limits { max_texture_dimension_2d: 0, ..Limits::default() }).0;
    let error = dequantized(&device, Packing::Iq2Xs, [1, 1]).unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("codebook"), "{error}");
    assert_eq!(dequantized(&device, Packing::Q3K, [1, 1]).unwrap().len(), 256);
}

#[test]
#[ignore = "needs an adapter"]
fn more_workgroups_than_one_axis_holds() {
    let device = application(Limits::default()).0;
    let length = 66_000 * 256;
    let rounded =
        moekit::round_up(&device, &Tensor::from_slice(&device, &vec![1i32; length], &[length]).unwrap(), 8)
            .unwrap();
    assert!(rounded.dtype() == I32 && rounded.to_vec::<i32>().unwrap() == vec![8; length]);
}

#[test]
#[ignore = "needs an adapter"]
fn copies_may_start_and_end_within_a_word() {
    let device = Wgpu::new().unwrap();
    let (mut memory, mut expected) = (device.allocate_zeroed(11).unwrap(), [0; 11]);
    for (start, end) in (0..=11).flat_map(|start| (start..=11).map(move |end| (start, end))) {
        let bytes: Vec<_> = (start..end).map(|at| (at + 11 * end + 7 * start) as u8).collect();
        device.write(&mut memory, start, &bytes).unwrap();
        expected[start..end].copy_from_slice(&bytes);
        let (mut all, mut part) = ([0; 11], vec![0; end - start]);
        device.read(&memory, 0, &mut all).and_then(|()| device.read(&memory, start, &mut part)).unwrap();
        assert_eq!((all, part), (expected, bytes));
    }
}

#[test]
#[ignore = "needs an adapter"]
fn a_layer_is_held_whole_until_its_batch_ends() {
    let device = Wgpu::new().unwrap();
    let layer = LayerShape::new([9, 32, 16, 4, 2]).random_layer(&device, F32, 0).unwrap();
    let x = random_tensor(&device, F32, &[9, 32], 1.0, 1).unwrap();
    let (mut y, mut workspace) =
        (Tensor::zeros(&device, F32, &[9, 32]).unwrap(), layer.workspace(9, F32).unwrap());
    let abandoned = device.batch(|| {
        layer.forward_into(&mut y, &x, &mut workspace)?;
        moekit::round_up(&device, &x, 0)
    });
    // A submission or a read-back within the layer would have left something here.
    assert!(abandoned.is_err() && y.to_vec::<f32>().unwrap() == [0.0; 9 * 32]);
    assert_eq!(workspace.routing_weights().to_vec::<f32>(&device).unwrap(), [0.0; 18]);
    device.batch(|| layer.forward_into(&mut y, &x, &mut workspace)).unwrap();
    assert!(y.to_bytes().unwrap() == layer.forward(&x).unwrap().to_bytes().unwrap());
}

#[test]
#[ignore = "needs an adapter"]
fn too_much_memory_and_a_lost_device_are_errors() {
    let (own, device, _) = application(Limits::default());
    for bytes in [(256 << 20) + 1, 1 << 50] {
        assert_eq!(Tensor::zeros(&own, U8, &[bytes]).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
    let [x, mut y] = [1f32, 2.0].map(|value| Tensor::from_slice(&own, &[value], &[1]).unwrap());
    convert_into(&own, &mut y, &x).unwrap();
    device.destroy();
    let outcomes = [
        convert_into(&own, &mut y, &x),
        convert(&own, &x, F16).map(drop),
        x.to_bytes().map(drop),
        Tensor::from_slice(&own, &[1f32], &[1]).map(drop),
        own.synchronize(),
    ];
    for error in outcomes.map(Result::unwrap_err) {
        assert!(error.kind() == ErrorKind::Device && error.to_string().contains("lost"), "{error}");
    }
}

#[test]
#[ignore = "needs an adapter"]
fn timed_work_is_done_and_peak_rates_are_numbers() {
    for device in [Wgpu::new().unwrap(), application(Limits::default()).0] {
        let [x, mut y] = [1f32, 2.0].map(|value| Tensor::from_slice(&device, &[value], &[1]).unwrap());
        device.time(&mut || convert_into(&device, &mut y, &x)).unwrap();
        assert_eq!(y.to_vec::<f32>().unwrap(), [1.0]);
        assert!([F32, F16].into_iter().all(|dtype| device.peak_flops(dtype).unwrap().is_normal()));
    }
}
