//! The orders in which fused attention takes a pattern's lines.

use std::cmp::Reverse;
use std::sync::{Arc, PoisonError};

use moe_core::contract::Device;
use moe_core::{Result, Tensor};

use super::side::upload;
use super::{Pattern, Structure};
use crate::check::zeros;
use crate::contract::AttentionLines;

/// See [`AttentionLines`] for its arrays.
pub(super) struct Order<B: Device> {
    longest_first: Tensor<B>,
    falling_lengths: Vec<usize>,
    leading: usize,
    by_head: Tensor<B>,
}

impl<B: Device> Order<B> {
    /// For lines that each join those of `group` adjacent heads.
    fn new(device: &B, structure: &Structure, group: usize) -> Result<Self> {
        let (heads, rows) = (structure.grid.heads, structure.grid.rows);
        // A single head stands for every member of the group.
        let (joined, repeats) = if heads == 1 { (1, group) } else { (group, 1) };
        let mut lengths = zeros::<usize>(heads / joined * rows)?;
        for line in 0..heads * rows {
            lengths[line / rows / joined * rows + line % rows] += structure.entries_of(line).len() * repeats;
        }
        let mut order = zeros(lengths.len())?;
        order.iter_mut().zip(0..).for_each(|(slot, line): (&mut i32, i32)| *slot = line);
        order.sort_by_key(|&line| Reverse(lengths[line as usize]));
        let longest_first = upload(device, &order)?;

        lengths.sort_unstable_by_key(|&length| Reverse(length));
        let twice_mean = 2 * lengths.iter().sum::<usize>() / lengths.len();
        let leading = lengths.partition_point(|&length| length > twice_mean);
        order[leading..].sort_by_key(|&line| line as usize / rows);
        Ok(Self { longest_first, falling_lengths: lengths, leading, by_head: upload(device, &order)? })
    }
}

/// A pattern with one of its orders.
pub(crate) struct OrderedPattern<B: Device> {
    pattern: Pattern<B>,
    order: Arc<Order<B>>,
}

impl<B: Device> Pattern<B> {
    /// The first call for a `group` builds its order, and waits for the device. The pattern must have entries.
    pub(crate) fn ordered(&self, group: usize) -> Result<OrderedPattern<B>> {
        let mut orders = self.side().orders.lock().unwrap_or_else(PoisonError::into_inner);
        let order = match orders.get(&group) {
            Some(order) => order.clone(),
            None => {
                let order = Arc::new(Order::new(self.device(), self.structure(), group)?);
                orders.insert(group, order.clone());
                order
            }
        };
        Ok(OrderedPattern { pattern: self.clone(), order })
    }
}

impl<B: Device> OrderedPattern<B> {
    pub fn lines(&self) -> AttentionLines<'_, B> {
        AttentionLines {
            index: self.pattern.index(),
            longest_first: self.order.longest_first.view(),
            falling_lengths: &self.order.falling_lengths,
            leading: self.order.leading,
            by_head: self.order.by_head.view(),
        }
    }
}
