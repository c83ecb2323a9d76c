//! What differs between model families. A family is one record of plain data, which both containers read.

mod custom;
mod extras;
pub(crate) mod naming;
mod records;
mod rules;
#[cfg(test)]
mod table;

pub use custom::CustomFamily;
pub(crate) use custom::Renames;
pub(crate) use extras::{Clamp, Extras, Limits};
use naming::Naming;
pub(crate) use rules::{
    ActivationRule, Groups, Mixing, MoeLayers, Router, Score, Setting, SharedExpert, SharedWidth,
};

#[derive(Clone, Copy)]
pub(crate) struct Family {
    /// The `model_type` of its `config.json`.
    pub model_type: &'static str,
    /// Other values of `model_type` with the same block, such as that of the language model in a model with images.
    pub aliases: &'static [&'static str],
    /// How llama.cpp stores the family, if it does.
    pub gguf: Option<GgufFamily>,
    /// The ways in which its tensors are named in safetensors. That of published checkpoints comes first.
    pub namings: &'static [Naming],
    /// Pairs of a key's usual name and the family's own, which wins if a config has both. Dots lead into objects.
    pub spellings: &'static [(&'static str, &'static str)],
    /// Keys that would change the result in a way that we do not apply, each with the JSON values that do not.
    pub neutral_values: &'static [(&'static str, &'static [&'static str])],
    /// The config's key for the intermediate size of a routed expert.
    pub width_key: &'static str,
    pub moe_layers: MoeLayers,
    pub router: Router,
    pub activation: ActivationRule,
    pub has_expert_biases: bool,
    pub shared_expert: Option<SharedExpert>,
    /// Whether routing weights scale the experts' inputs rather than their outputs.
    pub weighs_inputs: bool,
    /// The most tokens of one sequence that an expert takes.
    pub sequence_capacity: Option<Setting<usize>>,
    pub extras: Extras,
    /// A later family that kept this one's `model_type`, and a key that only its configs set.
    pub successor: Option<(&'static str, &'static Family)>,
    /// See [`Summary::outside_block`](crate::Summary::outside_block).
    pub outside_block: Option<&'static str>,
}

#[derive(Clone, Copy)]
pub(crate) struct GgufFamily {
    /// Its `general.architecture`. Families that share one are told apart by their score and their shared expert,
    /// and otherwise the first stands for them all.
    pub architecture: &'static str,
    /// Whether routing weights are renormalised. A key here is GGUF's, with llama.cpp's default.
    pub renormalize: Setting<bool>,
    /// The score of a file that names none, where the family has two.
    pub default_score: Option<Score>,
    pub namings: &'static [Naming],
}

impl GgufFamily {
    const fn new(architecture: &'static str, renormalize: Setting<bool>) -> Self {
        Self { architecture, renormalize, default_score: None, namings: &naming::GGUF }
    }
}

impl Family {
    pub fn all() -> impl Iterator<Item = &'static Self> + Clone {
        records::KINSHIPS.iter().copied().flatten()
    }

    /// The family with this `model_type`, or else the rest of a message that quotes it.
    pub fn find(model_type: &str) -> Result<&'static Self, String> {
        let found = Self::all().find(|family| family.names().any(|name| name == model_type));
        let whole_model = model_type.strip_suffix("_text").unwrap_or(model_type);
        found.ok_or_else(|| {
            match records::UNSUPPORTED.iter().find(|(names, _)| names.contains(&whole_model)) {
                Some((_, cause)) => format!("{model_type:?}, which is not supported: {cause}"),
                None => unknown_name(model_type, Self::all().flat_map(Self::names)),
            }
        })
    }

    fn names(&self) -> impl Iterator<Item = &'static str> {
        std::iter::once(self.model_type).chain(self.aliases.iter().copied())
    }

    /// What a record takes over from the one that it follows: all but the names under which that one is known.
    const fn unnamed(self) -> Self {
        Self { model_type: "", aliases: &[], gguf: None, successor: None, ..self }
    }
}

/// For a message: `name`, and the few of the `known` names that are most like it.
pub(crate) fn unknown_name(name: &str, known: impl Iterator<Item = &'static str>) -> String {
    // A file may hold a name of any length, and each comparison takes time in proportion.
    let start = name.chars().take(64).collect::<String>().to_lowercase();
    let mut nearest: Vec<_> = known.map(|known| (strsim::jaro_winkler(&start, known), known)).collect();
    nearest.sort_by(|first, second| second.0.total_cmp(&first.0).then(first.1.cmp(second.1)));
    nearest.dedup();
    let nearest: Vec<_> = nearest.iter().take(3).map(|&(_, known)| known).collect();
    format!("{name:?}, which moekit does not know; the nearest names are {}", nearest.join(", "))
}
