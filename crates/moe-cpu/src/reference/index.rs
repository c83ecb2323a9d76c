//! Sorting, counting and replicating. Integers are i64 here; a narrower dtype keeps the low bits.

use std::ops::Range;

use moe_core::{Error, ErrorKind, Result};
use ndarray::{Array2, ArrayView2, s};
use num_traits::Float;

use super::{expect_groups, expect_shape};

/// Where each key of a stable sort comes from. With `end_bit`, only the bits below it count. See [`moe_core::sort`].
pub fn sort(keys: &[i64], end_bit: Option<u32>) -> Vec<usize> {
    let mask = end_bit.and_then(|bits| (-1i64).checked_shl(bits)).map_or(-1, |high| !high);
    let mut positions: Vec<usize> = (0..keys.len()).collect();
    positions.sort_by_key(|&position| keys[position] & mask);
    positions
}

/// How often each of `0..bins` occurs in each row. See [`moe_core::histogram`].
pub fn histogram(x: ArrayView2<'_, i64>, bins: usize) -> Array2<i64> {
    let mut counts = Array2::zeros((x.nrows(), bins));
    for ((row, _), &value) in
        x.indexed_iter().filter(|&(_, &value)| value >= 0 && (value as u64) < bins as u64)
    {
        counts[[row, value as usize]] += 1;
    }
    counts
}

/// The running sum along each row. See [`moe_core::inclusive_cumsum`].
pub fn cumsum(x: ArrayView2<'_, i64>, inclusive: bool) -> Array2<i64> {
    let mut sums = Array2::<i64>::zeros(x.dim());
    for (row, column) in ndarray::indices(x.dim()) {
        let before = if column == 0 { 0 } else { sums[[row, column - 1]] };
        let added = if inclusive {
            x[[row, column]]
        } else if column > 0 {
            x[[row, column - 1]]
        } else {
            0
        };
        sums[[row, column]] = before.wrapping_add(added);
    }
    sums
}

/// The first multiple that is not below each element. See [`moe_core::round_up`].
pub fn round_up(x: ArrayView2<'_, i64>, multiple: usize) -> Result<Array2<i64>> {
    if multiple == 0 {
        return Err(Error::new(ErrorKind::InvalidArgument, "round_up", "`multiple` is 0"));
    }
    let multiple = multiple as i128;
    Ok(x.mapv(|value| ((i128::from(value) + multiple - 1).div_euclid(multiple) * multiple) as i64))
}

/// `[B, rows]`, where group `g`'s columns have `x[b, g]` and the others zero. See [`moe_core::replicate`].
pub fn replicate<F: Float>(x: ArrayView2<'_, F>, groups: &[Range<usize>], rows: usize) -> Result<Array2<F>> {
    expect_shape("replicate", "x", x.shape(), &[x.nrows(), groups.len()])?;
    expect_groups("replicate", groups, rows)?;
    let mut out = Array2::zeros((x.nrows(), rows));
    x.indexed_iter()
        .for_each(|((batch, group), &value)| out.slice_mut(s![batch, groups[group].clone()]).fill(value));
    Ok(out)
}

/// The sum of each group's columns. See [`moe_core::replicate_backward`].
pub fn replicate_backward<F: Float>(
    gradient: ArrayView2<'_, F>,
    groups: &[Range<usize>],
) -> Result<Array2<F>> {
    expect_groups("replicate_backward", groups, gradient.ncols())?;
    Ok(Array2::from_shape_fn((gradient.nrows(), groups.len()), |(batch, group)| {
        gradient.slice(s![batch, groups[group].clone()]).sum()
    }))
}
