//! Checkpoints that are right, but not as transformers writes them today.

use crate::*;

#[test]
fn only_the_layers_own_shards_are_needed() {
    let folder = copy_of("mixtral");
    shard(folder.path(), |name| {
        Some(if name.contains(".w2.") {
            "a"
        } else if name.contains("_moe.") {
            "b"
        } else {
            "rest"
        })
    });
    fs::remove_file(folder.path().join("rest")).unwrap();
    assert!(error_of(folder.path(), None) < 1e-5);
}

#[test]
fn an_index_may_spell_a_shard_in_several_ways() {
    let folder = copy_of("mixtral");
    shard(folder.path(), |_| Some("./a"));
    set(folder.path().join(INDEX), |index| index["weight_map"][EXPERT] = json!("././a"));
    assert!(error_of(folder.path(), None) < 1e-5);
    for outside in ["./../a", "/a", ".", ""] {
        set(folder.path().join(INDEX), |index| index["weight_map"][EXPERT] = json!(outside));
        expect_failure(folder.path(), "not a file of this folder");
    }
}

#[test]
fn the_index_and_a_shard_are_read_once() {
    let folder = copy_of("mixtral");
    shard(folder.path(), |_| Some("a"));
    let (root, (sender, fetched)) = (folder.path().to_owned(), std::sync::mpsc::channel());
    let checkpoint = Checkpoint::with_fetcher("model", move |files| {
        let Some(file) = files.iter().find(|file| root.join(file).exists()) else { return Ok(None) };
        sender.send(file.to_string()).unwrap();
        Ok(Some(root.join(file)))
    })
    .unwrap();
    assert_eq!(checkpoint.parts(0).unwrap(), checkpoint.parts(0).unwrap());
    assert_eq!(fetched.try_iter().collect::<Vec<_>>(), ["config.json", INDEX, "a"]);
}

#[test]
fn unaligned_data_and_a_config_from_windows_load() {
    let folder = copy_of("granitemoe");
    edit(folder.path().join(WEIGHTS), |mut bytes| {
        let header = u64::from_le_bytes(bytes[..8].try_into().unwrap());
        bytes.insert(8 + header as usize, b' ');
        bytes[..8].copy_from_slice(&(header + 1).to_le_bytes());
        bytes
    });
    let config = format!(
        "\u{feff}{}",
        fs::read_to_string(folder.path().join("config.json")).unwrap().replace('\n', "\r\n").replacen(
            '{',
            r#"{"note": "\"", "limit": [NaN, -Infinity],"#,
            1
        )
    );
    for bytes in [config.clone().into_bytes(), config.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        fs::write(folder.path().join("config.json"), bytes).unwrap();
        assert!(error_of(folder.path(), None) < 1e-5);
    }
}

#[test]
fn a_model_with_images_nests_its_keys_and_its_names() {
    let folder = copy_of("llama4_text");
    set(folder.path().join("config.json"), |config| {
        *config = json!({ "model_type": "llama4", "hidden_size": 99, "text_config": config.take() });
    });
    rewrite(folder.path(), |(name, dtype, shape, data)| {
        vec![(format!("language_model.{name}"), dtype, shape, data)]
    });
    assert!(error_of(folder.path(), None) < 1e-5);
}

#[test]
fn either_spelling_of_a_key_and_mixed_dtypes_load() {
    let folder = copy_of("qwen3_moe");
    set(folder.path().join("config.json"), |config| {
        config["num_experts"] = config["num_local_experts"].take()
    });
    rewrite(folder.path(), |(name, dtype, shape, data)| {
        let values = data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        let (dtype, data) = match () {
            () if name.contains(".3.up") => {
                (Dtype::F64, values.flat_map(|value| f64::from(value).to_le_bytes()).collect())
            }
            () if name.contains(".0.gate") => {
                (Dtype::F16, values.flat_map(|value| moekit::f16::from_f32(value).to_le_bytes()).collect())
            }
            () => (dtype, data.clone()),
        };
        vec![(name, dtype, shape, data)]
    });
    assert!(error_of(folder.path(), None) < 1e-3);
    assert_eq!(first_layer(&Cpu::new(), folder.path(), None).unwrap().dtype(), DType::F32);
}

#[test]
fn qwen3_vl_loads_transposed_as_it_is_published() {
    let folder = copy_of("qwen3_vl_moe");
    rewrite(folder.path(), |(name, dtype, shape, data)| {
        let &[experts, rows, columns] = shape.as_slice() else { return vec![(name, dtype, shape, data)] };
        let values = data.as_chunks::<4>().0.chunks(rows * columns);
        let transposed = values
            .flat_map(|matrix| (0..matrix.len()).flat_map(|at| matrix[at % rows * columns + at / rows]));
        vec![(name, dtype, vec![experts, columns, rows], transposed.collect())]
    });
    assert!(error_of(folder.path(), None) < 1e-5);
}

#[test]
fn a_wrapper_is_known_by_its_language_model() {
    for (name, outer, inner) in [("deepseek_v3", "kimi_k25", "kimi_k2"), ("mistral4", "mistral3", "mistral4")]
    {
        let folder = copy_of(name);
        set(folder.path().join("config.json"), |config| {
            config["model_type"] = json!(inner);
            *config = json!({ "model_type": outer, "text_config": config.take() });
        });
        rewrite(folder.path(), |(name, dtype, shape, data)| {
            vec![(format!("language_model.{name}"), dtype, shape, data)]
        });
        assert!(error_of(folder.path(), None) < 1e-5);
    }
}
