//! Ranges of rows that belong to one expert each.

use crate::contract::{Bounds, Device, GroupsRequest};
use crate::internal::check::{Check, INDICES, any, is};
use crate::{Backend, DType, Result, Tensor, View};

const CHECK: Check = Check("groups");

/// A start and a length for each group, held on the device.
///
/// Groups are in order, do not overlap, and lie within [`rows`](Self::rows). Rows between or after
/// them belong to no group.
#[derive(Debug)]
pub struct Groups<B: Device> {
    pub(crate) starts: Tensor<B>,
    pub(crate) lengths: Tensor<B>,
    pub(crate) rows: usize,
}

impl<B: Device> Groups<B> {
    /// Groups of these sizes, one after another from row 0 of `rows`. Sizes may be zero.
    pub fn from_sizes(device: &B, sizes: &[usize], rows: usize) -> Result<Self> {
        CHECK.extent("`rows`", rows)?;
        CHECK.extent("the length of `sizes`", sizes.len())?;
        let total: u128 = sizes.iter().map(|&size| size as u128).sum();
        CHECK.that(total <= rows as u128, || {
            format!("`sizes` add up to {total}, more than `rows` = {rows}")
        })?;
        let lengths: Vec<i32> = sizes.iter().map(|&size| size as i32).collect();
        let starts: Vec<i32> =
            lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length))).collect();
        let upload =
            |values: &[i32]| Tensor::from_slice(device, values, &[sizes.len()]).map(Tensor::protected);
        Ok(Self { starts: upload(&starts)?, lengths: upload(&lengths)?, rows })
    }

    /// `count` empty groups of no rows.
    pub(crate) fn empty(device: &B, count: usize) -> Result<Self> {
        let zeros = || Tensor::zeros(device, DType::I32, &[count]).map(Tensor::protected);
        Ok(Self { starts: zeros()?, lengths: zeros()?, rows: 0 })
    }

    /// The number of groups.
    pub fn count(&self) -> usize {
        self.starts.shape()[0]
    }

    /// The height of the matrices that these groups cut up.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Each group's first row: contiguous i32 `[count]`.
    pub fn starts(&self) -> View<'_, B> {
        self.starts.view()
    }

    /// Each group's number of rows: contiguous i32 `[count]`.
    pub fn lengths(&self) -> View<'_, B> {
        self.lengths.view()
    }
}

/// Bounds on the device are never read back, so they cannot be refused: they are clamped instead.
impl<B: Backend> Groups<B> {
    /// Groups of `sizes`, i32 or i64 on the device. A negative size counts as zero, and groups are cut at `rows`.
    pub fn from_device_sizes<'a>(device: &B, sizes: impl Into<View<'a, B>>, rows: usize) -> Result<Self> {
        Self::from_bounds(device, "sizes", Bounds::Sizes, sizes.into(), rows)
    }

    /// Groups that stop at `ends`, i32 or i64 on the device, like MegaBlocks' `bins`. An end below an earlier one
    /// gives an empty group, and groups are cut at `rows`.
    pub fn from_device_ends<'a>(device: &B, ends: impl Into<View<'a, B>>, rows: usize) -> Result<Self> {
        Self::from_bounds(device, "ends", Bounds::Ends, ends.into(), rows)
    }

    /// [`from_device_sizes`](Self::from_device_sizes) into these groups' own buffers.
    pub fn set_sizes<'a>(&mut self, sizes: impl Into<View<'a, B>>) -> Result<()> {
        self.set("sizes", Bounds::Sizes, sizes.into())
    }

    /// [`from_device_ends`](Self::from_device_ends) into these groups' own buffers.
    pub fn set_ends<'a>(&mut self, ends: impl Into<View<'a, B>>) -> Result<()> {
        self.set("ends", Bounds::Ends, ends.into())
    }

    fn from_bounds(device: &B, name: &str, kind: Bounds, bounds: View<'_, B>, rows: usize) -> Result<Self> {
        let [count] = CHECK.shape(name, bounds.layout(), [any("groups")])?;
        let mut groups = Self { rows: CHECK.extent("`rows`", rows)?, ..Self::empty(device, count)? };
        groups.set(name, kind, bounds)?;
        Ok(groups)
    }

    fn set(&mut self, name: &str, kind: Bounds, bounds: View<'_, B>) -> Result<()> {
        CHECK.tensor(name, bounds.layout(), INDICES, [is("groups", self.count())])?;
        let (device, rows) = (self.starts.device().clone(), self.rows);
        device.groups(GroupsRequest {
            starts: self.starts.view_mut(),
            lengths: self.lengths.view_mut(),
            bounds,
            kind,
            rows,
        })
    }
}
