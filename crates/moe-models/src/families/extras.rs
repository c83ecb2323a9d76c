//! What a few families have around their experts: latent projections, norms, and routing by token id.

use moe_core::NormPlace;

use super::Setting;

#[derive(Clone, Copy)]
pub(crate) struct Extras {
    /// The key for the size of the tokens that the routed experts work on. If it is absent or `null`, that is `H`.
    pub latent_key: Option<&'static str>,
    /// Each RMS norm, and whether the block has it.
    pub norms: &'static [(NormPlace, Setting<bool>)],
    pub epsilon: Setting<f32>,
    /// Whether each expert has a factor on its routing weights.
    pub has_expert_scales: bool,
    /// How many layers at the start take their experts from a table of token ids, unless `mlp_layer_types` says which.
    pub token_id_layers: Option<Setting<usize>>,
}

impl Extras {
    pub const NONE: Self = Self {
        latent_key: None,
        norms: &[],
        epsilon: Setting::Key("rms_norm_eps", 1e-6),
        has_expert_scales: false,
        token_id_layers: None,
    };
}

/// A clamp of a SwiGLU, whose limit may differ between layers, and between the routed experts and the shared one.
#[derive(Clone, Copy)]
pub(crate) struct Clamp {
    /// Whether the gate is clamped after its SiLU, and not before.
    pub follows_silu: bool,
    pub routed: Limits,
    pub shared: Limits,
}

/// Where a config has the limits of a [`Clamp`].
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Limits {
    Unclamped,
    /// One for all layers, under this key and with this default.
    Common(&'static str, f32),
    /// A list with one for each layer, where zero is no clamp. Without the list there is none.
    ByLayer(&'static str),
}
