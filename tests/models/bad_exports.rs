//! Damaged and unsupported quantised safetensors.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::*;

/// The fixtures with quantised safetensors.
fn exports() -> Vec<String> {
    let names = fixtures("quantized").read_dir().unwrap().map(|folder| folder.unwrap().file_name());
    let mut names: Vec<_> =
        names.map(|name| name.into_string().unwrap()).filter(|name| !name.starts_with("gguf")).collect();
    names.sort();
    names
}

fn change_tensor(folder: &Path, end: &str, change: impl Fn(Entry) -> Vec<Entry>) {
    rewrite(folder, |entry| if entry.0.ends_with(end) { change(entry) } else { vec![entry] });
}

#[test]
fn a_missing_misshapen_or_mistyped_tensor_is_named() {
    let cases = [
        ("gptq", "1.up_proj.scales"),
        ("gptq", "1.up_proj.qzeros"),
        ("gptq-act-order", "1.down_proj.g_idx"),
        ("awq", "1.up_proj.scales"),
        ("awq", "1.up_proj.qzeros"),
        ("compressed-int4", "1.up_proj.weight_scale"),
        ("compressed-int8", "1.gate_proj.weight_zero_point"),
        ("compressed-act-order", "1.up_proj.weight_zero_point"),
        ("compressed-act-order", "1.up_proj.weight_g_idx"),
        ("compressed-fp8", "1.gate_proj.weight_scale"),
        ("compressed-nvfp4", "1.up_proj.weight_scale"),
        ("compressed-nvfp4", "1.up_proj.weight_global_scale"),
        ("modelopt-nvfp4", "1.up_proj.weight_scale_2"),
        ("fbgemm-llama4", "experts.down_proj_scale"),
    ];
    type Change = fn(Entry) -> Vec<Entry>;
    let changes: [(Change, &str); 3] = [
        (|_| vec![], "is missing"),
        (
            |(name, dtype, shape, data)| vec![(name, dtype, [&[3], &shape[..]].concat(), data.repeat(3))],
            "has shape",
        ),
        (
            |(name, _, shape, _)| vec![(name, Dtype::BOOL, shape.clone(), vec![0; shape.iter().product()])],
            "is BOOL",
        ),
    ];
    for (name, end) in cases {
        for (change, words) in changes {
            let folder = copy_of(name);
            change_tensor(folder.path(), end, change);
            expect_failure(folder.path(), &format!("{end}` {words}"));
        }
    }
}

#[test]
fn a_bad_value_is_named_with_its_tensor() {
    let cases: [(&str, &str, i32, &str); 5] = [
        ("gptq", "1.up_proj.g_idx", 2, "has the group 2 at 0, expected one in 0..2"),
        ("compressed-act-order", "1.down_proj.weight_g_idx", -1, "has the group -1 at 0"),
        ("gptq", "1.up_proj.g_idx", 1, "gives the group 0 a size that is no multiple of 128"),
        ("compressed-int4", "1.up_proj.weight_shape", 31, "is not [32, 64]"),
        ("gptq", "1.up_proj.bias", 1, "has no place"),
    ];
    for (name, end, value, words) in cases {
        let folder = copy_of(name);
        change_tensor(folder.path(), end, |mut entry| {
            entry.3[..4].copy_from_slice(&value.to_le_bytes());
            vec![entry]
        });
        expect_failure(folder.path(), &format!("{end}` {words}"));
    }
}

#[test]
fn a_scheme_is_never_guessed() {
    let rotation = json!({ "config_groups": { "r": { "apply": [{ "location": "input" }] } } });
    let cases = [
        ("gptq", "bits", json!(3), "gate_proj.qweight` is quantised, and `bits` 3 is not supported"),
        ("gptq", "bits", json!(8), "gate_proj.qweight` has shape [32, 32]"),
        ("gptq", "group_size", json!(64), "gate_proj.scales` has shape [2, 32]"),
        ("gptq", "group_size", json!(16), "gate_proj.qweight` has groups of 16"),
        ("gptq", "group_size", json!(0), "`group_size` is 0"),
        ("gptq", "checkpoint_format", json!("marlin"), "`checkpoint_format` \"marlin\" is not supported"),
        ("gptq", "dynamic", json!({ "+:(": {} }), "the pattern \"(\" cannot be used"),
        ("gptq", "quant_method", json!("fp8"), "gate_proj.qweight` does not fit the config"),
        ("awq", "version", json!("gemv"), "qweight` is quantised, and `bits` 4 with `version` \"gemv\""),
        ("compressed-int4", "format", json!("marlin-24"), "weight_packed` is quantised, and `format`"),
        ("compressed-int4", "transform_config", rotation, "`transform_config` is set"),
        ("modelopt-nvfp4-llama4", "quant_algo", json!("NVFP4_AWQ"), "`quant_algo` \"NVFP4_AWQ\" is not"),
        ("fbgemm-llama4", "quant_method", json!("fp8"), "gate_up_proj_scale` has shape"),
    ];
    for (name, key, value, words) in cases {
        let folder = copy_of(name);
        set(folder.path().join("config.json"), |config| config["quantization_config"][key] = value);
        expect_failure(folder.path(), words);
    }
    let folder = copy_of("modelopt-nvfp4");
    fs::remove_file(folder.path().join("hf_quant_config.json")).unwrap();
    expect_failure(folder.path(), "gate_proj.weight` is u8, expected");
}

