use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::{fails, fixture, moekit, succeeds, worst_row_error};

#[test]
fn the_output_has_the_result_and_the_routing() {
    let folder = tempfile::tempdir().unwrap();
    let (model, output) = (fixture("checkpoints/mixtral"), folder.path().join("out.safetensors"));
    let io = model.join("io.safetensors");
    succeeds(moekit("run").arg(&model).arg("--input").arg(&io).arg("--output").arg(&output));
    assert!(worst_row_error("y", &output, &io) < 1e-4);
    assert!(worst_row_error("dx", &output, &io) < 1e-4);
    let bytes = fs::read(&output).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    for (name, dtype) in [("expert_ids", Dtype::I32), ("expert_weights", Dtype::F32)] {
        let tensor = tensors.tensor(name).unwrap();
        assert_eq!((tensor.dtype(), tensor.shape()), (dtype, &[34, 3][..]));
    }
}

#[test]
fn a_gguf_file_runs_its_first_moe_layer_and_is_never_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    let (model, output) = (folder.path().join("model.gguf"), folder.path().join("out"));
    fs::copy(fixture("quantized/gguf-qwen3_moe/model.gguf"), &model).unwrap();
    let io = fixture("quantized/gguf-qwen3_moe/io.safetensors");
    let report = succeeds(moekit("run").arg(&model).arg("--input").arg(&io).arg("--output").arg(&output));
    assert!(report.contains("layer 1") && report.contains("f32 on q4_k weights"), "{report}");
    assert!(worst_row_error("y", &output, &io) < 1e-4 && worst_row_error("dx", &output, &io) < 1e-4);
    fails(moekit("run").arg(&model).arg("--output").arg(&model), 1, "part of the checkpoint");
}

#[test]
fn a_latent_layer_is_reported_with_both_its_sizes() {
    let report = succeeds(moekit("run --backend cpu --tokens 4").arg(fixture("families/nemotron_h")));
    assert!(report.contains("hidden 16, latent 12, width 4"), "{report}");
}

#[test]
fn a_layer_that_routes_by_token_id_is_refused_with_the_number_of_another() {
    let mut command = moekit("run --layer 0");
    command.arg(fixture("families/deepseek_v4-defaults"));
    fails(&mut command, 1, "only the library can run; try `--layer 3`");
}

#[test]
fn experts_are_quantised_or_dequantised_on_request() {
    let run = |flags: &str| {
        let mut command = moekit(&format!("run --backend cpu --tokens 4 {flags}"));
        command.arg(fixture("quantized/gptq"));
        command
    };
    for (flags, words) in [
        ("", "f32 on int4 weights"),
        ("--quantize Q8_0", "f32 on q8_0 weights"),
        ("--quantize mxfp4 --dtype bf16", "bf16 on mxfp4 weights"),
        ("--dequantize", "top 2, f32\n"),
    ] {
        let report = succeeds(&mut run(flags));
        assert!(report.contains(words), "{report}");
    }
    fails(&mut run("--quantize q4_k"), 2, "fp8, q8_0, int4, int4_g32, mxfp4");
    fails(&mut run("--quantize fp8 --dequantize"), 2, "cannot be used with");
    let report = succeeds(&mut moekit("run --backend cpu --tokens 1 --quantize q8_0"));
    assert!(report.contains("on q8_0 weights") && report.contains("check    passed"), "{report}");
}

