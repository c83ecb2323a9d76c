//! `moekit run --expert-parallel` under Open MPI's `mpirun`.

use std::fs;
use std::path::Path;
use std::process::Command;

use safetensors::SafeTensors;

use crate::{fixture, moekit, succeeds, worst_row_error};

/// Each of `parts` on so many ranks.
fn mpirun(parts: &[(usize, &Command)]) -> Command {
    let mut command = Command::new("mpirun");
    command.args("--allow-run-as-root --oversubscribe --bind-to none --timeout 120".split(' '));
    command.args("--mca pml ob1 --mca btl self,vader --mca mpi_yield_when_idle 1".split(' '));
    for (index, (ranks, part)) in parts.iter().enumerate() {
        command.args((index > 0).then_some(":")).args(["-n", &ranks.to_string()]);
        command.arg(part.get_program()).args(part.get_args()).arg("--expert-parallel");
    }
    command.env("RAYON_NUM_THREADS", "1");
    command
}

fn run(model: &str, arguments: &str) -> Command {
    let mut command = moekit(&format!("run --backend cpu {arguments}"));
    command.arg(fixture(model));
    command
}

/// The header and the choices are the same bytes. Sums are taken in another order.
fn expect_same_file(result: &Path, expected: &Path) {
    let bytes = [result, expected].map(|path| fs::read(path).unwrap());
    let header = 8 + SafeTensors::read_metadata(&bytes[1]).unwrap().0;
    assert_eq!((bytes[0].len(), &bytes[0][..header]), (bytes[1].len(), &bytes[1][..header]));
    let tensors = bytes.each_ref().map(|bytes| SafeTensors::deserialize(bytes).unwrap());
    assert_eq!(tensors[0].tensor("expert_ids").unwrap(), tensors[1].tensor("expert_ids").unwrap());
    for name in tensors[1].names().into_iter().filter(|&name| name != "expert_ids") {
        let is_same = tensors[0].tensor(name).unwrap() == tensors[1].tensor(name).unwrap();
        assert!(is_same || worst_row_error(name, result, expected) < 1e-5, "{name}");
    }
}

#[test]
fn rank_0_writes_the_file_of_a_single_process() {
    let folder = tempfile::tempdir().unwrap();
    let cases = [
        (2, "checkpoints/deepseek_v3", ""),
        (3, "checkpoints/switch_transformers", ""),
        (3, "quantized/mxfp4", "--tokens 2"),
        (4, "checkpoints/qwen2_moe", ""),
    ];
    for (ranks, model, arguments) in cases {
        let [(alone, mut first), (together, second)] = ["alone", "together"].map(|name| {
            let (output, mut command) = (folder.path().join(name), run(model, arguments));
            command.arg("--output").arg(&output);
            if arguments.is_empty() {
                command.arg("--input").arg(fixture(model).join("io.safetensors"));
            }
            (output, command)
        });
        let (expected, report) = (succeeds(&mut first), succeeds(&mut mpirun(&[(ranks, &second)])));
        expect_same_file(&together, &alone);
        let load = &expected[expected.find("\nload ").unwrap()..];
        assert!(
            report.ends_with(load) && report.contains(&format!("ranks    {ranks}, over MPI")),
            "{report}"
        );
        assert_eq!(report.matches("\nshape ").count(), 1, "{report}");
    }
}

#[test]
fn every_rank_says_why_the_job_cannot_start() {
    let usual = run("checkpoints/mixtral", "");
    let cases = [
        (run("checkpoints/olmoe", ""), "the ranks disagree on the "),
        (run("checkpoints/mixtral", "--tokens 9"), "the ranks disagree on the input"),
        (run("checkpoints/mixtral", "--layer 5"), "rank 2 failed: load: `layer` is 5"),
    ];
    for (other, words) in cases {
        // Otherwise mpirun ends the other ranks as soon as one has failed.
        let mut job = mpirun(&[(2, &usual), (1, &other)]);
        let output = job.env("OMPI_MCA_orte_abort_on_non_zero_status", "0").output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(message.matches(words).count() == 3 && output.stdout.is_empty(), "{message}");
    }
    let output = mpirun(&[(2, &run("checkpoints/mixtral", "--output no/such/folder"))]).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && message.contains("rank 0 failed: run: cannot write"),
        "{message}"
    );
}
