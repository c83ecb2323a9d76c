//! `--output` damages no file of the model, and leaves no temporary file.

use std::fs;

use safetensors::SafeTensors;

use crate::{fails, fixture, moekit, succeeds};

#[test]
fn no_file_of_a_model_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let weights = fs::read(fixture("checkpoints/mixtral/model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&weights).unwrap();
    let shard_of = |name: &str| if name.contains("_moe.") { "./parts/layers-0" } else { "absent" };
    let map: serde_json::Map<_, _> =
        tensors.names().into_iter().map(|name| (name.into(), shard_of(name).into())).collect();
    let files = [
        ("config.json", fs::read(fixture("checkpoints/mixtral/config.json")).unwrap()),
        ("model.safetensors.index.json", serde_json::json!({ "weight_map": map }).to_string().into()),
        ("parts/layers-0", weights.clone()),
        ("consolidated.safetensors", weights.clone()),
        ("tokenizer.json", b"{}".into()),
    ];
    fs::create_dir(folder.path().join("parts")).unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    let run = |output: &str| {
        let mut command = moekit("run . --backend cpu --tokens 1 --output");
        command.arg(output).current_dir(&folder);
        command
    };

    // A new `model.safetensors` would be loaded in place of the shards.
    let others = ["parts/../parts/layers-0", "absent", "model.safetensors"];
    for name in files.iter().map(|(name, _)| *name).chain(others) {
        fails(&mut run(name), 1, "part of the checkpoint");
    }
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("layers-0", folder.path().join("parts/link")).unwrap();
        fails(&mut run("parts/link"), 1, "part of the checkpoint");
    }
    assert!(files.iter().all(|(name, bytes)| fs::read(folder.path().join(name)).unwrap() == *bytes));
    // A result may lie beside the model, and be replaced there.
    for _ in 0..2 {
        succeeds(&mut run("model-output.safetensors"));
    }
}

#[test]
fn no_file_of_a_split_gguf_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let files = ["model-00001-of-00002.gguf", "model-00002-of-00002.gguf"].map(|name| {
        fs::copy(fixture("quantized/gguf-olmoe").join(name), folder.path().join(name)).unwrap();
        folder.path().join(name)
    });
    fails(moekit("run").arg(&files[0]).arg("--output").arg(&files[1]), 1, "part of the checkpoint");
}

#[test]
#[cfg(unix)]
fn a_signal_while_writing_leaves_no_temporary_file() {
    use std::os::unix::process::ExitStatusExt;
    use std::process::{Command, Stdio};

    use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

    for signal in [SIGINT, SIGTERM, SIGHUP] {
        let folder = tempfile::tempdir().unwrap();
        let names =
            || fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>();
        let mut command = moekit("run --backend cpu --tokens 300000 --output");
        command.arg(folder.path().join("y")).arg(fixture("checkpoints/mixtral"));
        let mut child = command.stdout(Stdio::null()).spawn().unwrap();
        // The shell waits on its input, so that the signal follows at once.
        let script = format!("read line; kill -{signal} {}", child.id());
        let mut sender = Command::new("sh").args(["-c", &script]).stdin(Stdio::piped()).spawn().unwrap();
        while names().is_empty() && child.try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        // A process that has ended no longer owns its id.
        if child.try_wait().unwrap().is_some() {
            sender.kill().unwrap();
        }
        drop(sender.stdin.take());
        sender.wait().unwrap();
        let status = child.wait().unwrap();
        assert!(status.success() || status.signal() == Some(signal), "{status}");
        assert!(names() == ["y"] || (names().is_empty() && signal != SIGHUP), "{:?}", names());
    }
}
