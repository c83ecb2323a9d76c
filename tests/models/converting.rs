//! Quantising and dequantising while loading.

use moekit::internal::format_name;
use moekit::models::LoadOptions;
use moekit::models::internal::quantize_weights;
use moekit::{Layer, Packing, Tensor, Weights, dequantize};

use crate::*;

fn load(folder: &Path, options: LoadOptions) -> moekit::Result<Layer<Cpu>> {
    let checkpoint = Checkpoint::open(model_in(folder))?;
    checkpoint.load_with(&Cpu::new(), checkpoint.summary().moe_layers[0], &options)
}

fn projections(layer: &Layer<Cpu>) -> Vec<Weights<'_, Cpu>> {
    let sets = [Some(layer.experts()), layer.shared_expert()].into_iter().flatten();
    sets.flat_map(|set| [set.gate_up(), set.down()]).collect()
}

fn values(weights: Weights<'_, Cpu>) -> Vec<f32> {
    dequantize(&Cpu::new(), weights, DType::F32).unwrap().to_vec().unwrap()
}

#[test]
fn the_bytes_are_those_of_ggml_and_torch() {
    let folder = fixtures("gguf/rounded");
    let file = fs::read(folder.join("rounded.safetensors")).unwrap();
    for packing in [Packing::Q8_0, Packing::Mxfp4, Packing::Fp8] {
        let layer = load(&folder, LoadOptions::new().quantize(packing)).unwrap();
        let Weights::Packed(packed) = layer.experts().gate_up() else { panic!("{packing} is not packed") };
        let (codes, scales) = (packed.codes().memory(), packed.scales().memory());
        let bytes: Vec<u8> = match packing {
            Packing::Q8_0 => codes
                .chunks(32)
                .zip(scales.chunks(2))
                .flat_map(|(codes, scale)| [scale, codes].concat())
                .collect(),
            Packing::Mxfp4 => {
                let blocks = codes.chunks(16).zip(scales).flat_map(|(codes, &scale)| {
                    let code = move |index: usize| codes[index / 2] >> (4 * (index % 2)) & 15;
                    [scale].into_iter().chain((0..16).map(move |index| code(index) | code(index + 16) << 4))
                });
                blocks.collect()
            }
            _ => codes.into(),
        };
        let expected = SafeTensors::deserialize(&file).unwrap().tensor(&packing.to_string()).unwrap();
        assert!(bytes == expected.data(), "{packing}");
    }
}

#[test]
fn each_integer_is_the_nearest_of_its_block() {
    // Dense, with rows of zeros and of positive weights; with act-order; transposed; and with rows of 256.
    let folders =
        [fixtures("gguf/rounded"), fixture("gptq-v2"), fixture("fbgemm-llama4"), fixture("gguf-qwen3_moe")];
    for folder in folders {
        // The down projection of gptq-v2 would be kept in `Int4G32`, in an order of its own.
        let packing = if folder.ends_with("gptq-v2") { Packing::Q8_0 } else { Packing::Int4 };
        let [dense, rounded] =
            [LoadOptions::new().dtype(DType::F32).dequantize(), LoadOptions::new().quantize(packing)]
                .map(|options| load(&folder, options).unwrap());
        for (dense, rounded) in projections(&dense).into_iter().zip(projections(&rounded)) {
            let Weights::Packed(packed) = rounded else { panic!("{folder:?} is not packed") };
            let block = packed.packing().block();
            assert_eq!(block == 128, packing == Packing::Int4 && packed.stored_shape()[2] % 128 == 0);
            for (dense, rounded) in values(dense).chunks(block).zip(values(rounded).chunks(block)) {
                let [least, most] = [f32::min, f32::max].map(|pick| dense.iter().copied().fold(0.0, pick));
                // The scale of Q8_0 is rounded to f16 after the codes are chosen.
                let bound = if packing == Packing::Int4 {
                    0.501 * (most - least) / 15.0
                } else {
                    0.57 * most.max(-least) / 127.0
                };
                assert!(
                    dense.iter().zip(rounded).all(|(dense, rounded)| (dense - rounded).abs() <= bound),
                    "{folder:?}"
                );
            }
        }
    }
}

