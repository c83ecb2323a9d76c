//! Hub ids: what is downloaded, what enters the cache, and the settings.

use std::collections::HashMap;
use std::fs;

use safetensors::SafeTensors;

use crate::mock_hub::{COMMIT, Files, Reply, Request, Server, Setup, etag, serve, usual_reply};
use crate::{fails, fixture, succeeds};

const WEIGHTS: &str = "model.safetensors";
const RUN: &str = "run owner/model --backend cpu --tokens 4";
const INSPECT: &str = "inspect owner/model";

fn original(name: &str) -> Vec<u8> {
    fs::read(fixture("checkpoints/granitemoe").join(name)).unwrap()
}

pub fn granite() -> Files {
    ["config.json", WEIGHTS].map(|name| (name, original(name))).into()
}

impl Setup {
    fn usual() -> Self {
        Self::new(granite(), |_, reply| reply)
    }

    /// `change` sees only the replies for the weights.
    fn changing_weights(mut change: impl FnMut(&Request, Reply) -> Reply + Send + 'static) -> Self {
        Self::new(
            granite(),
            move |request, reply| if request.file() == WEIGHTS { change(request, reply) } else { reply },
        )
    }

    /// Leaves `bytes` among the blobs, as an earlier download might.
    fn leave(&self, name: &str, bytes: &[u8]) {
        fs::create_dir_all(self.cached("blobs")).unwrap();
        fs::write(self.cached("blobs").join(name), bytes).unwrap();
    }

    #[track_caller]
    fn expect_right_weights(&self) {
        succeeds(&mut self.moekit(RUN));
        assert!(
            fs::read(self.cached(&format!("snapshots/{COMMIT}/{WEIGHTS}"))).unwrap() == original(WEIGHTS)
        );
    }
}

fn blob_name() -> String {
    etag(WEIGHTS, &original(WEIGHTS))
}

/// The hub's redirect to the storage of large files.
fn to_storage(storage: &str, request: &Request) -> Reply {
    Reply::new(302, b"")
        .with("location", format!("{storage}{}", request.path))
        .with("x-repo-commit", COMMIT)
        .with("x-linked-etag", format!("\"{}\"", blob_name()))
        .with("x-linked-size", original(WEIGHTS).len())
}

fn storage() -> Server {
    let files = granite();
    serve(move |request| usual_reply(&files, request).without("x-repo-commit").with("etag", "f".repeat(64)))
}

#[test]
fn inspecting_downloads_no_weights() {
    let setup = Setup::usual();
    let report = succeeds(&mut setup.moekit(INSPECT));
    assert!(report.contains("about 18.0 KiB") && report.contains("have not been downloaded"), "{report}");
    assert!(setup.requests().iter().all(|own| own.is_for_listing() || own.file().ends_with("config.json")));
}

#[test]
fn modelopts_own_settings_are_fetched_too() {
    let read = |name| (name, fs::read(fixture("quantized/modelopt-nvfp4").join(name)).unwrap());
    let files = || Files::from(["config.json", "hf_quant_config.json", WEIGHTS].map(read));
    let setup = Setup::new(files(), |_, reply| reply);
    let report = succeeds(&mut setup.moekit(INSPECT));
    assert!(report.contains("and nvfp4, by config.json alone"), "{report}");
    assert!(succeeds(&mut setup.moekit(RUN)).contains("on nvfp4 weights"));

    let failing = Setup::new(files(), |request, reply| match request.file() {
        "hf_quant_config.json" => Reply::new(403, b""),
        _ => reply,
    });
    assert!(succeeds(&mut failing.moekit(INSPECT)).contains("memory   unknown: its settings could not be"));
    fails(&mut failing.moekit(RUN), 1, "403 for hf_quant_config.json");
}

#[test]
fn only_the_needed_files_are_downloaded_and_only_once() {
    let weights = original(WEIGHTS);
    let tensors = SafeTensors::deserialize(&weights).unwrap();
    let shard_of = |name: &str| if name.contains("_moe.") { "./needed" } else { "other" };
    let map: HashMap<_, _> = tensors.names().into_iter().map(|name| (name, shard_of(name))).collect();
    let files = Files::from([
        ("config.json", original("config.json")),
        ("model.safetensors.index.json", serde_json::json!({ "weight_map": map }).to_string().into()),
        ("other", weights.clone()),
        ("needed", weights.clone()),
    ]);
    let setup = Setup::new(files, |_, reply| reply);
    assert!(succeeds(&mut setup.moekit(RUN)).contains("owner/model (granitemoe), layer 0"));
    for Request { path, .. } in setup.requests() {
        let is_pinned = path.ends_with("/revision/main") || path.contains(&format!("/{COMMIT}/"));
        assert!(is_pinned && !path.ends_with("other"), "{path}");
    }
    let shard = setup.cached(&format!("snapshots/{COMMIT}/needed"));
    succeeds(&mut setup.moekit(RUN));
    fails(setup.moekit(RUN).arg("--output").arg(&shard), 1, "part of the checkpoint");
    assert!(setup.requests().is_empty() && fs::read(shard).unwrap() == weights);
    fails(&mut setup.moekit("run owner/typo"), 1, "owner/typo: no such folder, and the hub answers 404");
}

