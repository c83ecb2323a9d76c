//! How each exporter spells its settings.

use moe_core::Result;
use serde_json::Value;

use super::Quantization;
use super::modules::Exclusion;
use crate::container::Metadata;
use crate::quant::Scheme;
use crate::quant::fp4::Fp4Layout;
use crate::quant::fp8::{Fp8Scheme, ScaleBlock};
use crate::quant::integer::{Group, IntegerLayout, IntegerScheme};

pub(super) const MODELOPT: &str = "modelopt";
pub(super) const EXPERT_DTYPE: &str = "expert_dtype";

type Reader = fn(&Metadata) -> Result<Quantization>;

/// Each value of `quant_method`.
pub(super) const EXPORTERS: &[(&str, Reader)] = &[
    ("awq", awq),
    ("compressed-tensors", compressed_tensors),
    ("fbgemm_fp8", |config| Ok(as_transformers(config, fp8_by(ScaleBlock::Channel)))),
    ("fp8", |config| fine_grained(config, None)),
    ("gptq", gptq),
    (MODELOPT, modelopt),
    ("mxfp4", |config| Ok(as_transformers(config, Scheme::Fp4(Fp4Layout::GptOss)))),
    ("mxfp8", |config| fine_grained(config, Some(ScaleBlock::MICROSCALED))),
    ("quark", quark),
];

/// One scheme for all but the modules that have a listed part in their names.
fn as_transformers(config: &Metadata, scheme: Scheme) -> Quantization {
    Quantization::all(scheme).excluding(config, "modules_to_not_convert", Exclusion::part_of_name)
}

fn fp8_by(block: ScaleBlock) -> Scheme {
    Scheme::Fp8(Fp8Scheme { suffix: "_scale", block: Some(block) })
}

/// A scheme that we do not have, with the values of the `keys` that say so.
fn unknown(config: &Metadata, keys: &[&str]) -> Scheme {
    let shown = keys.iter().filter_map(|key| Some(format!("`{key}` {}", config.values.get(*key)?)));
    Scheme::Unknown(format!("{} is not supported", shown.collect::<Vec<_>>().join(" with ")))
}

/// transformers' own FP8, and AutoFP8's. The `usual` block is for a config that gives none.
fn fine_grained(config: &Metadata, usual: Option<ScaleBlock>) -> Result<Quantization> {
    const KEY: &str = "weight_block_size";
    let block = if config.is_null(KEY) { Some(ScaleBlock::Matrix) } else { ScaleBlock::tile(config, KEY)? };
    let scheme = Scheme::Fp8(Fp8Scheme { block: block.or(usual), ..Fp8Scheme::default() });
    let mut quantization =
        as_transformers(config, scheme).excluding(config, "ignored_layers", Exclusion::wildcard);
    let routed = match config.get_nullable(EXPERT_DTYPE)? {
        None | Some("fp8") => return Ok(quantization),
        Some("fp4") => Scheme::Fp4(Fp4Layout::DeepSeek),
        Some(_) => unknown(config, &[EXPERT_DTYPE]),
    };
    quantization.add_pattern(config, r".*\.experts\.", routed)?;
    Ok(quantization)
}

/// A group size of -1 means a whole row.
fn group(config: &Metadata, key: &str) -> Result<Group> {
    if config.values.get(key).is_some_and(|size| *size == -1) {
        return Ok(Group::Row);
    }
    config.size(key).map(Group::Columns)
}

fn gptq(config: &Metadata) -> Result<Quantization> {
    let mut quantization = as_transformers(config, gptq_scheme(config)?);
    let Some(dynamic) = config.object("dynamic")? else { return Ok(quantization) };
    let mut shared = config.clone();
    shared.values.retain(|key, _| GPTQ_KEYS.contains(&key.as_str()));
    for pattern in dynamic.values.keys() {
        if let Some(excluded) = pattern.strip_prefix("-:") {
            quantization.excluded.push(Exclusion::Regex(excluded.into()));
            continue;
        }
        let mut own = shared.clone();
        own.values.extend(dynamic.object(pattern)?.into_iter().flat_map(|overrides| overrides.values));
        quantization.add_pattern(config, pattern.trim_start_matches("+:"), gptq_scheme(&own)?)?;
    }
    Ok(quantization)
}

/// All that [`gptq_scheme`] reads.
const GPTQ_KEYS: &[&str] =
    &["bits", "group_size", "desc_act", "checkpoint_format", "format", "is_marlin_format"];

fn gptq_scheme(config: &Metadata) -> Result<Scheme> {
    let format_key = config.spelling(&["checkpoint_format", "format"]);
    let format = config.get_nullable(format_key)?.unwrap_or("gptq").to_lowercase();
    let (bits, is_marlin) = (config.size("bits")?, config.get("is_marlin_format")?.unwrap_or(false));
    let (4 | 8, "gptq" | "gptq_v2", false) = (bits, format.as_str(), is_marlin) else {
        return Ok(unknown(config, &["bits", format_key, "is_marlin_format"]));
    };
    Ok(Scheme::Integer(IntegerScheme {
        layout: IntegerLayout::Gptq { is_v1: format == "gptq" },
        bits,
        group: group(config, "group_size")?,
        // It stores them even if they are all alike.
        needs_zero_points: true,
        needs_group_indices: config.get("desc_act")?.unwrap_or(false),
    }))
}

