//! The forms of a hub id: revisions, and repositories of GGUF files.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use moekit::Cpu;

use crate::hub::granite;
use crate::mock_hub::{COMMIT, Files, Reply, Request, Setup};
use crate::{fails, fixture, succeeds, worst_row_error};

const SPLITS: [&str; 3] =
    ["Q8_0/m-00001-of-00003.gguf", "Q8_0/m-00002-of-00003.gguf", "Q8_0/m-00003-of-00003.gguf"];

fn quantized(file: &str) -> Vec<u8> {
    fs::read(fixture("quantized").join(file)).unwrap()
}

/// A split of one tensor that no MoE block has, after a header too long for the first request.
fn split_without_experts() -> Vec<u8> {
    let (word, size) =
        (|own: u32| own.to_le_bytes().to_vec(), |own: usize| (own as u64).to_le_bytes().to_vec());
    let text = |own: &str| [size(own.len()), own.into()].concat();
    let key = [text("general.description"), word(8), text(&"x".repeat(100_000))].concat();
    let tensor = [text("output.weight"), word(1), size(64), word(0), size(0)].concat();
    [b"GGUF".into(), word(3), size(1), size(1), key, tensor, vec![0; 512]].concat()
}

/// Three models, each of another family, and the config that many such repositories have for the hub's own use.
fn gguf_files() -> Files {
    let [first, second] = [1, 2].map(|number| {
        let mut bytes = quantized(&format!("gguf-olmoe/model-0000{number}-of-00002.gguf"));
        let key = bytes.windows(11).position(|own| own == b"split.count").unwrap();
        bytes[key + 11 + 4] = 3;
        bytes
    });
    Files::from([
        ("config.json", br#"{"model_type": "mixtral"}"#.into()),
        ("m-Q4_K_M.gguf", quantized("gguf-qwen3_moe/model.gguf")),
        ("m-MXFP4.gguf", quantized("gguf-gpt_oss/model.gguf")),
        (SPLITS[0], first),
        (SPLITS[1], second),
        (SPLITS[2], split_without_experts()),
    ])
}

fn usual(files: Files) -> Setup {
    Setup::new(files, |_, reply| reply)
}

fn run(setup: &Setup, rest_of_id: &str) -> Command {
    setup.moekit(&format!("run owner/model{rest_of_id} --backend cpu --dtype f32"))
}

fn whole_downloads(requests: &[Request]) -> Vec<&str> {
    let is_whole = |own: &&Request| own.is_get && !own.is_for_listing() && !own.headers.contains_key("range");
    BTreeSet::from_iter(requests.iter().filter(is_whole).map(Request::file)).into_iter().collect()
}

#[test]
fn each_form_gives_its_model_from_only_the_files_that_the_layer_needs() {
    let cases: [(&str, &str, &[&str]); 5] = [
        ("", "gguf-qwen3_moe", &["m-Q4_K_M.gguf"]),
        (":mxfp4", "gguf-gpt_oss", &["m-MXFP4.gguf"]),
        ("@v1/m-MXFP4.gguf", "gguf-gpt_oss", &["m-MXFP4.gguf"]),
        ("@v1:Q8_0", "gguf-olmoe", &SPLITS[..2]),
        ("/Q8_0/m-00003-of-00003.gguf", "gguf-olmoe", &SPLITS[..2]),
    ];
    for (rest, model, files) in cases {
        let (setup, io) = (usual(gguf_files()), fixture("quantized").join(model).join("io.safetensors"));
        let output = setup.home.path().join("output");
        succeeds(run(&setup, rest).arg("--input").arg(&io).arg("--output").arg(&output));
        assert!(worst_row_error("y", &output, &io) < 1e-4, "{rest}");
        assert_eq!(whole_downloads(&setup.requests()), files);
        succeeds(&mut run(&setup, rest));
        assert!(setup.requests().is_empty(), "{rest}");
    }
}

#[test]
fn inspecting_fetches_gguf_headers_alone() {
    for ignores_ranges in [false, true] {
        let files = gguf_files();
        let setup = Setup::new(gguf_files(), move |request, reply| match files.get(request.file()) {
            Some(bytes) if ignores_ranges => Reply::new(200, bytes),
            _ => reply,
        });
        let report = succeeds(&mut setup.moekit("inspect owner/model:q8_0"));
        assert!(report.contains(&format!("owner/model:q8_0 in {}", SPLITS[0])), "{report}");
        let local = fixture("quantized/gguf-olmoe/model-00001-of-00002.gguf");
        let local = succeeds(setup.moekit("inspect").arg(local));
        assert!(report.lines().skip(1).eq(local.lines().skip(1)), "{report}");
        assert!(whole_downloads(&setup.requests()).is_empty() && !setup.cached("blobs").exists());
    }
}

#[test]
fn each_revision_has_its_own_commit() {
    let (hash, other) = ("0123456789".repeat(4), quantized("gguf-gpt_oss/model.gguf"));
    let commit = hash.clone();
    let others = Files::from([("m.gguf", other)]);
    let setup = Setup::new(granite(), move |request, reply| {
        if !["/refs%2Fpr%2F1", &commit].iter().any(|revision| request.path.contains(revision)) {
            return reply;
        }
        let reply = crate::mock_hub::usual_reply(&others, request).with("x-repo-commit", &commit);
        match request.is_for_listing() {
            true => {
                Reply::new(200, String::from_utf8(reply.body).unwrap().replace(COMMIT, &commit).as_bytes())
            }
            false => reply,
        }
    });
    for (revision, family) in
        [("", "granitemoe"), (&format!("@{hash}"), "gpt_oss"), ("@refs/pr/1", "gpt_oss")]
    {
        assert!(succeeds(&mut run(&setup, revision)).contains(family), "{revision}");
    }
    let commits = ["refs/main", "refs/refs/pr/1"].map(|file| fs::read_to_string(setup.cached(file)).unwrap());
    assert_eq!(commits, [COMMIT, &hash]);
    assert_eq!(setup.cached("refs").read_dir().unwrap().count(), 2);
}

#[test]
fn a_mirror_need_not_list_its_files() {
    for refusal in [|| Reply::new(403, b""), || Reply::new(200, b"<html>")] {
        let unlisted =
            move |request: &Request, reply| if request.is_for_listing() { refusal() } else { reply };
        succeeds(&mut run(&Setup::new(granite(), unlisted), ""));
        let setup = Setup::new(gguf_files(), unlisted);
        fails(&mut run(&setup, ":Q4_K_M"), 1, "does not list its files");
        succeeds(&mut run(&setup, "/m-Q4_K_M.gguf"));
        // The cache is now as huggingface_hub leaves it, with the file but with no list.
        setup.requests();
        succeeds(run(&setup, ":Q4_K_M").env("HF_HUB_OFFLINE", "1"));
        fails(run(&setup, ":Q8_0").env("HF_HUB_OFFLINE", "1"), 1, "HF_HUB_OFFLINE is set");
        assert!(setup.requests().is_empty());
    }
}

#[test]
fn a_wrong_id_or_file_is_explained() {
    let mut files = gguf_files();
    let whole = files.remove("m-Q4_K_M.gguf").unwrap();
    files.extend([
        ("page.gguf", b"<html></html>".into()),
        ("no-header.gguf", whole[..100].into()),
        ("no-data.gguf", whole[..whole.len() - 100].into()),
        ("renamed.gguf", files[SPLITS[0]].clone()),
    ]);
    let setup = usual(files);
    let cases = [
        ("", "no GGUF file has Q4_K_M in its name; add `:QUANTISATION` or `/FILE` for one of Q8_0/m-00001"),
        (":Q2_K", "owner/model:Q2_K: no GGUF file has Q2_K"),
        ("/absent.gguf", "no such file, and the hub answers 404 for absent.gguf"),
        ("/../../x.gguf", "is not the name of a file in a repository"),
        ("@..", "is not the name of a branch"),
        ("/page.gguf", "it is not a GGUF file"),
        ("/no-header.gguf", "its first 100 bytes are not a whole GGUF header"),
        ("/no-data.gguf", "passes the end of its"),
        ("/renamed.gguf", "it is one of 3 files, but its name says 1"),
    ];
    for (rest, words) in cases {
        fails(&mut run(&setup, rest), 1, words);
    }
    setup.requests();
    fs::create_dir_all(setup.home.path().join("owner/model")).unwrap();
    fails(run(&setup, "/absent.gguf").current_dir(&setup.home), 1, "owner/model/absent.gguf: ");
    assert!(setup.requests().is_empty());
}

#[test]
fn a_header_must_be_that_of_the_verified_file() {
    let setup = Setup::new(gguf_files(), |request, mut reply| {
        if request.headers.contains_key("range") {
            let key = reply.body.windows(17).position(|own| own == b"expert_used_count").unwrap();
            reply.body[key + 17 + 4] = 1;
        }
        reply
    });
    fails(&mut run(&setup, ""), 1, "its header is not the one that came before it");
    assert!(succeeds(&mut run(&setup, "")).contains("top 2"));
}

/// The settings are environment variables, so the test runs itself again with the mock's.
#[test]
fn the_library_loads_by_id() {
    const ID: &str = "MOEKIT_TEST_HUB_ID";
    if let Ok(id) = std::env::var(ID) {
        let layer = moekit::models::load(&Cpu::new(), id, 1).unwrap();
        return println!("hidden size {}", layer.experts().hidden());
    }
    let setup = usual(gguf_files());
    let mut again = setup.configured(Command::new(std::env::current_exe().unwrap()));
    again.args(["the_library_loads_by_id", "--nocapture"]).env(ID, "owner/model:Q4_K_M");
    assert!(succeeds(&mut again).contains("hidden size 256"));
    assert_eq!(whole_downloads(&setup.requests()), ["m-Q4_K_M.gguf"]);
}
