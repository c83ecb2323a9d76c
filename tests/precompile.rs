//! After `Layer::precompile`, no number of tokens up to the limit compiles anything.

use moe_conformance::internal::random_tensor;
use moekit::DType::{BF16, F16, U8};
use moekit::{Activation, Backend, Cpu, ErrorKind, Gate, Layer, OwnedWeights, Packing, Tensor};

const HIDDEN: usize = 256;

/// Quantised experts with a capacity for each sequence, beside a dense shared expert.
fn unusual_layer<B: Backend>(device: &B) -> Layer<B> {
    let random = |shape: &[usize]| random_tensor(device, BF16, shape, 0.1, 1).unwrap();
    let packed = |outputs, inputs| {
        let codes = Tensor::zeros(device, U8, &[12, outputs, inputs]).unwrap();
        let scales = Tensor::zeros(device, F16, &[12, outputs, inputs / 32]).unwrap();
        OwnedWeights::packed(Packing::Q8_0, codes, scales).unwrap()
    };
    Layer::new(
        random(&[12, HIDDEN]),
        Gate::sigmoid(2),
        packed(256, HIDDEN),
        packed(HIDDEN, 128),
        Activation::SwiGlu,
    )
    .and_then(|layer| layer.with_shared_expert(random(&[1, 128, HIDDEN]), random(&[1, HIDDEN, 64]), None))
    .unwrap()
    .with_sequence_capacity(5)
}

/// Calls a layer on each of `counts` tokens, and checks that `kernel_count` stays as `precompile` left it.
#[cfg(any(feature = "cuda", feature = "wgpu"))]
fn nothing_is_compiled_later<B: Backend>(device: &B, counts: &[usize], kernel_count: impl Fn() -> usize) {
    let limit = *counts.last().unwrap();
    let all = random_tensor(device, BF16, &[limit, HIDDEN], 1.0, 0).unwrap();
    let shape = moe_conformance::internal::LayerShape::new([limit, HIDDEN, 128, 16, 2]);
    let plain = shape.random_layer(device, BF16, 0).unwrap();
    let unusual = unusual_layer(device);
    let in_fp8 = device.check_fp8().is_ok().then(|| {
        shape
            .random_layer(device, BF16, 0)
            .unwrap()
            .with_activation_format(moekit::ActivationFormat::Fp8)
            .unwrap()
    });
    let layers = [(&plain, false), (&unusual, false), (&plain, true)];
    for (layer, trains) in
        layers.into_iter().chain(in_fp8.iter().flat_map(|layer| [(layer, false), (layer, true)]))
    {
        let before = kernel_count();
        if trains { layer.precompile_training(limit, BF16) } else { layer.precompile(limit, BF16) }.unwrap();
        let compiled = kernel_count();
        assert!(compiled > before);
        for &tokens in counts {
            for shape in [[1, tokens, HIDDEN], [tokens, 1, HIDDEN]] {
                let x = all.view().narrow(0, 0, tokens).unwrap().reshape(&shape).unwrap();
                if trains {
                    let (y, tape) = layer.forward_taped(x).unwrap();
                    layer.backward(&y, x, &tape).unwrap();
                } else {
                    layer.forward(x).unwrap();
                }
                assert_eq!(kernel_count(), compiled, "with an input of {shape:?}");
            }
        }
    }
    // Kernels run again afterwards.
    assert!(plain.forward(&all).unwrap().to_bytes().unwrap().iter().any(|&byte| byte != 0));
}

#[test]
fn the_cpu_checks_the_arguments_and_allocates_nothing() {
    let layer = unusual_layer(&Cpu::new());
    layer.precompile(1 << 29, BF16).unwrap();
    for error in [layer.precompile(4, U8), layer.precompile_training(usize::MAX, BF16)] {
        assert_eq!(error.unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn on_cuda() {
    let device = moekit::Cuda::new(0).unwrap();
    nothing_is_compiled_later(&device, &Vec::from_iter(1..=2500), || device.kernel_count());
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs an adapter"]
fn on_wgpu() {
    let device = moekit::Wgpu::new().unwrap();
    nothing_is_compiled_later(&device, &[1, 2, 3, 9, 17, 70, 300], || device.kernel_count());
}
