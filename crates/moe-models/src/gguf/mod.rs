//! A GGUF checkpoint: its files, and its keys as those of `config.json`.

mod header;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use moe_core::Result;
use serde_json::{Value, json};

use crate::config::{Config, MAX_LAYERS};
use crate::naming::GGUF;
use crate::settings::Settings;
use crate::stored::{Stored, Tensors, missing};
use crate::{file_error, unsupported};
use header::Header;

/// Each with its family. `deepseek2` is DeepSeek-V3 too.
const ARCHITECTURES: [(&str, &str); 9] = [
    ("llama", "mixtral"),
    ("granitemoe", "granitemoe"),
    ("olmoe", "olmoe"),
    ("qwen2moe", "qwen2_moe"),
    ("qwen3moe", "qwen3_moe"),
    ("deepseek2", "deepseek_v2"),
    ("glm4moe", "glm4_moe"),
    ("gpt-oss", "gpt_oss"),
    ("llama4", "llama4_text"),
];

pub(crate) struct Gguf {
    pub path: PathBuf,
    tensors: HashMap<String, Stored>,
}

impl Gguf {
    pub fn open(path: &Path) -> Result<(Self, Config)> {
        let own = Header::read(path)?;
        let settings = Settings { path: path.into(), values: own.values };
        let (settings, tensors) = match settings.count("split.count")? {
            Some(count @ 2..) => read_splits(path, count)?,
            _ => (settings, own.tensors),
        };
        let gguf = Self {
            path: path.into(),
            tensors: tensors.into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect(),
        };
        let config = gguf.config(&settings)?;
        Ok((gguf, config))
    }

    /// Which layers have experts, and how wide those are, is read off the tensors: older files lack the keys.
    fn config(&self, settings: &Settings) -> Result<Config> {
        let architecture = settings.text("general.architecture")?.unwrap_or_default();
        let Some(&(_, mut model_type)) = ARCHITECTURES.iter().find(|(name, _)| *name == architecture) else {
            let known = ARCHITECTURES.map(|(name, _)| name).join(", ");
            return Err(unsupported(
                &self.path,
                format!("`general.architecture` is {architecture:?}; supported are {known}"),
            ));
        };
        let key = |name: &str| format!("{architecture}.{name}");
        let (size, count) = (|name| settings.size(&[&key(name)]), |name| settings.count(&key(name)));
        let tensor = |layer: usize, name: &str| self.tensors.get(&format!("blk.{layer}.{name}"));
        // Layers that only predict further tokens come last.
        let layers = size("block_count")?.saturating_sub(count("nextn_predict_layers")?.unwrap_or(0));
        let moe_layers: Vec<_> = (0..layers.min(MAX_LAYERS))
            .filter(|&layer| tensor(layer, "ffn_gate_inp.weight").is_some())
            .collect();
        let first = *moe_layers.first().ok_or_else(|| {
            file_error(&self.path, "it has no MoE layer: no block has `ffn_gate_inp.weight`")
        })?;
        let inputs_of = |name| tensor(first, name).and_then(|down| down.shape.last().copied());
        let width = inputs_of("ffn_down_exps.weight").or(inputs_of("ffn_down.0.weight"));
        let width = width.ok_or_else(|| missing(&self.path, &format!("blk.{first}.ffn_down_exps.weight")))?;
        let shared_width = inputs_of("ffn_down_shexp.weight");

        let (has_selection_bias, groups) =
            (tensor(first, "exp_probs_b.bias").is_some(), count("expert_group_count")?.unwrap_or(1));
        let scoring = match count("expert_gating_func")? {
            None | Some(0) => has_selection_bias.then_some("sigmoid"),
            Some(1) => Some("softmax"),
            Some(2) => Some("sigmoid"),
            _ => return Err(settings.wrong(&key("expert_gating_func"), "1 for a softmax or 2 for a sigmoid")),
        };
        if model_type == "deepseek_v2" && scoring == Some("sigmoid") {
            model_type = "deepseek_v3";
        }
        let renormalizes = settings.flag(&key("expert_weights_norm"), model_type == "qwen3_moe")?;
        let Value::Object(values) = json!({
            "model_type": model_type,
            "num_hidden_layers": layers,
            "hidden_size": size("embedding_length")?,
            "num_experts": size("expert_count")?,
            "num_experts_per_tok": size("expert_used_count")?,
            "intermediate_size": width,
            "moe_intermediate_size": width,
            "shared_expert_intermediate_size": shared_width.unwrap_or(width),
            "n_shared_experts": count("expert_shared_count")?.or(shared_width.map(|shared| shared / width.max(1))),
            "scoring_func": scoring,
            "norm_topk_prob": renormalizes,
            "expert_weights_norm": renormalizes,
            "routed_scaling_factor": settings.get(&key("expert_weights_scale")).filter(|&scale| *scale != 0.0).unwrap_or(&json!(1)),
            "topk_method": "group_limited_greedy",
            "n_group": groups,
            "topk_group": if groups > 1 { size("expert_group_used_count")? } else { 1 },
        }) else {
            unreachable!("braces make an object")
        };
        let mut config = Config::new(&Settings { path: self.path.clone(), values })?;
        (config.summary.moe_layers, config.namings) = (moe_layers, &GGUF);
        config.has_selection_bias &= has_selection_bias;
        Ok(config)
    }
}

/// The keys of the first file, and the tensors of all.
fn read_splits(any: &Path, count: usize) -> Result<(Settings, Vec<Stored>)> {
    let (name, end) = (any.file_name().unwrap_or_default().to_string_lossy(), format!("-of-{count:05}.gguf"));
    let stem = name.strip_suffix(&end).and_then(|rest| rest.rsplit_once('-'));
    let (stem, _) = stem.ok_or_else(|| {
        file_error(any, format!("it is one of {count} files, so its name must end like -00001{end}"))
    })?;
    let path_of = |number: usize| any.with_file_name(format!("{stem}-{number:05}{end}"));
    let Header { values, mut tensors } = Header::read(&path_of(1))?;
    for number in 2..=count {
        tensors.extend(Header::read(&path_of(number))?.tensors);
    }
    Ok((Settings { path: path_of(1), values }, tensors))
}

impl Tensors for &Gguf {
    fn names(&self) -> Vec<String> {
        self.tensors.keys().cloned().collect()
    }

    fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    fn get(&mut self, name: &str) -> Result<Stored> {
        self.tensors.get(name).cloned().ok_or_else(|| missing(&self.path, name))
    }
}
