//! The program, as a user runs it.

mod hub;
mod hub_ids;
mod inspect;
mod mock_hub;
mod output;
#[cfg(feature = "mpi")]
mod over_mpi;
mod run;

use std::path::{Path, PathBuf};
use std::process::Command;

use moekit::models::internal::TensorFile;
use moekit::{Cpu, DType};

/// The fixtures of this checkout, or those beside a bundled test.
fn fixture(name: &str) -> PathBuf {
    let bundled = std::env::current_exe().unwrap().with_file_name("fixtures");
    if bundled.exists() {
        bundled
    } else {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")
    }
    .join(name)
}

fn moekit(arguments: &str) -> Command {
    let bundled = std::env::current_exe().unwrap().with_file_name("moekit");
    let mut command =
        Command::new(if bundled.exists() { &bundled } else { Path::new(env!("CARGO_BIN_EXE_moekit")) });
    command.args(arguments.split_whitespace());
    command
}

fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn fails(command: &mut Command, status: i32, words: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{command:?}: {message}");
    assert!(message.lines().count() == 1 && message.contains(words), "{command:?}: {message}");
}

/// The largest error of a row of the tensor `name`, relative to the row's norm.
fn worst_row_error(name: &str, output: &Path, expected: &Path) -> f32 {
    let [y, expected] = [output, expected]
        .map(|path| TensorFile::open(path).unwrap().load(&Cpu::new(), name, DType::F32).unwrap());
    assert_eq!(y.shape(), expected.shape());
    let hidden = *y.shape().last().unwrap();
    let [y, expected] = [y, expected].map(|tensor| tensor.to_vec::<f32>().unwrap());
    let errors = y.chunks(hidden).zip(expected.chunks(hidden)).map(|(y, expected)| {
        let squares = y.iter().zip(expected).map(|(y, expected)| ((y - expected).powi(2), expected.powi(2)));
        let (error, norm) = squares.fold((0.0, 0.0), |sums, square| (sums.0 + square.0, sums.1 + square.1));
        (error / norm).sqrt().abs()
    });
    errors.max_by(f32::total_cmp).unwrap()
}

#[test]
fn no_arguments_run_and_check_the_built_in_layer() {
    let report = succeeds(&mut moekit(""));
    for words in [
        "512 tokens, hidden 1024, width 512, 32 experts, top 8, bf16",
        "FLOP/s",
        "check    passed",
        "     31  █",
    ] {
        assert!(report.contains(words), "{report}");
    }
}

#[test]
fn without_cuda_the_reason_is_given_and_the_automatic_choice_moves_on() {
    let without_nvrtc = |arguments| {
        let mut command = moekit(arguments);
        command.env("MOEKIT_NVRTC", fixture("README.md"));
        command
    };
    let list = succeeds(&mut without_nvrtc("devices"));
    assert!(
        list.starts_with("cpu ") && list.contains("\ncuda  unavailable: ") && list.contains("\nwgpu "),
        "{list}"
    );
    fails(&mut without_nvrtc("run --backend cuda"), 1, "; install ");
    let report = succeeds(without_nvrtc("run --tokens 1").env("WGPU_ADAPTER_NAME", "no such card"));
    for words in ["device   cpu", "skipped  cuda: ", "skipped  wgpu: WGPU_ADAPTER_NAME is `no such card`"] {
        assert!(report.contains(words), "{report}");
    }
}

/// It has its full force where Mesa's Vulkan drivers are installed.
#[test]
fn looking_for_devices_prints_no_error_without_a_desktop() {
    let output = moekit("devices").env_remove("XDG_RUNTIME_DIR").output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn arguments_and_files_are_checked_before_a_device_is_opened() {
    let cases = [
        ("run ./nowhere", "./nowhere: "),
        ("run mixtral --layer 1", "`layer` is 1"),
        ("run mixtral --input ../quantized/fp8/io.safetensors", "expected [..., hidden = 16]"),
        ("run --input mixtral/io.safetensors", "expected [..., hidden = 1024]"),
        ("run mixtral --output mixtral", "it is a folder"),
        ("bench nothing", "no workload"),
    ];
    for (arguments, words) in cases {
        let mut command = moekit(&format!("{arguments} --backend wgpu"));
        fails(command.current_dir(fixture("checkpoints")).env("WGPU_ADAPTER_NAME", "no such card"), 1, words);
    }
}

#[test]
fn an_error_has_no_control_character() {
    fails(moekit("inspect").arg("./a\x1b[2J\rb"), 1, r"./a\u{1b}[2J\rb");
    fails(moekit("run --output").arg("./a\x07/b"), 1, r"./a\u{7}/b");
}

#[test]
#[ignore = "needs lavapipe"]
fn wgpu_in_software_runs_only_when_it_is_asked_for() {
    let in_software = |arguments| {
        let mut command = moekit(arguments);
        command.env("MOEKIT_NVRTC", fixture("README.md")).env("WGPU_ADAPTER_NAME", "llvmpipe");
        succeeds(&mut command)
    };
    let report = in_software("run --tokens 1");
    assert!(report.contains("device   cpu") && report.contains("runs in software"), "{report}");
    let report = in_software("run --tokens 1 --backend wgpu");
    assert!(report.contains("device   wgpu: llvmpipe") && report.contains("check    passed"), "{report}");
}

#[test]
#[cfg(not(feature = "mpi"))]
fn without_mpi_expert_parallelism_says_how_to_get_it() {
    fails(moekit("run --expert-parallel").arg(fixture("checkpoints/mixtral")), 1, "--features mpi");
}

#[test]
fn bench_prints_one_json_object_a_line() {
    let lines = succeeds(&mut moekit("bench plan/ --backend cpu --json --jobs 3"));
    let results: Vec<serde_json::Value> =
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let names = Vec::from_iter(results.iter().map(|result| result["workload"].as_str().unwrap()));
    assert_eq!(names, Vec::from_iter(succeeds(&mut moekit("bench plan/ --list")).lines()));
    assert_eq!(names[0], "plan/20480-e16/index");
    // Each line has the sizes of its own workload, in the second batch too.
    let bytes = Vec::from_iter(results.iter().map(|result| result["bytes"].as_f64().unwrap()));
    assert!(bytes[0] < bytes[2] && bytes[1] < bytes[3], "{bytes:?}");
    for result in results {
        assert!(result["backend"] == "cpu" && result["dtype"].is_string(), "{result}");
        assert!(
            result["median_us"].as_f64() > Some(0.0) && result["limit_us"].as_f64() > Some(0.0),
            "{result}"
        );
    }
    fails(&mut moekit("bench nothing"), 1, "no workload starts with `nothing`");
    fails(&mut moekit("bench plan/ --backend cpu --cuda-architecture 80"), 1, "needs --backend cuda");
    succeeds(&mut moekit("bench --list --backend cuda --cuda-architecture 80"));
}
