//! Moving rows. A routing cannot pass through torch's graphs, so each call plans its own from the caller's tensors.

use moe_core::{DType, Result, Routing, RoutingSpec, convert_into};
use pyo3::prelude::*;

use crate::count;
use crate::device::{Call, Host, Lent, on_device};
use crate::tensor::Foreign;

/// `Routing.layout` of _permute.py: experts, top-k, rows, the multiple to pad to, and the capacity or -1.
type Sizes = [i64; 5];

/// `choices` are MegaBlocks' indices if there are `bins`, and otherwise a mask or ids.
fn plan<B: Host>(
    call: &Call<B>,
    choices: &Foreign,
    bins: &Option<Foreign>,
    sizes: Sizes,
) -> Result<Routing<B>> {
    let [experts, top_k, rows, multiple, capacity] = sizes;
    let (spec, rows) = (RoutingSpec::new(count("experts", experts)?), count("rows", rows)?);
    let spec = match (capacity, multiple) {
        (0.., _) => spec.capacity(capacity as usize),
        (_, 2..) => spec.pad_to(multiple as usize),
        _ => spec.max_pairs(rows),
    };
    let (device, choices) = (&call.device, call.lend("indices", choices)?);
    let mut routing = match call.optional("bins", bins)? {
        Some(bins) => {
            let routing =
                Routing::from_indices(device, choices.view(), bins.view(), count("top_k", top_k)?, spec)?;
            call.check_ends("bins", bins.view(), choices.view().layout().element_count())?;
            routing
        }
        None if choices.view().dtype() == DType::U8 => Routing::from_mask(device, choices.view(), spec)?,
        None => Routing::new(device, choices.view(), spec)?,
    };
    if multiple > 1 {
        routing.truncate(rows)?;
    }
    Ok(routing)
}

#[pyfunction]
pub fn gather(
    py: Python<'_>,
    out: Foreign,
    row_of_pair: Foreign,
    x: Foreign,
    choices: Foreign,
    bins: Option<Foreign>,
    sizes: Sizes,
    returns_map: bool,
) -> PyResult<()> {
    on_device!(py, x, |call| {
        let routing = plan(call, &choices, &bins, sizes)?;
        if returns_map {
            convert_into(&call.device, call.lend("map", &row_of_pair)?.output()?, routing.row_of_pair())?;
        }
        let (mut out, x) = (call.lend("out", &out)?, call.lend("x", &x)?);
        moe_core::gather_into(&call.device, out.output()?, x.view(), None, &routing)
    })
}

#[pyfunction]
pub fn combine(
    py: Python<'_>,
    out: Foreign,
    rows: Foreign,
    weights: Option<Foreign>,
    choices: Foreign,
    bins: Option<Foreign>,
    sizes: Sizes,
) -> PyResult<()> {
    on_device!(py, rows, |call| {
        let (routing, weights) = (plan(call, &choices, &bins, sizes)?, call.optional("weights", &weights)?);
        let (mut out, rows) = (call.lend("out", &out)?, call.lend("x", &rows)?);
        moe_core::combine_into(
            &call.device,
            out.output()?,
            rows.view(),
            weights.as_ref().map(Lent::view),
            &routing,
        )
    })
}

#[pyfunction]
pub fn combine_backward(
    py: Python<'_>,
    grad_rows: Foreign,
    grad_weights: Foreign,
    gradient: Foreign,
    rows: Foreign,
    weights: Foreign,
    choices: Foreign,
    bins: Option<Foreign>,
    sizes: Sizes,
) -> PyResult<()> {
    on_device!(py, rows, |call| {
        moe_core::combine_backward_into(
            &call.device,
            call.lend("out", &grad_rows)?.output()?,
            call.lend("out", &grad_weights)?.output()?,
            call.lend("gradient", &gradient)?.view(),
            call.lend("x", &rows)?.view(),
            call.lend("weights", &weights)?.view(),
            &plan(call, &choices, &bins, sizes)?,
        )
    })
}
