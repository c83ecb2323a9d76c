//! The tables of families in docs/models.md, and checks of the records as a whole.

use std::collections::HashSet;
use std::path::Path;

use moe_core::Activation;

use super::records::UNSUPPORTED;
use super::{ActivationRule, Family, Mixing, Router, Setting, SharedWidth};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const START: &str = "<!-- The tables from here on are generated from the records: see extending.md. -->\n";
const END: &str = "<!-- The generated tables end here. -->\n";

fn list<T: AsRef<str>>(items: impl IntoIterator<Item = Option<T>>) -> String {
    let items: Vec<_> = items.into_iter().flatten().collect();
    Vec::from_iter(items.iter().map(T::as_ref)).join(", ")
}

fn quoted<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    list(names.into_iter().map(|name| Some(format!("`{name}`"))))
}

/// `words` if the family always has the feature, and with a mark if its config decides.
fn feature(words: &str, setting: Setting<bool>) -> Option<String> {
    setting.key().map(|_| format!("{words}?")).or(setting.default().then(|| words.into()))
}

fn routing(router: &Router) -> String {
    let own = list([
        Some(router.score.name().into()),
        router.fixed_top_k.map(|top_k| format!("top-{top_k}")),
        feature("logit bias", router.has_bias),
        feature("selection bias", router.has_selection_bias),
        router.groups.map(|_| "groups?".into()),
        feature("renormalised", router.renormalize),
        router.scale.key().map(|_| "scaled?".into()),
    ]);
    router.alternative.map_or(own.clone(), |other| format!("{own}; or {}", routing(other)))
}

fn experts(family: &Family) -> String {
    let activation = match (family.activation, family.activation.default()) {
        (ActivationRule::ClampedSwiGlu { .. }, _) => Some("clamped SwiGLU".into()),
        (ActivationRule::SwiGluWith(clamp), _) => {
            Some(if clamp.follows_silu { "clamp after SiLU?" } else { "clamp before SiLU" }.into())
        }
        (ActivationRule::SoftCappedSwiGlu(_), _) => Some("soft caps".into()),
        (_, Activation::SwiGlu) => None,
        (_, other) => Some(format!("`{other:?}`")),
    };
    let shared = family.shared_expert.map(|shared| {
        let kind = match shared.mixing {
            Mixing::Sum => "shared",
            Mixing::Gated => "gated shared",
            Mixing::SumOrAverage(_) => "summed or averaged shared",
        };
        let is_optional = matches!(shared.width, SharedWidth::Optional(count) | SharedWidth::Experts(count) if count.key().is_some());
        format!("{kind} expert{}", if is_optional { "?" } else { "" })
    });
    list([
        activation,
        family.has_expert_biases.then(|| "biases".into()),
        family.namings[0].output_bias.map(|_| "output bias".into()),
        family.weighs_inputs.then(|| "weighted inputs".into()),
        family.sequence_capacity.map(|_| "capacity".into()),
        family.extras.latent_key.map(|_| "latent?".into()),
        family.extras.norms.first().and_then(|&(_, setting)| feature("norms", setting)),
        family.extras.has_expert_scales.then(|| "scales".into()),
        family.extras.token_id_layers.map(|_| "chosen by token id?".into()),
        shared,
    ])
}

/// A row for each distinct cause, with the families that have it.
fn rows_by_cause<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)> + Clone) -> String {
    let mut seen = HashSet::new();
    let row = |(_, cause)| {
        let names = pairs.clone().filter(|pair| pair.1 == cause).map(|pair| pair.0);
        format!("| {} | {cause} |\n", quoted(names))
    };
    pairs.clone().filter(|pair| seen.insert(pair.1)).map(row).collect()
}

fn tables() -> String {
    let mut families: Vec<_> = Family::all().collect();
    families.sort_by_key(|family| family.model_type);
    let row = |family: &&Family| {
        let names =
            quoted(family.names().filter(|name| *name == family.model_type || !name.ends_with("_text")));
        let gguf = quoted(family.gguf.map(|gguf| gguf.architecture));
        format!("| {names} | {gguf} | {} | {} |\n", routing(&family.router), experts(family))
            .replace("|  |", "| |")
    };
    let outside = families.iter().filter_map(|family| Some((family.model_type, family.outside_block?)));
    let unsupported =
        UNSUPPORTED.iter().flat_map(|&(names, cause)| names.iter().map(move |&name| (name, cause)));
    format!(
        "\n| `model_type` | GGUF architecture | Routing | Experts |\n|---|---|---|---|\n{}\n\
         ### Parts outside the block\n\n\
         In these families the MoE step has more than the block, a norm before it and a residual sum. The caller must\n\
         supply the rest. `Summary::outside_block` and `moekit inspect` say so too.\n\n\
         | `model_type` | Outside the block |\n|---|---|\n{}\n\
         ### Families that are not supported\n\n\
         | `model_type` | Why |\n|---|---|\n{}\n",
        String::from_iter(families.iter().map(row)),
        rows_by_cause(outside),
        rows_by_cause(unsupported),
    )
}

#[test]
fn the_docs_follow_the_records() {
    let path = Path::new(ROOT).join("docs/models.md");
    let docs = std::fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
    let (before, after) = (docs.split_once(START).unwrap().0, docs.split_once(END).unwrap().1);
    let expected = [before, START, &tables(), END, after].concat();
    match std::env::var_os("MOEKIT_WRITE_DOCS") {
        Some(_) => std::fs::write(path, expected).unwrap(),
        None => {
            assert!(docs == expected, "docs/models.md is out of date: run this test with MOEKIT_WRITE_DOCS=1")
        }
    }
}

#[test]
fn no_name_is_listed_twice() {
    let (mut seen, unsupported) =
        (HashSet::new(), UNSUPPORTED.iter().flat_map(|(names, _)| names.iter().copied()));
    for name in Family::all().flat_map(Family::names).chain(unsupported) {
        assert!(seen.insert(name), "{name} is in two records, or in one and in `UNSUPPORTED`");
    }
}

#[test]
fn every_family_has_a_fixture() {
    let fixtures = Path::new(ROOT).join("tests/fixtures");
    for family in Family::all() {
        let has = |kind| family.names().any(|name| fixtures.join(kind).join(name).exists());
        assert!(has("families") || has("checkpoints"), "add {} to make_families.py", family.model_type);
    }
}
