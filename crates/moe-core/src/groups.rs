//! Runs of rows that belong to one expert each.

use crate::check::Check;
use crate::contract::Device;
use crate::{DType, Result, Tensor, View};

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
        let check = Check("groups");
        check.extent("`rows`", rows)?;
        check.extent("the length of `sizes`", sizes.len())?;
        let total: u128 = sizes.iter().map(|&size| size as u128).sum();
        check.that(total <= rows as u128, || {
            format!("`sizes` add up to {total}, more than `rows` = {rows}")
        })?;
        let lengths: Vec<i32> = sizes.iter().map(|&size| size as i32).collect();
        let starts: Vec<i32> =
            lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length))).collect();
        let upload = |values: &[i32]| Tensor::from_slice(device, values, &[sizes.len()]);
        Ok(Self { starts: upload(&starts)?, lengths: upload(&lengths)?, rows })
    }

    /// `count` empty groups of no rows.
    pub(crate) fn empty(device: &B, count: usize) -> Result<Self> {
        let zeros = || Tensor::zeros(device, DType::I32, &[count]);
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
