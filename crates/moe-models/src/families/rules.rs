//! The parts that a family's record is made of.

use moe_core::{Activation, Gate, GroupScore};

use super::Clamp;

/// A value that a family fixes, or lets each checkpoint choose.
#[derive(Clone, Copy)]
pub(crate) enum Setting<T> {
    Fixed(T),
    /// A key of `config.json`, and transformers' default for it. GGUF has keys and defaults of its own.
    Key(&'static str, T),
    /// The same, where `null` also stands for the default.
    NullableKey(&'static str, T),
    /// A key and its default, and then the hidden size of a published model whose default is another, and that one.
    KeyBySize(&'static str, T, (usize, T)),
}

/// Which layers have an MoE block.
#[derive(Clone, Copy)]
pub(crate) enum MoeLayers {
    All,
    /// All but so many dense layers at the start.
    AfterDense(Setting<usize>),
    /// Those that `mlp_layer_types` calls sparse, or without that key those of another rule.
    Typed(&'static MoeLayers),
    /// After so many dense layers, those that `moe_layer_freq` flags in a list, or divides if it is a number.
    ByFrequency(Setting<usize>),
    /// The last of every `step` layers, without those that the key `except` lists, or else `default` does.
    EveryExcept {
        step: Setting<usize>,
        except: &'static str,
        default: &'static [usize],
    },
    /// The last of every `step` layers, from `first` to the one that the key `last` names, where -1 is no limit.
    EveryBetween {
        step: Setting<usize>,
        first: Setting<usize>,
        last: &'static str,
    },
    /// Those that leave the remainder `offset` when divided by `period`. With one expert there are none.
    Periodic {
        period: Setting<usize>,
        offset: Setting<usize>,
    },
    /// Those that the key `list` names, or without it the last of every `step` layers.
    ListedOrEvery {
        list: &'static str,
        step: Setting<usize>,
    },
    /// Those that the key `list` names, in a list or a string. Without it, those that `moe_layer_freq` flags, or else
    /// all but so many at the start.
    Enumerated {
        list: &'static str,
        dense: Setting<usize>,
    },
    /// Each layer is one kind of block, which `layers_block_type` or `hybrid_override_pattern` gives. They also count
    /// the layers.
    BlockKinds,
    /// The second of every so many layers. The key `step` says how many, or else `count` are spread evenly.
    SecondOfEvery {
        step: &'static str,
        count: Setting<usize>,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Router {
    pub score: Score,
    /// A key with which a config may name the score. Even where transformers ignores it, a model that names another
    /// score was trained with that one, so it is refused unless `alternative` has that score.
    pub score_key: Option<&'static str>,
    pub alternative: Option<&'static Router>,
    /// The experts for each token, if no config says.
    pub fixed_top_k: Option<usize>,
    /// Whether the chosen weights are divided by their sum.
    pub renormalize: Setting<bool>,
    pub scale: Setting<f32>,
    pub groups: Option<Groups>,
    /// Whether the logits have a bias.
    pub has_bias: Setting<bool>,
    /// Whether a bias is added to the scores to choose the experts, but not to weigh them.
    pub has_selection_bias: Setting<bool>,
}

/// How a logit becomes a score.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Score {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

/// Routing that chooses among the best `topk_group` of `n_group` groups of experts.
#[derive(Clone, Copy)]
pub(crate) enum Groups {
    /// With transformers' defaults for the two keys.
    Always { score: GroupScore, count: usize, keep: usize },
    /// Only if the two keys are there, and not `null`.
    Optional { score: GroupScore },
    /// Only if the key `method` is `on` rather than its default, `off`. The two keys then have no default.
    ByMethod { score: GroupScore, method: &'static str, on: &'static str, off: &'static str },
}

#[derive(Clone, Copy)]
pub(crate) enum ActivationRule {
    Fixed(Activation),
    /// The config names one of `choices` under `key`. The first is the default, and is what GGUF files use.
    Named {
        key: &'static str,
        choices: &'static [(&'static str, Activation)],
    },
    ClampedSwiGlu {
        limit: Setting<f32>,
        alpha: Setting<f32>,
    },
    /// A SwiGLU, with a clamp in those layers that have a limit.
    SwiGluWith(Clamp),
    /// With the caps of the gate and of the up value.
    SoftCappedSwiGlu([Setting<f32>; 2]),
}

#[derive(Clone, Copy)]
pub(crate) struct SharedExpert {
    pub width: SharedWidth,
    pub mixing: Mixing,
}

/// How the shared expert's output joins that of the routed experts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mixing {
    Sum,
    /// A sigmoid of the token scales it first.
    Gated,
    /// This key says `sum` or `average`, which is the default.
    SumOrAverage(&'static str),
}

#[derive(Clone, Copy)]
pub(crate) enum SharedWidth {
    /// The value of this key.
    Key(&'static str),
    /// So many times the width of a routed expert. With 0 there is no shared expert.
    Experts(Setting<usize>),
    /// So many times the value of this key.
    Times(Setting<usize>, &'static str),
    /// With 0 there is no shared expert.
    Optional(Setting<usize>),
}

impl<T: Copy> Setting<T> {
    /// The value where no key is given.
    pub fn default(self) -> T {
        let (Self::Fixed(value)
        | Self::Key(_, value)
        | Self::NullableKey(_, value)
        | Self::KeyBySize(_, value, _)) = self;
        value
    }

    pub fn key(self) -> Option<&'static str> {
        match self {
            Self::Fixed(_) => None,
            Self::Key(key, _) | Self::NullableKey(key, _) | Self::KeyBySize(key, ..) => Some(key),
        }
    }
}

impl Score {
    /// As a config spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Softmax => "softmax",
            Self::Sigmoid => "sigmoid",
            Self::SqrtSoftplus => "sqrtsoftplus",
        }
    }
}

impl Router {
    /// The rules that a checkpoint may choose between, by their scores.
    pub fn choices(&self) -> impl Iterator<Item = &Self> + Clone {
        std::iter::once(self).chain(self.alternative)
    }

    /// Its rule without groups, given the values that a container has read.
    pub fn gate(&self, top_k: usize, renormalize: bool, scale: f32) -> Gate {
        let gate = match self.score {
            Score::Softmax => Gate::softmax(top_k),
            Score::Sigmoid => Gate::sigmoid(top_k),
            Score::SqrtSoftplus => Gate::sqrt_softplus(top_k),
        };
        if renormalize { gate.renormalize() } else { gate }.scale(scale)
    }
}

impl Groups {
    /// `gate`, limited to the best `keep` of `count` groups if that leaves any out.
    pub fn limit(self, gate: Gate, count: usize, keep: usize) -> Gate {
        let (Self::Always { score, .. } | Self::Optional { score } | Self::ByMethod { score, .. }) = self;
        if count > 1 && keep != count { gate.groups(count, keep, score) } else { gate }
    }
}

impl ActivationRule {
    /// The activation where no key is given.
    pub fn default(&self) -> Activation {
        match *self {
            Self::Fixed(activation) => activation,
            Self::Named { choices, .. } => choices[0].1,
            Self::ClampedSwiGlu { limit, alpha } => {
                Activation::ClampedSwiGlu { limit: limit.default(), alpha: alpha.default() }
            }
            Self::SwiGluWith(_) => Activation::SwiGlu,
            Self::SoftCappedSwiGlu([gate, up]) => {
                Activation::SoftCappedSwiGlu { gate_cap: gate.default(), up_cap: up.default() }
            }
        }
    }
}