/// Replaces or removes one value somewhere within `value`.
fn mutate_settings(value: &mut Value, random: &mut Xoshiro256PlusPlus) {
    let others = json!([
        null,
        true,
        false,
        -1,
        0,
        1,
        4,
        8,
        16,
        32,
        96,
        1e9,
        "",
        "group",
        "channel",
        "tensor",
        "int",
        "float",
        "re:(",
        "gptq",
        "awq",
        "gptq_v2",
        "int-quantized",
        "pack-quantized",
        "FP8",
        [],
        [1, 128],
        [7, 1e9],
        {}
    ]);
    if let Some(object) =
        value.as_object_mut().filter(|object| !object.is_empty() && random.random_bool(0.95))
    {
        let key = object.keys().nth(random.random_range(0..object.len())).unwrap().clone();
        match random.random_bool(0.1) {
            true => drop(object.remove(&key)),
            false => mutate_settings(&mut object[&key], random),
        }
        return;
    }
    *value = others[random.random_range(0..others.as_array().unwrap().len())].clone();
}

fn mutate_tensor((name, dtype, mut shape, mut data): Entry, random: &mut Xoshiro256PlusPlus) -> Vec<Entry> {
    match random.random_range(0..5) {
        0 => return vec![],
        1 => shape.reverse(),
        2 => (shape, data) = (vec![], data[..dtype.bitsize() / 8].into()),
        3 => {
            let dtypes =
                [Dtype::U8, Dtype::I8, Dtype::I32, Dtype::I64, Dtype::F8_E4M3, Dtype::F16, Dtype::F64];
            let dtype = dtypes[random.random_range(0..dtypes.len())];
            data.resize(shape.iter().product::<usize>() * dtype.bitsize() / 8, 1);
            return vec![(name, dtype, shape, data)];
        }
        _ => data.iter_mut().take(8).for_each(|byte| *byte = random.random()),
    }
    vec![(name, dtype, shape, data)]
}

/// `MOEKIT_CASES` is the number of mutations of each fixture.
#[test]
fn no_mutation_panics_and_what_loads_runs() {
    let cases = std::env::var("MOEKIT_CASES").map_or(40, |cases| cases.parse().unwrap());
    let (device, mut outcomes) = (Cpu::new(), [0; 2]);
    for (name, seed) in exports().iter().flat_map(|name| (0..cases).map(move |seed| (name, seed))) {
        println!("{name}, seed {seed}");
        let (folder, mut random) = (copy_of(name), Xoshiro256PlusPlus::seed_from_u64(seed));
        if seed % 2 == 0 {
            let (file, key) = match folder.path().join("hf_quant_config.json").exists() {
                true => ("hf_quant_config.json", "quantization"),
                false => ("config.json", "quantization_config"),
            };
            set(folder.path().join(file), |config| mutate_settings(&mut config[key], &mut random));
        } else {
            let bytes = fs::read(folder.path().join(WEIGHTS)).unwrap();
            let file = SafeTensors::deserialize(&bytes).unwrap();
            let mut names = file.names();
            names.sort();
            let chosen = names[random.random_range(0..names.len())];
            change_tensor(folder.path(), chosen, |entry| {
                mutate_tensor(entry, &mut Xoshiro256PlusPlus::seed_from_u64(!seed))
            });
        }
        let _ = Checkpoint::open(folder.path()).map(|checkpoint| estimate_memory(&checkpoint));
        let loaded = first_layer(&device, folder.path(), None);
        if let Ok(layer) = &loaded {
            let x = moekit::Tensor::zeros(&device, DType::F32, &[2, layer.experts().hidden()]).unwrap();
            layer.forward(&x).unwrap();
        }
        outcomes[usize::from(loaded.is_ok())] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 0), "{outcomes:?}");
}
