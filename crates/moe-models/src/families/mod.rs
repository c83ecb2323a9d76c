//! What differs between model families. A family is one record of plain data, which both containers read.

pub(crate) mod naming;
mod records;

use moe_core::{Activation, Gate, GroupScore};

use naming::Naming;
pub(crate) use records::FAMILIES;

pub(crate) struct Family {
    /// The `model_type` of its `config.json`.
    pub model_type: &'static str,
    /// Other values of `model_type` with the same block, such as that of a version with images.
    pub aliases: &'static [&'static str],
    /// How llama.cpp stores the family, if it does.
    pub gguf: Option<GgufFamily>,
    /// The ways in which its tensors are named in safetensors.
    pub namings: &'static [Naming],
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
}

/// A value that a family fixes, or lets each checkpoint choose.
#[derive(Clone, Copy)]
pub(crate) enum Setting<T> {
    Fixed(T),
    /// A key of `config.json`, and transformers' default for it. GGUF has keys and defaults of its own.
    Key(&'static str, T),
}

pub(crate) struct GgufFamily {
    /// Its `general.architecture`. Families that share one are told apart by their router's score.
    pub architecture: &'static str,
    /// Whether routing weights are renormalised. A key here is GGUF's, with llama.cpp's default.
    pub renormalize: Setting<bool>,
}

/// Which layers have an MoE block.
pub(crate) enum MoeLayers {
    All,
    /// All but so many dense layers at the start.
    AfterDense(Setting<usize>),
    /// The last of every `step` layers, without those that the key `except` lists.
    EveryExcept {
        step: Setting<usize>,
        except: &'static str,
    },
    /// Those that the key `list` names, or without it the last of every `step` layers.
    ListedOrEvery {
        list: &'static str,
        step: Setting<usize>,
    },
    /// The second of every so many layers. The key `step` says how many, or else `count` are spread evenly.
    SecondOfEvery {
        step: &'static str,
        count: Setting<usize>,
    },
}

pub(crate) struct Router {
    pub score: Score,
    /// A key with which a config may name the score. transformers ignores it, but a model that names another
    /// score was trained with that one, so it is refused.
    pub score_key: Option<&'static str>,
    /// The experts for each token, if no config says.
    pub fixed_top_k: Option<usize>,
    /// Whether the chosen weights are divided by their sum.
    pub renormalize: Setting<bool>,
    pub scale: Setting<f32>,
    pub groups: Option<Groups>,
    /// Whether the logits have a bias.
    pub has_bias: Setting<bool>,
    /// Whether a bias is added to the scores to choose the experts, but not to weigh them.
    pub has_selection_bias: bool,
}

/// How a logit becomes a score.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Score {
    Softmax,
    Sigmoid,
}

/// Routing that chooses among the best `topk_group` of `n_group` groups of experts.
#[derive(Clone, Copy)]
pub(crate) enum Groups {
    /// With transformers' defaults for the two keys.
    Always { score: GroupScore, count: usize, keep: usize },
    /// Only if the key `method` is `on` rather than its default, `off`. The two keys then have no default.
    ByMethod { score: GroupScore, method: &'static str, on: &'static str, off: &'static str },
}

pub(crate) enum ActivationRule {
    /// The config names one of `choices` under `key`. The first is the default, and is what GGUF files use.
    Named {
        key: &'static str,
        choices: &'static [(&'static str, Activation)],
    },
    ClampedSwiGlu {
        limit: Setting<f32>,
        alpha: Setting<f32>,
    },
}

pub(crate) struct SharedExpert {
    pub width: SharedWidth,
    /// Whether a sigmoid of the token scales its output.
    pub has_gate: bool,
}

pub(crate) enum SharedWidth {
    /// The value of this key.
    Key(&'static str),
    /// So many times the width of a routed expert. With 0 there is no shared expert.
    Experts(Setting<usize>),
}

impl<T: Copy> Setting<T> {
    /// The value where no key is given.
    pub fn default(self) -> T {
        let (Self::Fixed(value) | Self::Key(_, value)) = self;
        value
    }

    pub fn key(self) -> Option<&'static str> {
        match self {
            Self::Fixed(_) => None,
            Self::Key(key, _) => Some(key),
        }
    }
}

impl Score {
    /// As a config spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Softmax => "softmax",
            Self::Sigmoid => "sigmoid",
        }
    }
}

impl Router {
    /// Its rule without groups, given the values that a container has read.
    pub fn gate(&self, top_k: usize, renormalize: bool, scale: f32) -> Gate {
        let gate = match self.score {
            Score::Softmax => Gate::softmax(top_k),
            Score::Sigmoid => Gate::sigmoid(top_k),
        };
        if renormalize { gate.renormalize() } else { gate }.scale(scale)
    }
}

impl Groups {
    /// `gate`, limited to the best `keep` of `count` groups if that leaves any out.
    pub fn limit(self, gate: Gate, count: usize, keep: usize) -> Gate {
        let (Self::Always { score, .. } | Self::ByMethod { score, .. }) = self;
        if count > 1 && keep != count { gate.groups(count, keep, score) } else { gate }
    }
}

impl ActivationRule {
    /// The activation where no key is given.
    pub fn default(&self) -> Activation {
        match *self {
            Self::Named { choices, .. } => choices[0].1,
            Self::ClampedSwiGlu { limit, alpha } => {
                Activation::ClampedSwiGlu { limit: limit.default(), alpha: alpha.default() }
            }
        }
    }
}
