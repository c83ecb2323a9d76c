//! The conformance suite on the CPU alone, so that a cross build or a sanitizer's needs no GPU crate.

use moe_conformance::Suite;
use moe_cpu::Cpu;
use moe_cpu::InstructionSet::*;

fn main() {
    let own = if cfg!(target_arch = "aarch64") {
        vec![("neon", Neon), ("neon-bf16", NeonBf16)]
    } else {
        vec![("avx2", Avx2), ("avx512", Avx512), ("avx512-bf16", Avx512Bf16), ("amx", Amx)]
    };
    let sets = own.into_iter().chain([("portable", Portable)]);
    moe_conformance::run(sets.flat_map(|(name, set)| {
        let interleaving = Cpu::with_instructions(set).map(Cpu::with_interleaving);
        [
            Suite::new(name, Cpu::with_instructions(set)),
            Suite::new(&format!("{name}-interleaved"), interleaving).only("repacked"),
        ]
    }));
}
