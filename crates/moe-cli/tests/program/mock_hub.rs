//! A small hub of our own on the loopback address.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

use sha1::Sha1;
use sha2::{Digest, Sha256};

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
    pub fn file(&self) -> &str {
        self.path.rsplit('/').next().unwrap()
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
    let Some(bytes) = files.get(request.file()).filter(|_| request.path.contains("/owner/model/resolve/"))
    else {
        return Reply::new(404, b"");
    };
    let reply = match request.headers.get("range") {
        Some(range) => {
            let start: usize = range.trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap();
            let range = format!("bytes {start}-{}/{}", bytes.len() - 1, bytes.len());
            Reply::new(206, &bytes[start..]).with("content-range", range)
        }
        None => Reply::new(200, bytes),
    };
    reply.with("x-repo-commit", COMMIT).with("etag", format!("\"{}\"", etag(request.file(), bytes)))
}
