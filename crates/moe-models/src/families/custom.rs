//! A family that the caller describes.

use std::fmt;

use moe_core::{Activation, Gate, Result};

use super::Family;
use crate::error::invalid_argument;

/// A family that moekit does not know, described by how it differs from one that it does. It is for
/// [`Checkpoint::open_as`](crate::Checkpoint::open_as).
///
/// The known family decides which parts the block has, such as a shared expert, which layers have a block, and what an
/// absent key means. Tensors are checked as always, but nothing can check that the model computes what you describe.
///
/// ```
/// # mod moekit { pub use moe_models as models; }
/// # let path = "../../tests/fixtures/families/hy_v3";
/// use moekit::models::{Checkpoint, CustomFamily};
///
/// let family = CustomFamily::like("glm_moe_dsa")?
///     .key("n_shared_experts", "num_shared_experts")
///     .key("routed_scaling_factor", "router_scaling_factor")
///     .rename("gate.weight", "router.gate.weight")
///     .rename("gate.e_score_correction_bias", "expert_bias")
///     .rename("shared_experts", "shared_mlp");
/// let checkpoint = Checkpoint::open_as(path, &family)?;
/// assert_eq!(checkpoint.parts(2)?[0].name, "router");
/// # Ok::<(), moe_core::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct CustomFamily {
    pub(crate) known: &'static Family,
    pub(crate) spellings: Vec<(String, String)>,
    pub(crate) renames: Renames,
    pub(crate) gate: Option<Gate>,
    pub(crate) activation: Option<Activation>,
}

impl CustomFamily {
    /// The block of the family with this `model_type`, unchanged.
    pub fn like(model_type: &str) -> Result<Self> {
        let known = Family::find(model_type);
        known.map(Self::from).map_err(|unknown| invalid_argument(format!("`model_type` is {unknown}")))
    }

    /// Reads the key `own` of `config.json` where the known family has `usual`. Dots in `own` lead into objects.
    ///
    /// Opening fails if the config lacks `own`, or if the known family does not read `usual`.
    pub fn key(mut self, usual: &str, own: &str) -> Self {
        self.spellings.push((usual.into(), own.into()));
        self
    }

    /// Puts `own` for `usual` in the names of tensors. Only whole parts between dots match, so `gate` leaves `gate_proj`
    /// alone. The block's prefix, such as `layers.3.mlp`, and the rest of a name are renamed apart.
    pub fn rename(mut self, usual: &str, own: &str) -> Self {
        self.renames.0.push([usual, own].map(|name| format!(".{}.", name.trim_matches('.'))));
        self
    }

    /// Routes by `gate`, whatever the checkpoint says.
    pub fn gate(self, gate: Gate) -> Self {
        Self { gate: Some(gate), ..self }
    }

    /// Gives the experts this activation, whatever the checkpoint says. With an ungated one, an expert has an up
    /// projection and no gate projection.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// A known family is one with no differences.
    pub(crate) fn from(known: &'static Family) -> Self {
        Self { known, spellings: Vec::new(), renames: Renames::default(), gate: None, activation: None }
    }

    /// The caller's rule if there is one, which must suit this many `experts`, or else the one that `read` gives.
    pub(crate) fn gate_or(&self, experts: usize, read: impl FnOnce() -> Result<Gate>) -> Result<Gate> {
        self.gate.map_or_else(read, |gate| gate.rule(experts).map(|_| gate))
    }
}

impl fmt::Debug for CustomFamily {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("CustomFamily").field("like", &self.known.model_type).finish_non_exhaustive()
    }
}

/// Changes to the names of tensors, in order. Both sides of each start and end with a dot.
#[derive(Clone, Default)]
pub(crate) struct Renames(Vec<[String; 2]>);

impl Renames {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn apply(&self, name: &str) -> String {
        let renamed = self.0.iter().fold(format!(".{name}."), |name, [usual, own]| name.replace(usual, own));
        renamed[1..renamed.len() - 1].into()
    }
}
