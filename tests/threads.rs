//! The CPU back end runs on the caller's pool, with the same bits for any number of threads.

use moe_conformance::bench::{LayerShape, random_tensor};
use moekit::contract::Device;
use moekit::{Cpu, DType};

#[test]
fn results_do_not_depend_on_the_threads() {
    let (cpu, shape) = (Cpu::new(), LayerShape::new([333, 1100, 200, 5, 2]));
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let layer = shape.random_layer(&cpu, dtype, 0).unwrap();
        let x = random_tensor(&cpu, dtype, &[shape.tokens, shape.hidden], 1.0, 0).unwrap();
        let [one, three, many] = [1, 3, 16].map(|threads| {
            rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| {
                assert!(cpu.description().starts_with(&format!("{threads} thread")));
                layer.forward(&x).unwrap().to_bytes().unwrap()
            })
        });
        assert!(one == three && one == many, "{dtype}");
    }
}
