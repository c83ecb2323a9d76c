//! The tensors that a few families have around their experts, and how each joins the layer.

use moe_core::{Backend, DType, Layer, NormPlace, Result, Tensor};

use crate::container::StoredTensor;
use crate::description::{Description, Summary};
use crate::error::invalid_argument;
use crate::families::naming::ExtraNames;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Extra {
    ToLatent,
    FromLatent,
    Norm(NormPlace),
    ExpertScales,
}

impl Extra {
    pub fn name(self) -> &'static str {
        match self {
            Self::ToLatent => "to_latent",
            Self::FromLatent => "from_latent",
            Self::Norm(NormPlace::Router) => "router_norm",
            Self::Norm(NormPlace::ExpertsInput) => "experts_input_norm",
            Self::Norm(NormPlace::ExpertsOutput) => "experts_output_norm",
            Self::Norm(_) => "output_norm",
            Self::ExpertScales => "expert_scales",
        }
    }

    /// Those of a block, each with its tensor's name and shape.
    pub fn all(description: &Description, names: &ExtraNames) -> Vec<(Self, &'static str, Vec<usize>)> {
        let Summary { hidden, latent, experts, .. } = description.summary;
        let projections = latent.into_iter().flat_map(|latent| {
            [
                (Self::ToLatent, names.latent[0], vec![latent, hidden]),
                (Self::FromLatent, names.latent[1], vec![hidden, latent]),
            ]
        });
        let norms = description.norms.iter().map(|&(place, _)| {
            let length = latent.filter(|_| place == NormPlace::ExpertsOutput).unwrap_or(hidden);
            (Self::Norm(place), names.norm(place), vec![length])
        });
        let scales =
            description.has_expert_scales.then(|| (Self::ExpertScales, names.expert_scales, vec![experts]));
        projections.chain(norms).chain(scales).collect()
    }
}

/// Gives `layer` its norms and its experts' scales. `load` gives a tensor in a dtype, if the block has it.
pub(super) fn with_vectors<B: Backend>(
    mut layer: Layer<B>,
    description: &Description,
    load: impl Fn(Extra, DType) -> Result<Option<Tensor<B>>>,
) -> Result<Layer<B>> {
    for &(place, epsilon) in &description.norms {
        let mut weight = load(Extra::Norm(place), DType::F32)?.expect("`Extra::all` lists each norm");
        if place == NormPlace::Router {
            let factor = (description.summary.hidden as f32).sqrt().recip();
            let scaled = Vec::from_iter(weight.to_vec::<f32>()?.into_iter().map(|value| value * factor));
            weight = Tensor::from_slice(layer.device(), &scaled, weight.shape())?;
        }
        layer = layer.with_norm(place, weight, epsilon)?;
    }
    load(Extra::ExpertScales, DType::F32)?.into_iter().try_fold(layer, Layer::with_expert_scales)
}

/// The table of a layer that routes by token id: integers `[vocabulary, K]`.
pub(super) struct TokenExperts(pub StoredTensor);

impl TokenExperts {
    pub fn new(table: StoredTensor, top_k: usize) -> Result<Self> {
        table.expect_integers()?;
        match table.shape[..] {
            [vocabulary, choices] if vocabulary > 0 && choices == top_k => Ok(Self(table)),
            _ => Err(table.wrong(&format!("has shape {:?}, expected [vocabulary, {top_k}]", table.shape))),
        }
    }

    /// The rows of `token_ids`, each of which must name one of so many `experts`.
    pub fn look_up(&self, token_ids: &[u32], experts: usize) -> Result<Vec<i32>> {
        let (Self(table), vocabulary) = (self, self.0.shape[0]);
        if let Some(id) = token_ids.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(invalid_argument(format!(
                "`token_ids` has {id}, but the vocabulary has {vocabulary} tokens"
            )));
        }
        let (all, top_k) = (table.integers(0, 1)?, table.shape[1]);
        let checked = |&id: &i64| match (0..experts as i64).contains(&id) {
            true => Ok(id as i32),
            false => Err(table.wrong(&format!("names the expert {id}, but there are {experts}"))),
        };
        token_ids.iter().flat_map(|&id| &all[id as usize * top_k..][..top_k]).map(checked).collect()
    }
}
