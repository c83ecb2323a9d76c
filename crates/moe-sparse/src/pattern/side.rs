//! A pattern's arrays on the device.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use moe_core::contract::Device;
use moe_core::{Result, Tensor};

use super::Structure;
use super::order::Order;
use crate::check::zeros;
use crate::contract::Index;

/// One orientation of a pattern. See [`Index`] for its arrays.
pub(super) struct Side<B: Device> {
    pub structure: Structure,
    offsets: Tensor<B>,
    columns: Tensor<B>,
    lines: Tensor<B>,
    longest_first: Tensor<B>,
    falling_lengths: Vec<i32>,
    /// Those that fused attention has asked for, by the size of a group of heads.
    pub orders: Mutex<BTreeMap<usize, Arc<Order<B>>>>,
}

pub(super) fn upload<B: Device>(device: &B, indices: &[i32]) -> Result<Tensor<B>> {
    let mut tensor = Tensor::from_slice(device, indices, &[indices.len()])?;
    device.protect(tensor.view_mut().into_memory());
    Ok(tensor)
}

impl<B: Device> Side<B> {
    pub fn new(device: &B, structure: Structure) -> Result<Self> {
        let length = |line: i32| structure.entries_of(line as usize).len() as i32;
        let mut order = zeros(structure.grid.lines())?;
        order.iter_mut().zip(0..).for_each(|(slot, line)| *slot = line);
        order.sort_unstable_by_key(|&line| (Reverse(length(line)), line));
        let longest_first = upload(device, &order)?;
        order.iter_mut().for_each(|line| *line = length(*line));
        Ok(Self {
            offsets: upload(device, &structure.offsets)?,
            columns: upload(device, &structure.columns)?,
            lines: upload(device, &structure.lines()?)?,
            longest_first,
            falling_lengths: order,
            orders: Mutex::default(),
            structure,
        })
    }

    pub fn device(&self) -> &B {
        self.offsets.device()
    }

    pub fn index(&self) -> Index<'_, B> {
        let grid = self.structure.grid;
        Index {
            block: grid.format.block(),
            heads: grid.heads,
            rows: grid.rows,
            offsets: self.offsets.view(),
            columns: self.columns.view(),
            lines: self.lines.view(),
            longest_first: self.longest_first.view(),
            falling_lengths: &self.falling_lengths,
        }
    }
}