#[test]
fn activations_are_fp8_on_request() {
    let folder = tempfile::tempdir().unwrap();
    let run = |model: &str| {
        let (model, mut command) = (fixture(model), moekit("run --backend cpu --activations fp8"));
        command.arg(&model).arg("--input").arg(model.join("io.safetensors"));
        command.arg("--output").arg(folder.path().join("out"));
        command
    };
    for model in ["fp8", "fbgemm-llama4", "mxfp4"].map(|name| format!("quantized/{name}")) {
        assert!(succeeds(&mut run(&model)).contains("weights, fp8 activations"));
        let error = worst_row_error("y", &folder.path().join("out"), &fixture(&model).join("io.safetensors"));
        assert!((0.02..0.1).contains(&error), "{model}: {error}");
    }
    succeeds(
        moekit("run --backend cpu --activations fp8 --tokens 20")
            .arg(fixture("quantized/gguf-gpt_oss/model.gguf")),
    );
    fails(&mut run("quantized/gptq"), 1, "is int4, but FP8 activations need weights in fp8 or mxfp4");
    let report = succeeds(&mut moekit("run --backend cpu --tokens 1 --activations fp8"));
    assert!(report.contains("bf16, fp8 activations") && report.contains("check    passed"), "{report}");
}

#[test]
fn activations_are_int8_on_request() {
    let folder = tempfile::tempdir().unwrap();
    let (model, out) = (fixture("quantized/gptq"), folder.path().join("out"));
    for (device, end) in
        [("--backend cpu", "int8 activations\n"), ("--interleave", "int8 activations, repacked\n")]
    {
        let mut command = moekit(&format!("run {device} --dtype f32 --activations int8"));
        command.arg(&model).arg("--input").arg(model.join("io.safetensors")).arg("--output").arg(&out);
        assert!(succeeds(&mut command).contains(end));
        let error = worst_row_error("y", &out, &model.join("io.safetensors"));
        assert!((0.004..0.03).contains(&error), "{device}: {error}");
    }
    let built_in = succeeds(&mut moekit("run --interleave --quantize mxfp4 --activations int8 --tokens 2"));
    assert!(built_in.contains(", repacked\n") && built_in.contains("check    passed"), "{built_in}");
    fails(&mut moekit("run --backend wgpu --interleave"), 1, "--interleave needs --backend cpu");
    let mut dense = moekit("run --backend cpu --activations int8");
    fails(dense.arg(fixture("quantized/fp8")), 1, "is fp8, but int8 activations need weights in an integer");
}

#[test]
fn x_may_have_any_float_dtype_and_rank() {
    let folder = tempfile::tempdir().unwrap();
    let (input, output) = (folder.path().join("in"), folder.path().join("out"));
    let cases: [(Dtype, &[usize], Option<&str>); 7] = [
        (Dtype::F64, &[16], None),
        (Dtype::F8_E4M3, &[2, 1, 3, 16], None),
        (Dtype::BF16, &[0, 16], None),
        (Dtype::F16, &[3, 0, 16], None),
        (Dtype::F32, &[16, 2], Some("has shape [16, 2], expected [..., hidden = 16]")),
        (Dtype::F32, &[], Some("has shape []")),
        (Dtype::I32, &[1, 16], Some("`x` is i32")),
    ];
    for (dtype, shape, refusal) in cases {
        let zeros = vec![0; shape.iter().product::<usize>() * dtype.bitsize() / 8];
        let tensors = [
            ("x", TensorView::new(dtype, shape.into(), &zeros).unwrap()),
            ("mask", TensorView::new(Dtype::BOOL, vec![1], &[1]).unwrap()),
        ];
        fs::write(&input, safetensors::serialize(tensors, None).unwrap()).unwrap();
        fs::write(&output, "earlier").unwrap();
        let mut command = moekit("run --dtype bf16");
        command
            .arg(fixture("checkpoints/granitemoe"))
            .arg("--input")
            .arg(&input)
            .arg("--output")
            .arg(&output);
        if let Some(words) = refusal {
            fails(&mut command, 1, words);
            assert_eq!(fs::read(&output).unwrap(), b"earlier");
        } else {
            succeeds(&mut command);
            let bytes = fs::read(&output).unwrap();
            let y = SafeTensors::deserialize(&bytes).unwrap().tensor("y").unwrap();
            assert_eq!((y.dtype(), y.shape()), (Dtype::BF16, shape));
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }
}

#[test]
fn a_mistake_gives_one_line_and_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let cases = [
        ("--dtype f8", 2, "possible values: f32, f16, bf16"),
        ("--tokens many", 2, "--tokens"),
        ("--layer 3", 2, "<MODEL>"),
        ("--input a --tokens 3", 2, "cannot be used with"),
        ("--frobnicate", 2, "--frobnicate"),
        ("./nowhere", 1, "./nowhere: "),
        ("mixtral/config.json", 1, "give the folder"),
        ("mixtral --layer 1", 1, "`layer` is 1"),
        ("mixtral --tokens 99999999999999", 1, "cannot run 99999999999999 tokens"),
        ("mixtral --input mixtral/config.json", 1, "not a safetensors file"),
        ("mixtral --input mixtral/model.safetensors", 1, "has no tensor `x`"),
    ];
    for (arguments, status, words) in cases {
        let mut command = moekit(&format!("run {arguments}"));
        fails(
            command.current_dir(fixture("checkpoints")).arg("--output").arg(folder.path().join("out")),
            status,
            words,
        );
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }
    fails(moekit("run --output").arg(folder.path()), 1, "it is a folder");
    fails(moekit("run --output").arg(folder.path().join("missing/out")), 1, "cannot write --output");
}

