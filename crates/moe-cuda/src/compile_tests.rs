//! Every kernel must compile for every card, and none may compile against a Rust declaration that differs from its own.

use moe_core::Result;
use rayon::prelude::*;

use crate::jit::nvrtc::{Nvrtc, Target};
use crate::jit::{Kernel, Program, cuda_struct};
use crate::{ops, sparse};

const OTHER_CARDS: [u32; 4] = [75, 89, 100, 120];

#[test]
#[ignore = "needs NVRTC 12.9 or later"]
fn every_kernel_compiles() {
    // Errors in the source show without the optimiser's slow passes, in a third of the time.
    let quickly = ["--Ofast-compile=mid"];
    // Cards without wgmma have kernels of their own, and running those on a newer card hides what sm_80 lacks.
    compile_for(&[80, 90], 1, &quickly);
    // The other cards have few kernels that those two lack, so they get a sample.
    compile_for(&OTHER_CARDS, 7, &quickly);
}

#[test]
#[ignore = "needs NVRTC 12.8 or later, and minutes"]
fn every_kernel_optimises() {
    compile_for(&[80, 90], 1, &[]);
    compile_for(&OTHER_CARDS, 1, &[]);
    let nvrtc = Nvrtc::find(None).unwrap();
    let hopper = nvrtc.target(90, 90).unwrap();
    ops::quantized_tiles().par_iter().for_each(|program| check(&nvrtc, program, hopper, &[]));
}

#[test]
#[ignore = "needs NVRTC 12 or later"]
fn every_kernel_compiles_only_against_its_own_interface() {
    cuda_struct! {
        struct Span {
            data: u64,
            first: i32,
            count: i32,
            step: f32,
        }
    }
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    struct Probe(&'static str);
    impl Kernel for Probe {
        type Parameters = (Span, i32);

        fn program(self) -> Program {
            Program::new(("probe.cu", self.0), c"probe")
        }
    }

    let nvrtc = Nvrtc::find(None).unwrap();
    let target = nvrtc.target(90, 90).unwrap();
    let right = r#"#include "common/matrix.cuh"
        constexpr int THREADS = 256;
        struct Span { char* data; int first, count; float step; };
        extern "C" __global__ void probe(const Span span, const int rows) {}"#;
    let attempt = |text: String| compile(&nvrtc, &Program::of(Probe(text.leak())), target, &[]);
    attempt(right.into()).unwrap();
    for (old, new, complaint) in [
        ("first, count", "count, first", "OFFSET_OF(Span, first)"),
        ("float step", "int step", "Span::step"),
        ("float step", "float step, in_the_padding", "binding"),
        ("const int rows", "const int64 rows", "void(Span, int)"),
        (", const int rows", "", "void(Span, int)"),
        ("256", "128", "THREADS == 256"),
    ] {
        let error = attempt(right.replace(old, new)).unwrap_err().to_string();
        assert!(error.contains(complaint), "with `{new}` for `{old}`: {error}");
    }
}

#[test]
#[ignore = "needs NVRTC 12 or later"]
fn every_kernel_compiles_after_an_earlier_device_is_dropped() {
    let (first, second) = (Nvrtc::find(None).unwrap(), Nvrtc::find(None).unwrap());
    drop(first);
    check(&second, &Program::of(ops::ClearCounters), second.target(90, 90).unwrap(), &[]);
}

/// Every `step`-th program of these cards, with these `extra` options.
fn compile_for(cards: &[u32], step: usize, extra: &[&str]) {
    let nvrtc = Nvrtc::find(None).unwrap();
    for &card in cards {
        let target = nvrtc.target(card, card).unwrap();
        assert!(target.machine_code, "NVRTC {} does not know sm_{card}", nvrtc.version());
        // One compile checks all the entry points of a file.
        let mut programs: Vec<Program> = Vec::new();
        for program in ops::programs(target).into_iter().chain(sparse::programs(target)) {
            if !programs.iter_mut().any(|known| known.absorb(&program)) {
                programs.push(program);
            }
        }
        programs.par_iter().step_by(step).for_each(|program| check(&nvrtc, program, target, extra));
    }
}

fn check(nvrtc: &Nvrtc, program: &Program, target: Target, extra: &[&str]) {
    let (image, log) = compile(nvrtc, program, target, extra).unwrap_or_else(|error| panic!("{error}"));
    let entry = program.entry.to_bytes_with_nul();
    assert!(image.windows(entry.len()).any(|bytes| bytes == entry), "{:?} is missing", program.entry);
    // With these numbers ptxas says that it serialised wgmmas or ignored a register budget, which costs 10 to 20%.
    let is_slow = extra.is_empty() && log.contains("C75");
    assert!(!is_slow, "{log}\n{}", program.with_texts(|_, headers| headers[headers.len() - 1].1.to_string()));
}

fn compile(nvrtc: &Nvrtc, program: &Program, target: Target, extra: &[&str]) -> Result<(Vec<u8>, String)> {
    let options = Vec::from_iter(target.options().into_iter().chain(extra.iter().map(ToString::to_string)));
    program.with_texts(|main, headers| nvrtc.compile(main, headers, &options, target))
}
