//! A small hub of our own on the loopback address.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::moekit;

pub const COMMIT: &str = "abc";
pub type Files = HashMap<&'static str, Vec<u8>>;

#[derive(Clone, Debug)]
pub struct Request {
    pub is_get: bool,
    pub path: String,
    /// By their names in lower case.
    pub headers: HashMap<String, String>,
}

pub struct Reply {
    pub status: u16,
    pub headers: HashMap<&'static str, String>,
    pub body: Vec<u8>,
}

pub struct Server {
    pub address: String,
    pub requests: Receiver<Request>,
}

impl Request {
    /// Empty unless it is for a file of `owner/model`.
    pub fn file(&self) -> &str {
        let rest = self.path.rsplit_once("/owner/model/resolve/").and_then(|(_, rest)| rest.split_once('/'));
        rest.map_or("", |(_revision, file)| file)
    }

    pub fn is_for_listing(&self) -> bool {
        self.path.contains("/api/models/owner/model/revision/")
    }
}

impl Reply {
    pub fn new(status: u16, body: &[u8]) -> Self {
        Self { status, headers: HashMap::new(), body: body.into() }.with("content-length", body.len())
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers.remove(name);
        self
    }
}

pub fn serve(mut answer: impl FnMut(&Request) -> Reply + Send + 'static) -> Server {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, (sender, requests)) = (format!("http://{}", listener.local_addr().unwrap()), channel());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let headers = lines[1..].iter().filter_map(|line| line.split_once(": "));
            let request = Request {
                is_get: lines[0].starts_with("GET"),
                path: lines[0].split(' ').nth(1).unwrap().into(),
                headers: headers.map(|(name, value)| (name.to_lowercase(), value.into())).collect(),
            };
            let Reply { status, headers, body } = answer(&request);
            let headers: String =
                headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
            let head = format!("HTTP/1.1 {status} Status\r\nconnection: close\r\n{headers}\r\n");
            let body = if request.is_get { &body[..] } else { &[] };
            // The test may have stopped listening, and the program may hang up early.
            let _ = sender.send(request);
            let _ = stream.write_all(&[head.as_bytes(), body].concat());
        }
    });
    Server { address, requests }
}

/// As the hub names a blob: JSON by its Git object id, and weights by their SHA-256.
pub fn etag(name: &str, bytes: &[u8]) -> String {
    let digest = match name.ends_with(".json") {
        true => {
            Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize().to_vec()
        }
        false => Sha256::digest(bytes).to_vec(),
    };
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The right answer of a hub that has `files` as `owner/model`, and serves them itself.
pub fn usual_reply(files: &Files, request: &Request) -> Reply {
    if request.is_for_listing() {
        let siblings: Vec<_> = files.keys().map(|file| json!({ "rfilename": file })).collect();
        return Reply::new(200, json!({ "sha": COMMIT, "siblings": siblings }).to_string().as_bytes());
    }
    let Some(bytes) = files.get(request.file()) else { return Reply::new(404, b"") };
    let reply = match request.headers.get("range") {
        Some(range) => {
            let (first, last) = range.trim_start_matches("bytes=").split_once('-').unwrap();
            let (first, last) =
                (first.parse().unwrap(), last.parse().unwrap_or(usize::MAX).min(bytes.len() - 1));
            let range = format!("bytes {first}-{last}/{}", bytes.len());
            Reply::new(206, &bytes[first..=last]).with("content-range", range)
        }
        None => Reply::new(200, bytes),
    };
    reply.with("x-repo-commit", COMMIT).with("etag", format!("\"{}\"", etag(request.file(), bytes)))
}

/// A hub, and an empty cache.
pub struct Setup {
    pub hub: Server,
    pub home: TempDir,
}

impl Setup {
    /// `change` may alter each of the usual replies.
    pub fn new(files: Files, mut change: impl FnMut(&Request, Reply) -> Reply + Send + 'static) -> Self {
        let hub = serve(move |request| change(request, usual_reply(&files, request)));
        Self { hub, home: tempfile::tempdir().unwrap() }
    }

    pub fn moekit(&self, arguments: &str) -> Command {
        self.configured(moekit(arguments))
    }

    /// `command` with no other settings than this hub and this cache.
    pub fn configured(&self, mut command: Command) -> Command {
        command.env_clear().env("HF_ENDPOINT", &self.hub.address).env("HF_HOME", self.home.path());
        command.env("HOME", self.home.path());
        command
    }

    /// Those since the last call.
    pub fn requests(&self) -> Vec<Request> {
        self.hub.requests.try_iter().collect()
    }

    pub fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--owner--model").join(path)
    }
}