fn awq(config: &Metadata) -> Result<Quantization> {
    let keys = [["bits", "w_bit"], ["version", "format"]].map(|spellings| config.spelling(&spellings));
    let (bits, version) = (config.size(keys[0])?, config.get_nullable(keys[1])?.unwrap_or("gemm"));
    if bits != 4 || !version.eq_ignore_ascii_case("gemm") {
        return Ok(as_transformers(config, unknown(config, &keys)));
    }
    let scheme = IntegerScheme {
        layout: IntegerLayout::Awq,
        bits,
        group: group(config, config.spelling(&["group_size", "q_group_size"]))?,
        needs_zero_points: config.get("zero_point")?.unwrap_or(true),
        needs_group_indices: false,
    };
    Ok(as_transformers(config, Scheme::Integer(scheme)))
}

fn compressed_tensors(config: &Metadata) -> Result<Quantization> {
    refuse_transforms_of_activations(config)?;
    let read = |entry: &str| match entry.strip_prefix("re:") {
        Some(pattern) => Exclusion::Regex(pattern.into()),
        None => Exclusion::wildcard(entry),
    };
    let mut quantization = Quantization::default().excluding(config, "ignore", read);
    let Some(groups) = config.object("config_groups")? else { return Ok(quantization) };
    let mut targets = Vec::new();
    for name in groups.values.keys() {
        let Some(group) = groups.object(name)? else { continue };
        let Some(mut weights) = group.object("weights")? else { continue };
        let format = group.get_nullable::<&str>("format")?.or(config.get_nullable("format")?);
        weights.values.insert("format".into(), format.into());
        let scheme = compressed_tensors_scheme(&weights)?;
        let own = group.get::<Vec<&str>>("targets")?.unwrap_or_default();
        targets.extend(own.into_iter().map(|target| (target.to_string(), scheme.clone())));
    }
    // The library tries names, then patterns in alphabetical order, and then classes.
    targets.sort_by(|(first, _), (second, _)| first.cmp(second));
    for (target, scheme) in targets {
        match target.strip_prefix("re:") {
            Some(pattern) => quantization.add_pattern(config, pattern, scheme)?,
            None if target == "Linear" => quantization.otherwise = Some(scheme),
            None => quantization.add_module(&target, scheme),
        }
    }
    Ok(quantization)
}

/// A rotation that is folded into the weights needs nothing from us, but one of a module's input or output would.
fn refuse_transforms_of_activations(config: &Metadata) -> Result<()> {
    const KEY: &str = "transform_config";
    let groups = config.values.get(KEY).and_then(|transforms| transforms["config_groups"].as_object());
    let groups = groups.into_iter().flat_map(|groups| groups.values());
    let mut uses = groups.filter_map(|group| group["apply"].as_array()).flatten();
    match uses.any(|place| place["location"] == "input" || place["location"] == "output") {
        true => Err(config.unapplied(KEY)),
        false => Ok(()),
    }
}

fn compressed_tensors_scheme(weights: &Metadata) -> Result<Scheme> {
    let unknown = || Ok(unknown(weights, &["format", "type", "num_bits", "strategy", "group_size"]));
    let (bits, size) = (weights.get::<usize>("num_bits")?.unwrap_or(8), weights.values.get("group_size"));
    let implied = match size.and_then(Value::as_i64) {
        None => "tensor",
        Some(-1) => "channel",
        Some(_) => "group",
    };
    let strategy = weights.get_nullable("strategy")?.unwrap_or(implied);
    let format = weights.get_nullable("format")?.unwrap_or_default();
    let layout = match (format, weights.get("type")?.unwrap_or("int"), bits) {
        ("nvfp4-pack-quantized", "float", 4) if size == Some(&16.into()) => {
            return Ok(Scheme::Fp4(Fp4Layout::CompressedNvfp4));
        }
        ("mxfp4-pack-quantized", "float", 4) if size == Some(&32.into()) => {
            return Ok(Scheme::Fp4(Fp4Layout::CompressedMxfp4));
        }
        ("float-quantized" | "naive-quantized" | "mxfp8-quantized", "float", 8) => {
            let block = match strategy {
                "tensor" => Some(ScaleBlock::Matrix),
                "channel" => Some(ScaleBlock::Channel),
                "group" => Some(ScaleBlock::Tile { rows: 1, columns: weights.size("group_size")? }),
                "block" => ScaleBlock::tile(weights, "block_structure")?,
                _ => None,
            };
            return block.map(fp8_by).map_or_else(unknown, Ok);
        }
        ("pack-quantized", "int", 4 | 8) => IntegerLayout::PackedRows,
        ("int-quantized" | "naive-quantized", "int", 4 | 8) => IntegerLayout::SignedBytes,
        _ => return unknown(),
    };
    let group = match strategy {
        "tensor" => Group::Matrix,
        "channel" => Group::Row,
        "group" => group(weights, "group_size")?,
        _ => return unknown(),
    };
    let order = weights.values.get("actorder");
    Ok(Scheme::Integer(IntegerScheme {
        layout,
        bits,
        group,
        needs_zero_points: !weights.get("symmetric")?.unwrap_or(true),
        needs_group_indices: order.is_some_and(|order| *order == "group" || *order == true),
    }))
}

