//! GGUF's types against the `gguf` package, and how the loader holds each exporter's weights.

use std::sync::Arc;

use moekit::cpu::reference;
use moekit::internal::{Format, format_name, stored_views};
use moekit::models::LoadOptions;
use moekit::{OwnedWeights, Packing, Weights, convert, dequantize, f16};
use rayon::prelude::*;

use crate::*;

/// The layers of the file with every type, and the values that `gguf` gives a type's blocks.
fn gguf_types() -> (Checkpoint, impl Fn(&str) -> Vec<f32>) {
    let file = TensorFile::open(fixtures("gguf/types.safetensors")).unwrap();
    let values = move |name: &str| file.load(&Cpu::new(), name, DType::F32).unwrap().to_vec().unwrap();
    (Checkpoint::open(fixtures("gguf/types.gguf")).unwrap(), values)
}

fn halves<B: Backend>(weights: Weights<'_, B>) -> [Weights<'_, B>; 2] {
    let Weights::Composite(composite) = weights else { panic!("gate and up are joined") };
    composite.halves().unwrap()
}

/// The weights are below 8, so this is two roundings in f32.
#[track_caller]
fn expect_close(name: &str, values: &[f32], expected: &[f32]) {
    assert_eq!(values.len(), expected.len(), "{name}");
    for (index, (value, expected)) in values.iter().zip(expected).enumerate() {
        assert!((value - expected).abs() < 1e-6, "{name}[{index}] is {value}, expected {expected}");
    }
}

#[test]
fn the_reference_decodes_every_gguf_type_as_gguf_does() {
    let ((checkpoint, values), mut seen) = (gguf_types(), Vec::new());
    for layer in (1..checkpoint.summary().layers).step_by(2) {
        let layer = checkpoint.load(&Cpu::new(), layer, None).unwrap();
        let [Weights::Packed(gate), _] = halves(layer.experts().gate_up()) else { panic!("not copied") };
        let name = gate.packing().to_string();
        expect_close(&name, &Vec::from_iter(reference::unpack(gate).unwrap()), &values(&name));
        seen.push(Format::of(gate.packing()));
    }
    assert!(Format::ALL.iter().all(|format| seen.contains(format) == format.row().gguf.is_some()));
}

pub fn every_gguf_type_matches_gguf<B: Backend>(device: &B) {
    let (checkpoint, values) = gguf_types();
    (0..checkpoint.summary().layers).into_par_iter().for_each(|number| {
        let layer = checkpoint.load(device, number, None).unwrap();
        let [gate, up] = halves(layer.experts().gate_up());
        for half in [gate, up] {
            assert_eq!(matches!(half, Weights::Blocks(_)), device.reads_blocks() && number % 2 == 0);
            let (name, decoded) = (format_name(half), dequantize(device, half, DType::F32).unwrap());
            expect_close(&name, &decoded.to_vec().unwrap(), &values(&name));
        }
        let router = convert(device, layer.router(), DType::F32).unwrap().to_vec().unwrap();
        expect_close("router", &router, &values(&format_name(gate))[..router.len()]);
    });
}

#[test]
fn a_cpu_that_interleaves_repacks_only_the_4_bit_experts_of_a_gguf_file() {
    let checkpoint = Checkpoint::open(fixture("gguf-deepseek_v3").join("model.gguf")).unwrap();
    let [plain, interleaved] =
        [Cpu::new(), Cpu::new().with_interleaving()].map(|cpu| checkpoint.load(&cpu, 1, None).unwrap());
    assert!(matches!(plain.experts().down(), Weights::Blocks(_)));
    assert!(matches!(interleaved.experts().down(), Weights::Repacked(_)));
    assert!(halves(interleaved.experts().gate_up()).iter().all(|half| matches!(half, Weights::Blocks(_))));
    let values = |layer: &moekit::Layer<Cpu>| {
        dequantize(layer.device(), layer.experts().down(), DType::F32).unwrap().to_vec::<f32>().unwrap()
    };
    assert_eq!(values(&interleaved), values(&plain));
}

#[test]
#[cfg(target_os = "linux")]
fn on_the_cpu_gguf_experts_lie_in_a_read_only_mapping_of_the_file() {
    for (name, held) in [("gguf-deepseek_v3", 0..8), ("gguf-deepseek_v3", 3..5), ("gguf-glm4_moe", 7..8)] {
        let path = fixture(name).join("model.gguf").canonicalize().unwrap();
        let layer = Checkpoint::open(&path).unwrap().load_shard(&Cpu::new(), 1, None, held).unwrap();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let sets = [layer.experts(), layer.shared_expert().unwrap()];
        for view in sets.iter().flat_map(|set| [set.gate_up(), set.down()]).flat_map(stored_views) {
            let holds_view = |line: &&str| {
                let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
                let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap());
                (start..end).contains(&view.memory().as_ptr().addr())
            };
            let line = maps.lines().find(holds_view).unwrap();
            assert!(line.contains(" r--") && line.ends_with(path.to_str().unwrap()), "{line}");
        }
    }
}

