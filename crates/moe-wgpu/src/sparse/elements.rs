//! Ops that take each element on its own: arithmetic, and moving entries.

use moe_core::contract::Device;
use moe_core::{Result, View};
use moe_sparse::contract::{ElementwiseRequest, Index, MoveRequest, Movement, Operation};

use crate::shader::{ShaderEnum, shader_enum, sources};
use crate::{Wgpu, unsupported};

shader_enum! {
    /// What elements.wgsl does with each element.
    enum Map { Clear, Add, Multiply, Scale, Keep, Expand, Sample, Reorder }
}

#[derive(Clone, Copy)]
struct Elements<'a> {
    op: &'static str,
    out: View<'a, Wgpu>,
    x: View<'a, Wgpu>,
    other: Option<View<'a, Wgpu>>,
    index: Option<Index<'a, Wgpu>>,
    sources: Option<View<'a, Wgpu>>,
    number: f32,
}

impl<'a> Elements<'a> {
    fn new(op: &'static str, out: View<'a, Wgpu>, x: View<'a, Wgpu>) -> Self {
        Self { op, out, x, other: None, index: None, sources: None, number: 0.0 }
    }

    fn run(self, wgpu: &Wgpu, map: Map) -> Result<()> {
        let walked = if map == Map::Expand { self.x } else { self.out };
        let [batches, matrices, height, width] = std::array::from_fn(|axis| walked.shape()[axis]);
        wgpu.launch(self.op, sources!["sparse/elements"])
            .with_enum::<Map>()
            .constant("MAP", map.code())
            .by_entry(self.index)
            .input("sources", self.sources)
            .input("x", (map != Map::Clear).then_some(self.x))
            .input("other", self.other)
            .called(if map == Map::Keep { "mask" } else { "b" })
            .output("out", self.out)
            .quads(&["x", "out"], true)
            .number("matrices", matrices)
            .number("height", height)
            .number("width", width)
            .float("number", self.number)
            .run_flat(batches * matrices * height, width.div_ceil(4))
    }
}

pub(super) fn elementwise(wgpu: &Wgpu, request: ElementwiseRequest<'_, Wgpu>) -> Result<()> {
    const OP: &str = "elementwise";
    let (map, other, number) = match request.operation {
        Operation::Add(other) => (Map::Add, Some(other), 0.0),
        Operation::Multiply(other) => (Map::Multiply, Some(other), 0.0),
        Operation::Scale(factor) => (Map::Scale, None, factor),
        Operation::Keep(mask, fill) => (Map::Keep, Some(mask), fill),
        _ => return Err(unsupported(OP, "this operation")),
    };
    Elements { other, number, ..Elements::new(OP, request.out.view(), request.x) }.run(wgpu, map)
}

pub(super) fn move_entries(wgpu: &Wgpu, request: MoveRequest<'_, Wgpu>) -> Result<()> {
    let all = Elements::new("sparse", request.out.view(), request.x);
    match request.movement {
        Movement::Expand(index) => wgpu.batch(|| {
            all.run(wgpu, Map::Clear)?;
            Elements { index: Some(index), ..all }.run(wgpu, Map::Expand)
        }),
        Movement::Sample(index) => Elements { index: Some(index), ..all }.run(wgpu, Map::Sample),
        Movement::Reorder(order) => Elements { sources: Some(order), ..all }.run(wgpu, Map::Reorder),
        _ => Err(unsupported(all.op, "this movement")),
    }
}