fn modelopt(config: &Metadata) -> Result<Quantization> {
    const MIXED: &str = "MIXED_PRECISION";
    let quantization = match config.get_nullable("quant_algo")? {
        // Only the attention's cache is quantised.
        None => Quantization::default(),
        // The modules that it did not touch are still in FP8, even those that it lists as ignored.
        Some(MIXED) if config.values.get("quant_method").is_some_and(|method| *method == "fp8") => {
            return with_quantized_layers(fine_grained(config, None)?, config);
        }
        Some(MIXED) => with_quantized_layers(Quantization::default(), config)?,
        Some(_) => Quantization::all(modelopt_scheme(config)?),
    };
    Ok(quantization.excluding(config, "ignore", Exclusion::wildcard).excluding(
        config,
        "exclude_modules",
        Exclusion::wildcard,
    ))
}

/// Adds the schemes that modelopt's mixed precision lists for single modules.
fn with_quantized_layers(mut quantization: Quantization, config: &Metadata) -> Result<Quantization> {
    const KEY: &str = "quantized_layers";
    let layers = config.object(KEY)?.ok_or_else(|| config.wrong(KEY, "an object"))?;
    for name in layers.values.keys() {
        if let Some(layer) = layers.object(name)? {
            quantization.add_module(name, modelopt_scheme(&layer)?);
        }
    }
    Ok(quantization)
}

fn modelopt_scheme(config: &Metadata) -> Result<Scheme> {
    Ok(match (config.get("quant_algo")?.unwrap_or_default(), config.get_nullable::<usize>("group_size")?) {
        ("FP8", _) => fp8_by(ScaleBlock::Matrix),
        ("FP8_PER_CHANNEL_PER_TOKEN", _) => fp8_by(ScaleBlock::Channel),
        ("FP8_PB_WO", None | Some(128)) => fp8_by(ScaleBlock::SQUARE),
        ("MXFP8", None | Some(32)) => fp8_by(ScaleBlock::MICROSCALED),
        ("NVFP4" | "W4A16_NVFP4", None | Some(16)) => Scheme::Fp4(Fp4Layout::ModeloptNvfp4),
        _ => unknown(config, &["quant_algo", "group_size"]),
    })
}

fn quark(config: &Metadata) -> Result<Quantization> {
    let mut quantization = Quantization::default().excluding(config, "exclude", Exclusion::wildcard);
    let by_class = config.object("layer_type_quant_config")?;
    let linear = by_class.map(|classes| classes.object("Linear")).transpose()?.flatten();
    if let Some(module) = linear.or(config.object("global_quant_config")?) {
        quantization.otherwise = quark_scheme(&module)?;
    }
    if let Some(layers) = config.object("layer_quant_config")? {
        for pattern in layers.values.keys() {
            let regex = format!(r"{}(\.|$)", regex::escape(pattern).replace(r"\*", ".*"));
            match layers.object(pattern)?.as_ref().map(quark_scheme).transpose()?.flatten() {
                Some(scheme) => quantization.add_pattern(config, &regex, scheme)?,
                None => quantization.excluded.push(Exclusion::wildcard(pattern)),
            }
        }
    }
    Ok(quantization)
}

fn quark_scheme(module: &Metadata) -> Result<Option<Scheme>> {
    // A list is a quantisation in several stages.
    if module.values.get("weight").is_some_and(Value::is_array) {
        return Ok(Some(unknown(module, &["weight"])));
    }
    let Some(weight) = module.object("weight")? else { return Ok(None) };
    let block = match (weight.get("dtype")?, weight.get_nullable("qscheme")?) {
        (Some("fp8_e4m3"), Some("per_tensor")) => Some(ScaleBlock::Matrix),
        (Some("fp8_e4m3"), Some("per_channel")) if weight.values.get("ch_axis") == Some(&0.into()) => {
            Some(ScaleBlock::Channel)
        }
        (Some("fp8_e4m3"), Some("per_block")) => ScaleBlock::tile(&weight, "block_size")?,
        _ => None,
    };
    Ok(Some(block.map_or_else(|| unknown(&weight, &["dtype", "qscheme", "ch_axis"]), fp8_by)))
}
