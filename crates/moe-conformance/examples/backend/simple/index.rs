//! The small ops on keys, counts and single values.

use moe_core::Result;
use moe_core::contract::*;
use moe_cpu::reference;

use super::host::*;

pub fn sort<B: Host>(request: &mut SortRequest<'_, B>) -> Result<()> {
    let (keys, is_signed) = (integers(request.keys), request.bits == 8 * request.keys.dtype().size() as u32);
    let order = reference::sort(&keys, (!is_signed).then_some(request.bits));
    store_integers(&mut request.sorted, order.iter().map(|&position| keys[position]))?;
    store_integers(&mut request.positions, order.iter().map(|&position| position as i64))
}

pub fn histogram<B: Host>(request: &mut IntegerRequest<'_, B>) -> Result<()> {
    let counts = reference::histogram(integer_matrix(request.x).view(), request.out.shape()[1]);
    store_integers(&mut request.out, counts)
}

pub fn cumsum<B: Host>(request: &mut IntegerRequest<'_, B>, inclusive: bool) -> Result<()> {
    store_integers(&mut request.out, reference::cumsum(integer_matrix(request.x).view(), inclusive))
}

pub fn round_up<B: Host>(request: &mut IntegerRequest<'_, B>, multiple: i64) -> Result<()> {
    store_integers(
        &mut request.out,
        reference::round_up(integer_matrix(request.x).view(), multiple as usize)?,
    )
}

pub fn take<B: Host>(request: &mut TakeRequest<'_, B>) -> Result<()> {
    let x = integers(request.x);
    let taken =
        integers(request.indices).into_iter().map(|index| x.get(index as usize).copied().unwrap_or(0));
    store_integers(&mut request.out, taken)
}

pub fn replicate<B: Host>(request: &mut ReplicateRequest<'_, B>) -> Result<()> {
    let bits = integer_matrix(request.x).mapv(|bits| bits as f64);
    let spread = reference::replicate(bits.view(), &ranges(request.groups), request.groups.rows())?;
    store_integers(&mut request.out, spread.mapv(|bits| bits as i64))
}

pub fn replicate_backward<B: Host>(request: &mut ReplicateRequest<'_, B>) -> Result<()> {
    store(
        &mut request.out,
        &reference::replicate_backward(floats(request.x).view(), &ranges(request.groups))?,
    )
}