#[test]
fn a_size_of_zero_is_taken_for_none() {
    for (header, etag) in [("content-length", "no-hash".into()), ("x-linked-size", blob_name())] {
        let setup = Setup::changing_weights(move |request, reply| match request.is_get {
            true => reply,
            false => reply.with(header, 0).with("etag", &etag),
        });
        setup.expect_right_weights();
    }
}

#[test]
fn a_download_resumes_where_it_stopped() {
    let setup = Setup::changing_weights(|_, mut reply| {
        reply.body.truncate(10_000);
        reply
    });
    setup.leave(&format!("{}.incomplete", blob_name()), &original(WEIGHTS)[..100]);
    setup.expect_right_weights();
    let ranges: Vec<_> =
        setup.requests().into_iter().filter_map(|mut own| own.headers.remove("range")).collect();
    assert_eq!(ranges, ["bytes=100-", "bytes=10100-", "bytes=20100-"]);
}

#[test]
fn damaged_bytes_from_an_earlier_download_are_replaced() {
    let length = original(WEIGHTS).len();
    for (suffix, length) in
        [(".incomplete", 99), (".incomplete", length), (".incomplete", length + 1), ("", length)]
    {
        let setup = Setup::usual();
        setup.leave(&format!("{}{suffix}", blob_name()), &vec![0; length]);
        setup.expect_right_weights();
    }
    // Without a hash, nothing vouches for bytes that were left.
    let setup = Setup::changing_weights(|_, reply| reply.with("etag", "opaque"));
    setup.leave("opaque.incomplete", &vec![0; length]);
    setup.expect_right_weights();
    // An empty blob that is already linked.
    setup.leave("opaque", b"");
    setup.expect_right_weights();
}

#[test]
fn a_wrong_file_never_enters_the_cache() {
    type Damage = fn(Reply) -> Reply;
    fn with_body(mut reply: Reply, change: impl FnOnce(&mut Vec<u8>)) -> Reply {
        change(&mut reply.body);
        reply
    }
    let cases: [(&str, Damage, &str); 8] = [
        (WEIGHTS, |reply| with_body(reply, |body| body[9000] ^= 1), "do not have the hash"),
        ("config.json", |reply| with_body(reply, |body| body[1] = b' '), "do not have the hash"),
        (WEIGHTS, |reply| with_body(reply, Vec::clear), "0 bytes came, instead of 24984"),
        (WEIGHTS, |reply| reply.with("x-linked-size", 99), "100 bytes came, instead of 99"),
        (WEIGHTS, |reply| with_body(reply.without("content-length"), |body| body.truncate(9)), "the hash"),
        (WEIGHTS, |reply| reply.without("content-length").with("etag", "opaque"), "no hash or size"),
        (WEIGHTS, |reply| reply.with("x-repo-commit", "other"), "for commit other"),
        (WEIGHTS, |reply| reply.with("etag", "../../a"), "has no version"),
    ];
    for (file, damage, words) in cases {
        let setup = Setup::new(
            granite(),
            move |request, reply| if request.file() == file { damage(reply) } else { reply },
        );
        fails(&mut setup.moekit(RUN), 1, words);
        assert!(!setup.cached(&format!("snapshots/{COMMIT}/{file}")).exists(), "{words}");
        assert!(!setup.cached(&format!("blobs/{}", etag(file, &original(file)))).exists(), "{words}");
    }
}

#[test]
fn large_files_come_from_storage_that_never_sees_the_token() {
    for left_out in ["", "x-linked-size"] {
        let Server { address, requests } = storage();
        let setup =
            Setup::changing_weights(move |request, _| to_storage(&address, request).without(left_out));
        fs::write(setup.home.path().join("token"), "saved\r\n").unwrap();
        setup.expect_right_weights();
        assert!(setup.requests().iter().all(|request| request.headers["authorization"] == "Bearer saved"));
        let has_token: Vec<_> =
            requests.try_iter().map(|own| own.headers.contains_key("authorization")).collect();
        assert_eq!(has_token, [false]);
    }
}

