//! The kernels that move rows.

use super::Packets;
use super::packets::ScaledMatrix;
use crate::jit::{Kernel, Program, source};
use crate::ops::arguments::{Matrix, Plan};

/// The output, the input, the weights, the plan and the number of columns.
type MoveParameters = (ScaledMatrix, ScaledMatrix, Matrix, Plan, i32);

/// A kernel whose warps each take one chunk of one token.
pub(super) trait RowMover: Kernel<Parameters = MoveParameters> {
    /// The chunks in a row of this many `columns`.
    fn chunks(self, columns: usize) -> usize;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Gather(pub Packets);

impl Kernel for Gather {
    type Parameters = MoveParameters;

    fn program(self) -> Program {
        self.0.program(source!("permute/gather.cu"), c"gather", Packets::DEPTH).set("COPY", self.0.copy)
    }
}

impl RowMover for Gather {
    fn chunks(self, columns: usize) -> usize {
        self.0.chunks(Packets::DEPTH, columns)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Combine {
    pub packets: Packets,
    pub add: bool,
    /// The packets of each row that a lane takes. It keeps several rows in flight, so these are few.
    depth: usize,
}

impl Combine {
    const DEPTH: usize = 2;
    const RESIDENT_WARPS: usize = 24;

    /// Work that cannot fill the card is cut smaller, so that more of it is in flight at once.
    pub fn new(packets: Packets, add: bool, [tokens, columns]: [usize; 2], multiprocessors: usize) -> Self {
        let fills = tokens * packets.chunks(Self::DEPTH, columns) >= Self::RESIDENT_WARPS * multiprocessors;
        Self { packets, add, depth: if fills { Self::DEPTH } else { 1 } }
    }
}

impl Kernel for Combine {
    type Parameters = MoveParameters;

    fn program(self) -> Program {
        self.packets.program(source!("permute/combine.cu"), c"combine", self.depth).set("ADD", self.add)
    }
}

impl RowMover for Combine {
    fn chunks(self, columns: usize) -> usize {
        self.packets.chunks(self.depth, columns)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct PairDot(pub Packets);

impl Kernel for PairDot {
    type Parameters = (Matrix, ScaledMatrix, ScaledMatrix, ScaledMatrix, Matrix, Plan, i32, i32);

    fn program(self) -> Program {
        self.0.program(source!("permute/pair_dot.cu"), c"pair_dot", Packets::DEPTH)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Scales(pub Packets);

impl Kernel for Scales {
    type Parameters = (Matrix, Matrix, i32, i32, i32, f32);

    fn program(self) -> Program {
        self.0.program(source!("permute/scales.cu"), c"scales", Packets::DEPTH)
    }
}

#[cfg(test)]
pub(in crate::ops) fn programs() -> Vec<Program> {
    let mut programs = Vec::from_iter(Packets::all().into_iter().map(Gather).map(Program::of));
    for (turn, packets) in Packets::all().into_iter().filter(|packets| !packets.copy).enumerate() {
        let combine = Combine { packets, add: packets.width % 8 == 0, depth: 1 + turn % Combine::DEPTH };
        programs.extend([Program::of(combine), Program::of(PairDot(packets))]);
    }
    programs.extend(Packets::all_alike().map(Scales).map(Program::of));
    programs
}
