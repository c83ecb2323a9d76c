//! Which tokens go to which rank, and which pairs a rank runs. Only counts leave the device.
//!
//! Ids of experts and of ranks count from 1 here, because moving values leaves zero for a dropped pair.

use std::ops::Range;

use moe_core::{
    Backend, DType, Layout, Result, Routing, RoutingSpec, Tensor, View, histogram, replicate, scatter_weights,
};

/// A token's pairs on one rank are counted in a byte.
pub(super) const MAX_TOP_K: usize = u8::MAX as usize;

/// Each is i32, with one row.
pub(super) struct Tables<B: Backend> {
    ranks: usize,
    /// For each expert: its rank, from 1.
    owners: Tensor<B>,
    /// For each expert: its id, from 1.
    ids: Tensor<B>,
    /// For 0 and for each of those ids: the expert's place on this rank, or -1.
    places: Tensor<B>,
}

/// What a rank sends.
pub(super) struct Dispatch<B: Backend> {
    /// A routing whose groups are ranks: a token has one row for each that it needs.
    pub routing: Routing<B>,
    /// The rows for each rank.
    pub sent: Vec<usize>,
}

impl<B: Backend> Tables<B> {
    pub fn new(device: &B, bounds: &[usize], held: Range<usize>) -> Result<Self> {
        let (ranks, experts) = (bounds.len() - 1, bounds[bounds.len() - 1]);
        let row = |values: Vec<i32>| Tensor::from_slice(device, &values, &[1, values.len()]);
        let owner = |expert| bounds.partition_point(|&start| start <= expert) as i32;
        let place = |expert| if held.contains(&expert) { (expert - held.start) as i32 } else { -1 };
        Ok(Self {
            ranks,
            owners: row((0..experts).map(owner).collect())?,
            ids: row((1..=experts as i32).collect())?,
            places: row([-1].into_iter().chain((0..experts).map(place)).collect())?,
        })
    }

    /// From the routing of this rank's tokens over all experts. It waits for the device.
    pub fn dispatch(&self, by_expert: &Routing<B>) -> Result<Dispatch<B>> {
        let (device, tokens, bins) = (self.owners.device(), by_expert.tokens(), self.ranks + 1);
        let pairs = histogram(device, &look_up(&self.owners, by_expert)?, bins)?;
        // The low byte of each count but that of dropped pairs.
        let bytes = Layout::strided(DType::U8, &[tokens, self.ranks], &[4 * bins, 4], 4)?;
        let spec = RoutingSpec::new(self.ranks).max_pairs(tokens * by_expert.top_k());
        let mut routing = Routing::from_mask(device, View::new(pairs.view().memory(), bytes)?, spec)?;
        let sent = read_counts(device, &routing)?;
        routing.truncate(sent.iter().sum())?;
        Ok(Dispatch { routing, sent })
    }

    /// i32 `[T, K]`: the choices as they travel.
    pub fn ids(&self, by_expert: &Routing<B>) -> Result<Tensor<B>> {
        look_up(&self.ids, by_expert)
    }

    /// The routing over this rank's experts of the `ids` that came. Pairs for other ranks are dropped.
    pub fn local_routing(&self, ids: &Tensor<B>, spec: RoutingSpec) -> Result<Routing<B>> {
        let by_id = Routing::new(ids.device(), ids, RoutingSpec::new(self.places.shape()[1]))?;
        Routing::new(ids.device(), &look_up(&self.places, &by_id)?, spec)
    }
}

/// `[T, K]`: the entry of `table` for each pair's group. Going through a routing makes any id safe.
fn look_up<B: Backend>(table: &Tensor<B>, routing: &Routing<B>) -> Result<Tensor<B>> {
    let row_entries = replicate(table.device(), table, routing.groups())?.reshape(&[routing.rows()])?;
    scatter_weights(table.device(), &row_entries, routing)
}

/// The pairs that chose each group.
pub(super) fn read_counts<B: Backend>(device: &B, routing: &Routing<B>) -> Result<Vec<usize>> {
    let mut counts = vec![0i32; routing.groups().count()];
    device.read(routing.counts().memory(), 0, bytemuck::cast_slice_mut(&mut counts))?;
    Ok(counts.into_iter().map(|count| count as usize).collect())
}