#[test]
fn nothing_is_lost_silently() {
    let folder = tempfile::tempdir().unwrap();
    for file in ["config.json", "model.safetensors"] {
        fs::copy(fixture("checkpoints/mixtral").join(file), folder.path().join(file)).unwrap();
    }
    let large = 1e6f32.to_le_bytes().repeat(16);
    let x = TensorView::new(Dtype::F32, vec![16], &large).unwrap();
    fs::write(folder.path().join("in"), safetensors::serialize([("x", x)], None).unwrap()).unwrap();
    fails(moekit("run . --input in --dtype f16").current_dir(&folder), 1, "f16 cannot hold");
    let tensors = [("x", 16), ("dy", 8)].map(|(name, length)| {
        (name, TensorView::new(Dtype::F32, vec![length], &large[..4 * length]).unwrap())
    });
    fs::write(folder.path().join("in"), safetensors::serialize(tensors, None).unwrap()).unwrap();
    fails(
        moekit("run . --input in").current_dir(&folder),
        1,
        "`dy` of --input has shape [8], but `x` has [16]",
    );
    fails(moekit("run . --output model.safetensors").current_dir(&folder), 1, "part of the checkpoint");
}

fn real_granite_layer_matches_transformers(backend: &str) {
    let folder = tempfile::tempdir().unwrap();
    let (io, output) = (fixture("granite-layer12.safetensors"), folder.path().join("out"));
    // A machine without a network can name a folder with the model instead.
    let model =
        std::env::var_os("MOEKIT_GRANITE").unwrap_or("ibm-granite/granite-3.1-1b-a400m-instruct".into());
    for (dtype, tolerance) in [("f32", 1e-4), ("bf16", 2e-2)] {
        let mut command = moekit(&format!("run --layer 12 --backend {backend} --dtype {dtype}"));
        succeeds(command.arg(&model).arg("--input").arg(&io).arg("--output").arg(&output));
        for name in ["y", "dx"] {
            let error = worst_row_error(name, &output, &io);
            println!("{backend} {dtype}: each row of {name} is within {error:.1e}");
            assert!(error < tolerance);
        }
    }
}

#[test]
#[ignore = "downloads 2.7 GB"]
fn real_granite_layer_on_the_cpu() {
    real_granite_layer_matches_transformers("cpu");
}

#[test]
#[ignore = "downloads 2.7 GB, and needs a GPU"]
fn real_granite_layer_on_cuda() {
    real_granite_layer_matches_transformers("cuda");
}

#[test]
#[ignore = "downloads 2.7 GB, and needs an adapter"]
fn real_granite_layer_on_webgpu() {
    real_granite_layer_matches_transformers("wgpu");
}