#[test]
fn a_quantised_layer_is_near_the_dense_one() {
    let cases = [(Packing::Q8_0, 0.02), (Packing::Fp8, 0.1), (Packing::Int4G32, 0.25), (Packing::Mxfp4, 0.3)];
    for name in ["gptq-v2", "gptq-act-order", "compressed-fp8"] {
        for (packing, tolerance) in cases {
            let layer = load(&fixture(name), LoadOptions::new().quantize(packing)).unwrap();
            assert!(
                projections(&layer).into_iter().all(|weights| format_name(weights) == packing.to_string())
            );
            // `dx` may jump, where rounding moves a unit across GPT-OSS's clamp.
            let [error, _] = errors_of_layer(&layer, &fixture(name));
            assert!(error < tolerance, "{name} in {packing} is off by {error}");
        }
    }
}

#[test]
fn dequantised_experts_are_dense_and_give_the_same_results() {
    for folder in fixtures("quantized").read_dir().unwrap().map(|folder| folder.unwrap().path()) {
        let layer = load(&folder, LoadOptions::new().dtype(DType::F32).dequantize()).unwrap();
        assert!(projections(&layer).iter().all(|weights| matches!(weights, Weights::Dense(_))), "{folder:?}");
        assert!(errors_of_layer(&layer, &folder).iter().all(|&error| error < 1e-5), "{folder:?}");
    }
    let layer = load(&fixture("awq"), LoadOptions::new().dtype(DType::BF16).dequantize()).unwrap();
    assert_eq!(format_name(layer.experts().down()), "bf16");
}

#[test]
fn what_cannot_be_quantised_is_named() {
    let refusal =
        |folder: &Path, packing| load(folder, LoadOptions::new().quantize(packing)).unwrap_err().to_string();
    let error = refusal(&fixture("mixtral"), Packing::Q8_0);
    assert!(
        error.contains("experts.0.w2.weight` to q8_0: its rows of 12 are not whole blocks of 32"),
        "{error}"
    );
    let error = refusal(&fixture("awq"), Packing::Q4K);
    assert!(error.contains("only to fp8, q8_0, int4, int4_g32, mxfp4"), "{error}");

    for name in [EXPERT.into(), EXPERT.replace("w3", "w1"), EXPERT.replace("5.w3", "7.w2")] {
        let folder = copy_of("mixtral");
        rewrite(folder.path(), |mut entry| {
            if entry.0 == name {
                entry.3[..4].copy_from_slice(&f32::NAN.to_le_bytes());
            }
            vec![entry]
        });
        let options = LoadOptions::new().experts(2..8).quantize(Packing::Fp8);
        let error = load(folder.path(), options).unwrap_err().to_string();
        assert!(error.contains(&format!("`{name}` to fp8: it has the weight NaN")), "{error}");
    }
}

/// The bounds are those of wgpu's decoders, which are the tightest.
#[test]
fn no_scale_is_too_large_for_a_back_end() {
    let device = Cpu::new();
    for (packing, bound) in [(Packing::Int4, 104), (Packing::Mxfp4, 114), (Packing::Fp8, 120)] {
        let mut made = 0;
        for largest in (100..128).flat_map(|power| [1.0, 1.5, 1.999].map(|own| own * 2f32.powi(power))) {
            let weights = Tensor::from_slice(&device, &[largest, -largest].repeat(64), &[1, 1, 128]).unwrap();
            let Ok(rounded) = quantize_weights(&device, weights.view(), packing) else { continue };
            let Weights::Packed(packed) = Weights::from(&rounded) else { panic!("{packing} is not packed") };
            let exponent = match (packing, packed.scales().memory()) {
                (Packing::Mxfp4, bytes) => bytes[0],
                (_, bytes) => bytes[3] << 1 | bytes[2] >> 7,
            };
            assert!(exponent < 127 + bound, "{largest:e} in {packing}");
            made += 1;
        }
        assert!(made > 10, "{packing}");
    }
}
