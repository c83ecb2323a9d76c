//! Routings from and to MegaBlocks' `indices` and `bins`.

use super::{CHECK, Routing};
use crate::contract::{Choices, Device};
use crate::internal::check::{INDICES, any, is};
use crate::{
    Backend, Groups, Result, RoutingSpec, Tensor, View, gather, inclusive_cumsum, replicate, round_up,
};

/// A routing's kept pairs as MegaBlocks describes them. All are i32.
///
/// If pairs were dropped, the two long vectors end in zeros, from the last of `bins` on.
#[derive(Debug)]
#[non_exhaustive]
pub struct Indices<B: Device> {
    /// `[T * K]`: the pair at each sorted position.
    pub indices: Tensor<B>,
    /// `[T * K]`: its expert.
    pub bin_ids: Tensor<B>,
    /// `[E]`: where each expert's positions end.
    pub bins: Tensor<B>,
    /// `[E]`: where each expert's rows end, with the padding of [`RoutingSpec::pad_to`].
    pub padded_bins: Tensor<B>,
}

impl<B: Backend> Routing<B> {
    /// Plans from `indices`, `[T * K]`, the pair at each sorted position, and `bins`, `[E]`, where each expert's
    /// positions end. Both are i32 or i64. Within an expert, rows keep the order of `indices`.
    ///
    /// A position is ignored if it is past the last bin, or its pair is out of range or was listed before.
    /// Bins that fall give a valid routing too, but not the same one on every back end.
    pub fn from_indices<'i, 'b>(
        device: &B,
        indices: impl Into<View<'i, B>>,
        bins: impl Into<View<'b, B>>,
        top_k: usize,
        spec: RoutingSpec,
    ) -> Result<Self> {
        let (indices, bins) = (indices.into(), bins.into());
        let mut routing = Self::with_room(device, check_indices(indices, bins, top_k, spec)?, spec)?;
        routing.replan_from_indices(indices, bins, top_k)?;
        Ok(routing)
    }

    /// [`from_indices`](Self::from_indices) into this routing's own buffers.
    pub fn replan_from_indices<'i, 'b>(
        &mut self,
        indices: impl Into<View<'i, B>>,
        bins: impl Into<View<'b, B>>,
        top_k: usize,
    ) -> Result<()> {
        let (indices, bins) = (indices.into(), bins.into());
        self.plan(Choices::Sorted { indices, bins }, check_indices(indices, bins, top_k, self.spec)?)
    }

    /// The inverse of [`from_indices`](Self::from_indices), in any layout.
    pub fn to_indices(&self) -> Result<Indices<B>> {
        let (device, groups) = (self.counts.device(), &self.groups);
        let (pairs, experts, rows) = (self.tokens * self.top_k, groups.count(), self.rows());
        let bins = inclusive_cumsum(device, groups.lengths())?;
        let padded_bins =
            inclusive_cumsum(device, &round_up(device, groups.lengths(), self.spec.0.multiple)?)?;

        // Closing the gaps between experts is itself a plan: one expert, chosen by the rows in use.
        let one = Tensor::from_slice(device, &[1u8], &[1])?;
        let used = replicate(device, one.view().broadcast(&[1, experts])?, groups)?.reshape(&[rows, 1])?;
        let closing = Routing::from_mask(device, &used, RoutingSpec::new(1).capacity(pairs))?;
        let indices = gather(device, self.pair_of_row().reshape(&[rows, 1])?, &closing)?.reshape(&[pairs])?;

        let ids = Tensor::from_slice(device, &(0..experts as i32).collect::<Vec<_>>(), &[1, experts])?;
        let bin_ids =
            replicate(device, &ids, &Groups::from_device_ends(device, &bins, pairs)?)?.reshape(&[pairs])?;
        Ok(Indices { indices, bin_ids, bins, padded_bins })
    }
}

/// Returns `[T, K]`.
fn check_indices<B: Device>(
    indices: View<'_, B>,
    bins: View<'_, B>,
    top_k: usize,
    spec: RoutingSpec,
) -> Result<[usize; 2]> {
    let [pairs] = CHECK.tensor("indices", indices.layout(), INDICES, [any("pairs")])?;
    CHECK.tensor("bins", bins.layout(), INDICES, [is("experts", spec.0.experts)])?;
    CHECK.that(top_k > 0 && pairs.is_multiple_of(top_k), || {
        format!("`top_k` is {top_k}, which does not divide the {pairs} `indices`")
    })?;
    Ok([pairs / top_k, CHECK.extent("`top_k`", top_k)?])
}