#[test]
fn a_mirror_may_redirect_in_any_form() {
    let other = Setup::usual().hub.address;
    for base in [other.clone(), other.replace("http:", ""), "/moved".into(), "moved".into()] {
        let setup = Setup::new(granite(), move |request, reply| match request.path.contains("moved") {
            true => reply,
            false => Reply::new(308, b"").with("location", format!("{base}{}", request.path)),
        });
        setup.expect_right_weights();
    }
    let circle = Setup::new(granite(), |request, _| Reply::new(307, b"").with("location", &request.path));
    fails(&mut circle.moekit(RUN), 1, "too many redirects");
}

#[test]
fn a_busy_hub_is_asked_again() {
    for (status, retry_after) in [(429, "0"), (500, "0"), (503, "Wed, 21 Oct 2015 07:28:00 GMT")] {
        let mut is_busy = false;
        let setup = Setup::changing_weights(move |_, reply| {
            is_busy = !is_busy;
            if is_busy { Reply::new(status, b"busy").with("retry-after", retry_after) } else { reply }
        });
        setup.expect_right_weights();
    }
    let in_a_day =
        httpdate::fmt_http_date(std::time::SystemTime::now() + std::time::Duration::from_secs(86_400));
    for (retry_after, words, count) in
        [("0", "429", 5), ("9000", "in 9000 s", 1), (&in_a_day, "try again in 86", 1)]
    {
        let retry_after = retry_after.to_string();
        let setup = Setup::new(granite(), move |_, _| Reply::new(429, b"").with("retry-after", &retry_after));
        fails(&mut setup.moekit(INSPECT), 1, words);
        assert_eq!(setup.requests().len(), count);
    }
}

#[test]
fn the_token_is_chosen_as_huggingface_hub_chooses_it() {
    let (new, old) = (("HF_TOKEN", "new"), ("HUGGING_FACE_HUB_TOKEN", "old"));
    let cases = [
        (vec![new, old], Some("Bearer new")),
        (vec![("HF_TOKEN", ""), old], Some("Bearer old")),
        (vec![("HF_TOKEN_PATH", "~/elsewhere")], Some("Bearer saved")),
        (vec![new, ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True")], None),
    ];
    for (settings, expected) in cases {
        let setup = Setup::usual();
        fs::write(setup.home.path().join("elsewhere"), "saved").unwrap();
        succeeds(setup.moekit(INSPECT).envs(settings));
        let sent: Vec<_> =
            setup.requests().into_iter().map(|mut own| own.headers.remove("authorization")).collect();
        assert_eq!(sent, vec![expected.map(String::from); 4]);
    }
}

#[test]
fn offline_nothing_is_asked() {
    let setup = Setup::usual();
    for name in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
        fails(setup.moekit(RUN).env(name, "1"), 1, &format!("{name} is set"));
    }
    assert!(setup.requests().is_empty());
    succeeds(setup.moekit(RUN).envs([("HF_HUB_OFFLINE", "0"), ("TRANSFORMERS_OFFLINE", "1")]));
    succeeds(setup.moekit(RUN).env("HF_HUB_OFFLINE", "1"));
}

#[test]
#[cfg(unix)]
fn the_paths_of_the_cache_are_expanded() {
    let cases = [
        ("HF_HOME", "~/a", "a/hub"),
        ("HF_HUB_CACHE", "$HOME/b", "b"),
        ("HUGGINGFACE_HUB_CACHE", "${HOME}/c", "c"),
        ("XDG_CACHE_HOME", "~", "huggingface/hub"),
    ];
    let (setup, current) = (Setup::usual(), tempfile::tempdir().unwrap());
    for (name, value, folder) in cases {
        succeeds(setup.moekit(INSPECT).env_remove("HF_HOME").env(name, value).current_dir(&current));
        assert!(setup.home.path().join(folder).join("models--owner--model/refs/main").exists(), "{name}");
    }
    fails(setup.moekit(INSPECT).env("HF_HOME", "~other/a").current_dir(&current), 1, "cannot be expanded");
    assert_eq!(fs::read_dir(current).unwrap().count(), 0);
}

#[test]
fn a_report_has_no_control_character() {
    let config = String::from_utf8(original("config.json")).unwrap().replace("float32", r"\u001b[2J");
    let setup = Setup::new(Files::from([("config.json", config.into())]), |_, reply| reply);
    let report = succeeds(&mut setup.moekit(INSPECT));
    assert!(report.contains(r"in \u{1b}[2J, by"), "{report}");
}
