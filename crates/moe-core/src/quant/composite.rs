//! A first projection that is more than one stack of matrices: gate and up apart, or inputs in an order of their own.

use super::owned::OwnedWeights;
use crate::contract::{Device, MatmulOps, MatmulRequest, ReorderRequest, Runs};
use crate::internal::check::{Check, any, is};
use crate::{Error, OutputMode, Result, View, ViewMut, Weights};

/// Weights from [`Weights::gate_and_up`], [`OwnedWeights::gate_and_up`] or [`OwnedWeights::with_column_order`].
///
/// They are frozen. The core runs them as one product for each part, so a back end sees them only if it asks to: see
/// [`ExpertsOps::fuses_halves`](crate::contract::ExpertsOps::fuses_halves).
#[derive(Debug)]
pub struct Composite<'a, B: Device> {
    source: Source<'a, B>,
    is_transposed: bool,
}

#[derive(Debug)]
pub(super) enum Source<'a, B: Device> {
    Lent(&'a [Weights<'a, B>; 2]),
    Owned(&'a OwnedWeights<B>),
}

/// Some consecutive rows of each matrix.
pub(crate) struct Part<'a, B: Device> {
    /// They are neither composite nor transposed.
    pub weights: Weights<'a, B>,
    /// i32 `[2, E, inputs]`: the input that each stored column multiplies, and the stored column of each input.
    pub order: Option<View<'a, B>>,
}

impl<'a, B: Device> Composite<'a, B> {
    pub(super) fn new(source: Source<'a, B>) -> Self {
        Self { source, is_transposed: false }
    }

    pub(super) fn transpose(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    pub(crate) fn is_transposed(&self) -> bool {
        self.is_transposed
    }

    /// The gate's matrices and the up projection's, unless these are not two halves or have a column order.
    pub fn halves(&self) -> Option<[Weights<'a, B>; 2]> {
        match self.parts().as_slice() {
            [Part { weights: gate, order: None }, Part { weights: up, order: None }] => Some([*gate, *up]),
            _ => None,
        }
    }

    pub(crate) fn parts(&self) -> Vec<Part<'a, B>> {
        match self.source {
            Source::Lent(halves) => halves.iter().map(|&weights| Part { weights, order: None }).collect(),
            Source::Owned(owned) => owned.parts(),
        }
    }

    pub(crate) fn has_order(&self) -> bool {
        self.parts().iter().any(|part| part.order.is_some())
    }

    pub(super) fn stored_shape(&self) -> [usize; 3] {
        let parts = self.parts();
        let [matrices, outputs, inputs] = parts[0].weights.stored_shape();
        [matrices, outputs * parts.len(), inputs]
    }
}

/// Checks the two halves of a first projection.
pub(super) fn check_halves<B: Device>([gate, up]: [Weights<'_, B>; 2]) -> Result<()> {
    let check = Check("gate_and_up");
    for (name, half) in [("gate", gate), ("up", up)] {
        check
            .that(!half.is_quantized_and_transposed(), || format!("`{name}` is quantised and transposed"))?;
    }
    let [experts, width, hidden] =
        gate.shape(check, "gate", [any("experts"), any("width"), any("hidden")])?;
    up.shape(check, "up", [is("experts", experts), is("width", width), is("hidden", hidden)])?;
    check.extent("twice the width of `gate`", 2 * width).map(drop)
}

/// Scratch of `[rows, H]` in the tokens' dtype, for rows whose columns are in the stored order.
pub(crate) type Staging<'a, 'b, B> = Option<&'a mut ViewMut<'b, B>>;

/// [`MatmulOps::grouped_matmul`] for any weights. Those with a column order need `staging`, and all the groups.
pub(crate) fn project<B: MatmulOps>(
    device: &B,
    request: MatmulRequest<'_, B>,
    mut staging: Staging<'_, '_, B>,
) -> Result<()> {
    let Weights::Composite(composite) = request.weights else { return device.grouped_matmul(request) };
    let MatmulRequest { mut out, x, runs, local, bias, mode, .. } = request;
    for (index, Part { weights, order }) in composite.parts().into_iter().enumerate() {
        let rows = weights.stored_shape()[1];
        let reordering = match (order, staging.as_deref_mut()) {
            (None, _) => None,
            (Some(order), Some(staging)) => Some((order, staging)),
            (Some(_), None) => return Err(needs_staging()),
        };
        if !composite.is_transposed {
            let (out, bias) = (
                out.view_mut().narrow(1, index * rows, rows)?,
                bias.map(|bias| bias.narrow(1, index * rows, rows)),
            );
            let mut part =
                MatmulRequest { out, x, weights, runs, local: local.clone(), bias: bias.transpose()?, mode };
            if let Some((order, staging)) = reordering {
                let (out, order) = (staging.view_mut(), order.select(0)?);
                device.reorder_columns(ReorderRequest { out, x, order, runs, add: false })?;
                (part.x, part.runs) = (staging.view(), runs.ungathered());
            }
            device.grouped_matmul(part)?;
            continue;
        }
        // Each part sums over its own columns of `x`, and the later one adds to the earlier.
        let (x, weights, add) = (x.narrow(1, index * rows, rows)?, weights.transpose()?, index > 0);
        match reordering {
            None => {
                let (mode, bias) = if add { (OutputMode::Add, None) } else { (mode, bias) };
                let (out, local) = (out.view_mut(), local.clone());
                device.grouped_matmul(MatmulRequest { out, x, weights, runs, local, bias, mode })?;
            }
            Some((order, staging)) => {
                device.grouped_matmul(MatmulRequest::new(staging.view_mut(), x, weights, runs))?;
                let (out, x, order) = (out.view_mut(), staging.view(), order.select(1)?);
                device.reorder_columns(ReorderRequest { out, x, order, runs: runs.ungathered(), add })?;
            }
        }
    }
    Ok(())
}

/// Calls `multiply` with `request`, or with each half of it. Its weights have no column order, and are not transposed.
pub(crate) fn for_each_half<B: Device>(
    request: MatmulRequest<'_, B>,
    mut multiply: impl FnMut(MatmulRequest<'_, B>) -> Result<()>,
) -> Result<()> {
    let MatmulRequest { mut out, x, weights, runs, local, bias, mode } = request;
    for (index, part) in weights.parts().into_iter().enumerate() {
        let (weights, outputs) = (part.weights, part.weights.stored_shape()[1]);
        let out = out.view_mut().narrow(1, index * outputs, outputs)?;
        let bias = bias.map(|bias| bias.narrow(1, index * outputs, outputs)).transpose()?;
        multiply(MatmulRequest { out, x, weights, runs, local: local.clone(), bias, mode })?;
    }
    Ok(())
}

pub(crate) fn needs_staging() -> Error {
    Error::invalid(
        "grouped_matmul",
        "`weights` have a column order, which only the experts' first projection can have",
    )
}

impl<'a, B: Device> Runs<'a, B> {
    /// The same groups, for an input that has their rows.
    fn ungathered(self) -> Self {
        if let Self::Gathered(routing) = self { Self::Groups(routing.groups()) } else { self }
    }
}

impl<B: Device> Clone for Source<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Device> Copy for Source<'_, B> {}

impl<B: Device> Clone for Composite<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Device> Copy for Composite<'_, B> {}
