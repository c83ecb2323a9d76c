//! Hub ids, against a small hub of our own on the loopback address.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};

use safetensors::SafeTensors;

use crate::{fails, fixture, moekit, succeeds};

/// Serves `files` as `owner/model`. Returns its address, and the files that are asked for.
fn serve(files: HashMap<&'static str, Vec<u8>>) -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, (sender, asked)) = (format!("http://{}", listener.local_addr().unwrap()), channel());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let request: Vec<_> = BufReader::new(&stream)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            let name = request[0].split(' ').nth(1).unwrap().trim_start_matches("/owner/model/resolve/");
            sender.send(name.to_string()).unwrap();
            let name = name.split_once('/').unwrap().1;
            let Some(file) = files.get(name) else {
                stream
                    .write_all(b"HTTP/1.1 404 Not Found\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
                    .unwrap();
                continue;
            };
            let range = request.iter().find_map(|line| {
                line.to_lowercase().strip_prefix("range: bytes=")?.trim_end_matches('-').parse().ok()
            });
            let (status, body) =
                range.map_or(("200 OK", &file[..]), |start: usize| ("206 Partial Content", &file[start..]));
            let headers = format!(
                "HTTP/1.1 {status}\r\nConnection: close\r\nETag: \"{}\"\r\nX-Repo-Commit: abc\r\nContent-Length: {}\r\n\r\n",
                name.replace('.', "-"),
                body.len()
            );
            let body = if request[0].starts_with("HEAD") { &[] } else { body };
            stream.write_all(&[headers.as_bytes(), body].concat()).unwrap();
        }
    });
    (address, asked)
}

fn with_hub(arguments: &str, address: &str, home: &Path) -> Command {
    let mut command = moekit(arguments);
    command.env_clear().env("HF_ENDPOINT", address).env("HF_HOME", home);
    command
}

#[test]
fn inspecting_downloads_no_weights() {
    let config = fs::read(fixture("checkpoints/granitemoe/config.json")).unwrap();
    let ((address, asked), home) =
        (serve(HashMap::from([("config.json", config)])), tempfile::tempdir().unwrap());
    let report = succeeds(&mut with_hub("inspect owner/model", &address, home.path()));
    assert!(report.contains("about 18.0 KiB") && report.contains("have not been downloaded"), "{report}");
    assert!(asked.try_iter().all(|file| file.ends_with("config.json")));
}

#[test]
fn only_the_needed_files_are_downloaded_and_only_once() {
    let weights = fs::read(fixture("checkpoints/granitemoe/model.safetensors")).unwrap();
    let names =
        SafeTensors::deserialize(&weights).unwrap().names().into_iter().map(String::from).collect::<Vec<_>>();
    let map: HashMap<_, _> =
        names.iter().map(|name| (name, if name.contains("_moe.") { "needed" } else { "other" })).collect();
    let (address, asked) = serve(HashMap::from([
        ("config.json", fs::read(fixture("checkpoints/granitemoe/config.json")).unwrap()),
        ("model.safetensors.index.json", serde_json::json!({ "weight_map": map }).to_string().into()),
        ("other", weights.clone()),
        ("needed", weights.clone()),
    ]));
    let home = tempfile::tempdir().unwrap();
    let run = |model| with_hub(&format!("run {model} --backend cpu --tokens 4"), &address, home.path());

    fails(run("owner/model").env("HF_HUB_OFFLINE", "1"), 1, "HF_HUB_OFFLINE is set");
    assert_eq!(asked.try_iter().count(), 0);
    // A download that was cut off goes on from where it stopped.
    let cache = home.path().join("hub/models--owner--model");
    fs::create_dir_all(cache.join("blobs")).unwrap();
    fs::write(cache.join("blobs/needed.incomplete"), &weights[..100]).unwrap();
    assert!(succeeds(&mut run("owner/model")).contains("owner/model (granitemoe), layer 0"));
    let files: Vec<_> = asked.try_iter().collect();
    let is_pinned = |file: &String| file == "main/config.json" || file.starts_with("abc/");
    assert!(files.iter().all(|file| is_pinned(file) && !file.ends_with("other")), "{files:?}");
    assert!(fs::read(cache.join("snapshots/abc/needed")).unwrap() == weights);
    succeeds(&mut run("owner/model"));
    assert_eq!(asked.try_iter().count(), 0);
    fails(&mut run("owner/typo"), 1, "owner/typo: no such folder, and the hub answers 404");
}
