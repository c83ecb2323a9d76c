//! `moekit inspect`: what a checkpoint holds, from its config and its headers.

use std::io::Write;

use moekit::contract::GateRule;
use moekit::models::internal::{Downloads, Estimate, estimate_memory, moe_layers_in_words, printable};
use moekit::models::{Checkpoint, Part, Summary};

use crate::model::Model;
use crate::options::InspectOptions;
use crate::{Result, report};

pub fn inspect(options: &InspectOptions, out: &mut impl Write) -> Result {
    let model = Model::open(&options.model, Downloads::Settings)?;
    let checkpoint = &model.checkpoint;
    let summary = checkpoint.summary();
    let Summary { model_type, layers, moe_layers, hidden, width, experts, gate, shared_width, .. } = summary;
    writeln!(out, "model    {}\nfamily   {model_type}", model.name())?;
    writeln!(
        out,
        "layers   {layers}, of which {} are MoE: {}",
        moe_layers.len(),
        moe_layers_in_words(summary)
    )?;
    let shared =
        shared_width.map(|width| format!(", and a shared expert of width {width}")).unwrap_or_default();
    let latent = summary.latent.map(|latent| format!(", latent {latent}")).unwrap_or_default();
    writeln!(
        out,
        "shape    hidden {hidden}{latent}, width {width}, {experts} experts, top {}{shared}",
        gate.top_k()
    )?;
    writeln!(out, "router   {}", rule_in_words(gate.rule(*experts)?))?;
    if !summary.token_id_layers.is_empty() {
        let mut own = summary.clone();
        own.moe_layers.clone_from(&summary.token_id_layers);
        writeln!(out, "         by token id in the layers {}", moe_layers_in_words(&own))?;
    }
    if let Some(rest) = summary.outside_block {
        writeln!(out, "outside  {rest}")?;
    }

    // Layers that are stored alike are shown once.
    let mut kinds: Vec<(Vec<Part>, Vec<usize>)> = Vec::new();
    let mut refused = Vec::new();
    for &layer in moe_layers {
        let parts = match checkpoint.parts(layer) {
            Err(error) if model.may_lack_weights() => return estimate(checkpoint, &error, out),
            Err(error) => {
                refused.push((layer, error));
                continue;
            }
            Ok(parts) => parts,
        };
        match kinds.iter_mut().find(|(known, _)| *known == parts) {
            Some((_, layers)) => layers.push(layer),
            None => kinds.push((parts, vec![layer])),
        }
    }
    if kinds.is_empty() && !refused.is_empty() {
        return Err(refused.swap_remove(0).1.into());
    }
    let bytes_of = |parts: &[Part]| parts.iter().map(|part| part.bytes as f64).sum::<f64>();
    let total = kinds.iter().map(|(parts, layers)| bytes_of(parts) * layers.len() as f64).sum();
    writeln!(
        out,
        "memory   {} for all the MoE blocks{}",
        report::bytes(total),
        if refused.is_empty() { "" } else { " that can be loaded" }
    )?;
    for (parts, layers) in kinds {
        let mut own = summary.clone();
        own.moe_layers = layers;
        writeln!(out, "\nlayers {}: {} each", moe_layers_in_words(&own), report::bytes(bytes_of(&parts)))?;
        let longest = parts.iter().map(|part| part.format.len()).fold(6, usize::max);
        let names = parts.iter().map(|part| part.name.len()).fold(15, usize::max);
        for Part { name, shape, format, bytes, .. } in parts {
            writeln!(
                out,
                "  {name:names$} {:22} {format:longest$} {:>10}",
                format!("{shape:?}"),
                report::bytes(bytes as f64)
            )?;
        }
    }
    Ok(refused
        .iter()
        .try_for_each(|(layer, cause)| writeln!(out, "\nlayer {layer} cannot be loaded: {cause}"))?)
}

fn rule_in_words(rule: GateRule) -> String {
    let steps = [
        Some(format!("{:?}", rule.score).to_lowercase()),
        rule.groups.map(|groups| format!("the best {} of {} groups", groups.keep, groups.count)),
        rule.renormalize.then(|| "renormalised".into()),
        (rule.scale != 1.0).then(|| format!("times {}", rule.scale)),
    ];
    steps.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// For a model whose weights are not here. They are not worth downloading for their headers.
fn estimate(checkpoint: &Checkpoint, reason: &moekit::Error, out: &mut impl Write) -> Result {
    match estimate_memory(checkpoint) {
        Ok(Estimate { bytes, formats }) => writeln!(
            out,
            "memory   about {} for all the MoE blocks, in {}, by config.json alone",
            report::bytes(bytes),
            printable(Vec::from_iter(formats).join(" and "))
        )?,
        Err(cause) => writeln!(out, "memory   unknown: {}", printable(cause))?,
    }
    Ok(writeln!(out, "tensors  not shown: {}", printable(reason))?)
}
