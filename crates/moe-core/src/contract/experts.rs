//! The expert MLP, composed from the primitives unless a back end fuses it.

use super::{ActivateRequest, Device, MatmulOps, MatmulRequest, PermuteOps, PermuteRequest};
use crate::{DType, Error, Experts, Layout, Result, Routing, View, ViewMut};

/// The experts of a layer. An empty `impl` works; override both methods together to fuse steps.
pub trait ExpertsOps: PermuteOps + MatmulOps {
    /// The scratch that [`experts`](Self::experts) will be given. It must not shrink as rows are added.
    fn experts_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        let ExpertsShape { rows, hidden, width, dtype } = shape;
        // The pre-activation stays f32, as it does in a fused kernel's registers.
        [(dtype, hidden), (DType::F32, 2 * width), (dtype, width)]
            .into_iter()
            .map(|(dtype, columns)| Layout::contiguous(dtype, &[rows, columns]))
            .collect()
    }

    /// See [`experts_into`](crate::experts_into).
    fn experts(&self, request: ExpertsRequest<'_, Self>) -> Result<()> {
        let ExpertsRequest { out, x, experts, weights, routing, mut scratch } = request;
        let [rows, projected, activated] = scratch.as_mut_slice() else {
            return Err(Error::invalid(
                "experts",
                "the back end overrides `experts_scratch` but not `experts`",
            ));
        };
        let (groups, activation) = (Some(routing.groups()), experts.activation());
        let (gate_up, down) = (experts.gate_up(), experts.down());
        self.gather(PermuteRequest { out: rows.into(), x: x.into(), weights: None, routing })?;
        self.grouped_matmul(MatmulRequest::plain(projected.into(), rows.view(), gate_up, groups))?;
        self.activate(ActivateRequest { out: activated.into(), x: projected.view(), activation })?;
        self.grouped_matmul(MatmulRequest::plain(rows.into(), activated.view(), down, groups))?;
        self.combine(PermuteRequest {
            out: out.into(),
            x: rows.view().into(),
            weights: Some(weights),
            routing,
        })
    }
}

/// The sizes that decide the scratch of [`ExpertsOps::experts`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ExpertsShape {
    /// The routing's rows.
    pub rows: usize,
    /// `H`.
    pub hidden: usize,
    /// `I`.
    pub width: usize,
    /// The dtype of the tokens.
    pub dtype: DType,
}

/// The arguments of [`ExpertsOps::experts`]. All floats are f32, f16 or bf16.
#[non_exhaustive]
pub struct ExpertsRequest<'a, B: Device> {
    /// Output: `[T, H]`.
    pub out: ViewMut<'a, B>,
    /// `[T, H]`.
    pub x: View<'a, B>,
    /// The MLPs, one for each group of the routing.
    pub experts: &'a Experts<'a, B>,
    /// `[T, K]`.
    pub weights: View<'a, B>,
    /// The plan.
    pub routing: &'a Routing<B>,
    /// One view for each layout of [`ExpertsOps::experts_scratch`], with arbitrary contents.
    pub scratch: Vec<ViewMut<'a, B>>,
}
