//! Ops on keys, counts and single values.

use moe_core::{Groups, Result, Scratch};
use pyo3::prelude::*;

use crate::count;
use crate::device::{Call, Host, on_device};
use crate::tensor::Foreign;

#[pyfunction]
pub fn sort(
    py: Python<'_>,
    sorted: Foreign,
    positions: Foreign,
    keys: Foreign,
    end_bit: Option<i64>,
) -> PyResult<()> {
    on_device!(py, keys, |call| {
        let end_bit = end_bit
            .map(|bit| count("end_bit", bit))
            .transpose()?
            .map(|bit| bit.min(u32::MAX as usize) as u32);
        let mut scratch = Scratch::for_sort(&call.device, keys.layout.element_count(), keys.layout.dtype())?;
        let (mut sorted, mut positions, keys) =
            (call.lend("sorted", &sorted)?, call.lend("positions", &positions)?, call.lend("x", &keys)?);
        moe_core::sort_into(
            &call.device,
            sorted.output()?,
            positions.output()?,
            keys.view(),
            end_bit,
            &mut scratch,
        )
    })
}

#[pyfunction]
pub fn histogram(py: Python<'_>, out: Foreign, x: Foreign, _bins: i64) -> PyResult<()> {
    on_device!(py, x, |call| {
        moe_core::histogram_into(&call.device, call.lend("out", &out)?.output()?, call.lend("x", &x)?.view())
    })
}

#[pyfunction]
pub fn cumsum(py: Python<'_>, out: Foreign, x: Foreign, inclusive: bool) -> PyResult<()> {
    on_device!(py, x, |call| {
        let (mut out, x) = (call.lend("out", &out)?, call.lend("x", &x)?);
        match inclusive {
            true => moe_core::inclusive_cumsum_into(&call.device, out.output()?, x.view()),
            false => moe_core::exclusive_cumsum_into(&call.device, out.output()?, x.view()),
        }
    })
}

#[pyfunction]
pub fn round_up(py: Python<'_>, out: Foreign, x: Foreign, multiple: i64) -> PyResult<()> {
    on_device!(py, x, |call| {
        let (mut out, x) = (call.lend("out", &out)?, call.lend("x", &x)?);
        moe_core::round_up_into(&call.device, out.output()?, x.view(), count("value", multiple)?)
    })
}

/// The groups of `columns` that end at `bins`.
fn groups<B: Host>(call: &Call<B>, bins: &Foreign, columns: usize) -> Result<Groups<B>> {
    let bins = call.lend("bins", bins)?;
    let groups = Groups::from_device_ends(&call.device, bins.view(), columns)?;
    call.check_ends("bins", bins.view(), columns)?;
    Ok(groups)
}

#[pyfunction]
pub fn replicate(py: Python<'_>, out: Foreign, x: Foreign, bins: Foreign, columns: usize) -> PyResult<()> {
    on_device!(py, x, |call| {
        let groups = groups(call, &bins, columns)?;
        let (mut out, x) = (call.lend("out", &out)?, call.lend("x", &x)?);
        moe_core::replicate_into(&call.device, out.output()?, x.view(), &groups)
    })
}

#[pyfunction]
pub fn replicate_backward(py: Python<'_>, out: Foreign, gradient: Foreign, bins: Foreign) -> PyResult<()> {
    on_device!(py, gradient, |call| {
        let columns = gradient.layout.shape().last().copied().unwrap_or(0);
        let groups = groups(call, &bins, columns)?;
        let (mut out, gradient) = (call.lend("out", &out)?, call.lend("grad", &gradient)?);
        moe_core::replicate_backward_into(&call.device, out.output()?, gradient.view(), &groups)
    })
}