#[test]
fn a_caller_can_lend_read_only_blocks_to_owned_weights() {
    let device = Cpu::new();
    let block: Arc<[u8]> = [&f16::from_f32(0.5).to_le_bytes()[..], &[3; 32]].concat().into();
    let lend = |shape: &[usize]| OwnedWeights::blocks(&device, Packing::Q8_0, block.clone(), shape);
    let owned = lend(&[1, 1, 34]).unwrap();
    assert_eq!(stored_views(Weights::from(&owned))[0].memory().as_ptr(), block.as_ptr());
    assert_eq!(dequantize(&device, &owned, DType::F32).unwrap().to_vec::<f32>().unwrap(), [1.5; 32]);
    assert!(lend(&[2, 1, 34]).unwrap_err().to_string().contains("has 34 bytes"));
    assert!(lend(&[1, 2, 17]).unwrap_err().to_string().contains("rows of 17 bytes"));
}

#[test]
fn each_export_keeps_its_format_and_is_joined_where_it_can_be() {
    // The formats of the two projections, and the tensors that hold the first: two for each stack, and one for an order.
    let cases = [
        ("gptq", "int4", "int4_g32", 2),
        ("gptq-act-order", "int4_g32", "int4_g32", 6),
        ("gptq-by-channel", "int4", "int8_g32", 2),
        ("gptq-v2", "int8_g32", "int4_g32", 3),
        ("awq", "int4_g32", "int4_g32", 2),
        ("compressed-int8", "int8 + int8_g32", "int8_g32", 4),
        ("compressed-fp8", "fp8", "fp8", 2),
        ("compressed-nvfp4", "nvfp4", "nvfp4", 2),
        ("compressed-mxfp4", "mxfp4", "mxfp4", 2),
        ("modelopt-nvfp4", "nvfp4", "nvfp4", 2),
    ];
    for (name, first, second, tensors) in cases {
        let checkpoint = Checkpoint::open(fixture(name)).unwrap();
        let (layer, parts) = (checkpoint.load(&Cpu::new(), 0, None).unwrap(), checkpoint.parts(0).unwrap());
        let (gate_up, down) = (layer.experts().gate_up(), layer.experts().down());
        assert_eq!([format_name(gate_up), format_name(down)], [first, second], "{name}");
        assert_eq!(stored_views(gate_up).len(), tensors, "{name}");
        assert_eq!(parts.iter().find(|part| part.name == "gate_up").unwrap().format, first);
    }
}

#[test]
fn a_shard_has_its_own_experts_weights() {
    let device = Cpu::new();
    for folder in fixtures("quantized").read_dir().unwrap().map(|folder| folder.unwrap().path()) {
        let checkpoint = Checkpoint::open(model_in(&folder)).unwrap();
        let (number, all) = (checkpoint.summary().moe_layers[0], checkpoint.summary().experts);
        let [whole, last, none] = [0..all, all - 1..all, 1..1].map(|held| {
            let layer = checkpoint.load_with(&device, number, &LoadOptions::new().experts(held)).unwrap();
            [layer.experts().gate_up(), layer.experts().down()]
                .map(|weights| dequantize(&device, weights, DType::F32).unwrap().to_vec::<f32>().unwrap())
        });
        for ((whole, last), none) in whole.iter().zip(last).zip(none) {
            assert!(whole[whole.len() / all * (all - 1)..] == last && none.is_empty(), "{folder:?}");
        }
    }
}

#[test]
fn the_config_alone_gives_the_memory() {
    let names = ["gptq", "gptq-act-order", "gptq-by-channel", "awq", "compressed-int4", "compressed-int8"];
    for name in names.into_iter().chain(["modelopt-nvfp4", "mxfp4"]) {
        let folder = copy_of(name);
        set(folder.path().join("config.json"), |config| config["dtype"] = json!("bfloat16"));
        let layer = first_layer(&Cpu::new(), folder.path(), None).unwrap();
        let sets = [Some(layer.experts()), layer.shared_expert()].into_iter().flatten();
        let views = sets.flat_map(|set| [set.gate_up(), set.down()]).flat_map(stored_views);
        let bytes: usize = views.map(|view| view.memory().len()).sum();
        let estimate = estimate_memory(&Checkpoint::open(folder.path()).unwrap()).unwrap().bytes;
        // It leaves out column orders and NVFP4's factors, which count for something in matrices this small.
        assert!((0.92..=1.0).contains(&(estimate / bytes as f64)), "{name}: {estimate} for {bytes}");
    }
}
