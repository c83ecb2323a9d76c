//! Ops that take each element on its own: arithmetic, and moving entries.

use moe_core::{DType, Result, View};
use moe_sparse::contract::{ElementwiseRequest, MoveRequest, Movement, Operation};

use super::kernels::{Common, ELEMENTS_PER_THREAD, Elements, Elementwise, Map};
use super::operands::{Index, Stack, sources};
use crate::Cuda;
use crate::runtime::launch::blocks_for_threads;

impl Elements {
    /// Takes each element of `walked`.
    fn run(self, cuda: &Cuda, map: Map, dtypes: [DType; 3], walked: View<'_, Cuda>) -> Result<()> {
        let (count, shape) = (walked.layout().element_count(), walked.shape());
        let all = Self { count: count as i64, shape: std::array::from_fn(|axis| shape[axis] as i32), ..self };
        let block = if matches!(map, Map::Expand | Map::Sample | Map::Reorder) { shape[3] } else { 1 };
        let kernel = Elementwise { common: Common { dtypes, block }, map };
        // SAFETY: the core checked the shapes, and any pattern is valid.
        unsafe { cuda.launch(kernel, blocks_for_threads(count.div_ceil(ELEMENTS_PER_THREAD)), (all,)) }
    }
}

/// Whether a position times the last stride finds each element of all `views`.
fn is_flat(views: &[View<'_, Cuda>]) -> i32 {
    views.iter().all(|view| view.layout().is_contiguous()).into()
}

pub(super) fn elementwise(cuda: &Cuda, request: ElementwiseRequest<'_, Cuda>) -> Result<()> {
    let (arguments, out, x) = (cuda.arguments("elementwise"), request.out.view(), request.x);
    let (map, other, number) = match request.operation {
        Operation::Add(other) => (Map::Add, other, 0.0),
        Operation::Multiply(other) => (Map::Multiply, other, 0.0),
        Operation::Scale(factor) => (Map::Scale, x, factor),
        Operation::Keep(mask, fill) => (Map::Keep, mask, fill),
        _ => return Err(arguments.unsupported("this operation")),
    };
    let all = Elements {
        out: Stack::new(arguments, "out", out)?,
        x: Stack::new(arguments, "a", x)?,
        other: Stack::new(arguments, if map == Map::Keep { "mask" } else { "b" }, other)?,
        is_flat: is_flat(&[out, x, other]),
        number,
        ..Elements::default()
    };
    all.run(cuda, map, [out.dtype(), x.dtype(), if map == Map::Keep { x } else { other }.dtype()], out)
}

pub(super) fn move_entries(cuda: &Cuda, request: MoveRequest<'_, Cuda>) -> Result<()> {
    let (arguments, out, x) = (cuda.arguments("sparse"), request.out.view(), request.x);
    let (dtypes, batches) = ([out.dtype(), x.dtype(), x.dtype()], out.shape()[0]);
    let all = Elements {
        out: Stack::new(arguments, "out", out)?,
        x: Stack::new(arguments, "x", x)?,
        ..Elements::default()
    };
    let on = |index| Index::new(arguments, index, batches).map(|index| Elements { index, ..all });
    match request.movement {
        Movement::Expand(index) => {
            let expand = on(index)?;
            Elements { is_flat: is_flat(&[out]), ..all }.run(cuda, Map::Clear, [out.dtype(); 3], out)?;
            expand.run(cuda, Map::Expand, dtypes, x)
        }
        Movement::Sample(index) => on(index)?.run(cuda, Map::Sample, dtypes, out),
        Movement::Reorder(order) => {
            Elements { sources: sources(arguments, Some(order))?, ..all }.run(cuda, Map::Reorder, dtypes, out)
        }
        _ => Err(arguments.unsupported("this movement")),
    }
}
