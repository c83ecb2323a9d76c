//! The CPU back end runs on the caller's pool, with the same bits for any number of threads.

use moe_conformance::internal::{LayerShape, random_tensor};
use moekit::contract::Device;
use moekit::sparse::AttentionBuilder;
use moekit::{Cpu, DType, RouterLosses};

#[test]
fn results_do_not_depend_on_the_threads() {
    let (cpu, shape) = (Cpu::new(), LayerShape::new([1333, 600, 200, 5, 2]));
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let layer = shape.random_layer(&cpu, dtype, 0).unwrap();
        let x = random_tensor(&cpu, dtype, &[shape.tokens, shape.hidden], 1.0, 0).unwrap();
        let [one, three, many] = [1, 3, 16].map(|threads| {
            rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| {
                assert!(cpu.description().starts_with(&format!("{threads} thread")));
                let (y, tape) = layer.forward_taped(&x).unwrap();
                let gradients = layer.backward(&y, &x, &tape).unwrap();
                let mut losses = RouterLosses::new(&cpu, shape.experts, layer.gate()).unwrap();
                losses.measure(tape.logits(), tape.expert_ids(), None).unwrap();
                let sums = moekit::convert(&cpu, losses.probability_sums(), DType::F32).unwrap();
                let parameters = gradients.parameters.into_iter().map(|(_, gradient)| gradient);
                let all =
                    [layer.forward(&x).unwrap(), y, gradients.input, sums].into_iter().chain(parameters);
                all.map(|tensor| tensor.to_bytes().unwrap()).collect::<Vec<_>>()
            })
        });
        assert!(one == three && one == many, "{dtype}");
    }
}

#[test]
fn sparse_results_do_not_depend_on_the_threads() {
    let (cpu, builder) = (Cpu::new(), AttentionBuilder::new(2048).sliding_window(100).global_tokens([3]));
    let cases = [(builder.csr(&cpu), &[2, 2048, 136][..]), (builder.blocks(&cpu, 2, 32), &[1, 2, 2048, 136])];
    for (attention, shape) in cases {
        let (attention, x) = (attention.unwrap(), random_tensor(&cpu, DType::F32, shape, 1.0, 0).unwrap());
        let [one, many] = [1, 16].map(|threads| {
            rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| {
                let (y, probabilities) = attention.forward(&x, &x, &x).unwrap();
                let all = attention.backward(&y, &x, &x, &x, &probabilities).unwrap();
                let (out, log_sum_exp) = attention.fused(&x, &x, &x).unwrap();
                let fused = attention.fused_backward(&y, &x, &x, &x, &out, &log_sum_exp).unwrap();
                [y, all.queries, all.keys, all.values, out, fused.queries, fused.keys, fused.values]
                    .map(|tensor| tensor.to_bytes().unwrap())
            })
        });
        assert!(one == many, "{shape:?}");
    }
}
