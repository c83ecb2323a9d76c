//! The conformance suite on the Arm kernels alone, so that a cross build needs no GPU crate.

use moe_conformance::Suite;
use moe_cpu::Cpu;
use moe_cpu::InstructionSet::{Neon, NeonBf16};

fn main() {
    let sets = [("neon", Neon), ("neon-bf16", NeonBf16)];
    moe_conformance::run(sets.map(|(name, set)| Suite::new(name, Cpu::with_instructions(set))));
}
