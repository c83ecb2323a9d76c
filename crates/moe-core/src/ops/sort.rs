//! A stable sort of integer keys.

use crate::contract::{Device, SortRequest};
use crate::internal::check::{Check, INTEGERS, any, is};
use crate::{Backend, DType, Result, Scratch, Tensor, View, ViewMut};

const CHECK: Check = Check("sort");

/// The result of [`sort`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Sorted<B: Device> {
    /// The keys in order, whole, in their own dtype.
    pub keys: Tensor<B>,
    /// i32: where each came from.
    pub positions: Tensor<B>,
}

/// Sorts `keys`, a vector of i16, i32 or i64, in ascending order. Equal keys keep their order.
///
/// With `end_bit` below the dtype's width, only the bits below it count, as an unsigned number. Each 8 bits
/// cost one pass, so give it when the keys are expert ids.
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::{Cpu, Tensor};
///
/// let device = Cpu::new();
/// // MegaBlocks' `indices` and `bins`, step by step. `Routing::new` does all of this at once.
/// let ids = Tensor::from_slice(&device, &[2, 0, 2, 0, 0], &[5])?;
/// let indices = moekit::sort(&device, &ids, Some(2))?.positions;
/// let bins = moekit::inclusive_cumsum(&device, &moekit::histogram(&device, &ids, 3)?)?;
/// assert_eq!(indices.to_vec::<i32>()?, [1, 3, 4, 0, 2]);
/// assert_eq!(bins.to_vec::<i32>()?, [3, 3, 5]);
/// # Ok::<(), moekit::Error>(())
/// ```
pub fn sort<'a, B: Backend>(
    device: &B,
    keys: impl Into<View<'a, B>>,
    end_bit: Option<u32>,
) -> Result<Sorted<B>> {
    let keys = keys.into();
    let (length, _) = check_inputs(keys, end_bit)?;
    let allocate = |dtype| Tensor::empty(device, dtype, &[length]);
    let mut sorted = Sorted { keys: allocate(keys.dtype())?, positions: allocate(DType::I32)? };
    let mut scratch = Scratch::for_sort(device, length, keys.dtype())?;
    sort_into(device, &mut sorted.keys, &mut sorted.positions, keys, end_bit, &mut scratch)?;
    Ok(sorted)
}

/// [`sort`] into `sorted` and `positions`, with `scratch` from [`Scratch::for_sort`].
pub fn sort_into<'s, 'p, 'k, B: Backend>(
    device: &B,
    sorted: impl Into<ViewMut<'s, B>>,
    positions: impl Into<ViewMut<'p, B>>,
    keys: impl Into<View<'k, B>>,
    end_bit: Option<u32>,
    scratch: &mut Scratch<B>,
) -> Result<()> {
    let (sorted, positions, keys) = (sorted.into(), positions.into(), keys.into());
    let (length, bits) = check_inputs(keys, end_bit)?;
    CHECK.tensor("sorted", sorted.layout(), &[keys.dtype()], [is("length", length)])?;
    CHECK.tensor("positions", positions.layout(), &[DType::I32], [is("length", length)])?;
    let scratch = scratch.views(device, CHECK.0, device.sort_scratch(keys.dtype(), length)?)?;
    device.sort(SortRequest { sorted, positions, keys, bits, scratch })
}

/// Returns the number of keys, and of their bits that count.
fn check_inputs<B: Device>(keys: View<'_, B>, end_bit: Option<u32>) -> Result<(usize, u32)> {
    let [length] = CHECK.tensor("keys", keys.layout(), INTEGERS, [any("length")])?;
    let width = 8 * keys.dtype().size() as u32;
    let bits = end_bit.unwrap_or(width);
    CHECK.that(bits <= width, || format!("`end_bit` is {bits}, but `keys` is {}", keys.dtype()))?;
    Ok((length, bits))
}
