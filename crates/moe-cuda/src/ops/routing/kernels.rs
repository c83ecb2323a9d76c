//! The kernels of the router and the planner, and their parameters.

use std::ffi::CStr;

use moe_core::DType;

use crate::jit::{DEFAULT_THREADS, Kernel, Program, Source, cuda_enum, cuda_struct, fixed_kernel, source};
use crate::ops::arguments::{LIST_WINDOW, Matrix};
use crate::ops::counting_sort::{self, Sizes};
use crate::ops::index;

pub(crate) const SCORES_HEADER: Source = source!("routing/scores.cuh");
pub(super) const CHOICE_HEADERS: &[Source] =
    &[SCORES_HEADER, source!("routing/choice.cuh"), source!("routing/plan_outputs.cuh")];

/// What [`Route`] takes: a token for each of its warps, and the size of its table.
pub(super) const MAX_ROUTED_TOKENS: usize = 16;
pub(super) const MAX_ROUTED_PAIRS: usize = 128;

cuda_enum! {
    /// How a logit becomes a score.
    pub(crate) enum ScoreKind {
        Softmax,
        Sigmoid,
        SqrtSoftplus,
    }
}

cuda_struct! {
    pub(crate) struct Gate {
        pub experts: i32,
        pub top_k: i32,
        pub score: ScoreKind,
        pub renormalize: i32,
        pub ranks_by_logit: i32,
        pub group_count: i32,
        pub kept_groups: i32,
        pub best_two: i32,
        pub scale: f32,
    }
}

cuda_struct! {
    pub(crate) struct PlanProblem {
        pub sizes: Sizes,
        pub choices: Matrix,
        pub bins: Matrix,
        pub row_of_pair: u64,
        pub pair_of_row: u64,
        pub starts: u64,
        pub lengths: u64,
        pub counts: u64,
        pub first_positions: u64,
        pub top_k: i32,
        pub rows: i32,
    }
}

cuda_struct! {
    #[derive(Default)]
    pub(crate) struct PlanOutputs {
        pub row_of_pair: u64,
        pub pair_of_row: u64,
        pub starts: u64,
        pub lengths: u64,
        pub counts: u64,
    }
}

cuda_enum! {
    /// The form in which the planner gets each token's experts.
    pub(crate) enum ChoiceKind {
        Ids,
        Mask,
        Sorted,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TopK {
    pub logits: DType,
    pub grouped: bool,
    /// The lanes that share a token.
    pub team: usize,
}

impl TopK {
    fn program_of(self, entry: &'static CStr) -> Program {
        Program::new(source!("routing/top_k.cu"), entry)
            .headers(CHOICE_HEADERS)
            .set("LOGITS", self.logits)
            .set("GROUPED", self.grouped)
            .set("TEAM", self.team)
    }
}

impl Kernel for TopK {
    type Parameters = (Matrix, Matrix, Matrix, Matrix, Gate, i32);

    fn program(self) -> Program {
        self.program_of(c"top_k")
    }
}

/// Top-k and the routing plan in one block, for a few tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Route {
    pub grouped: bool,
}

impl Kernel for Route {
    type Parameters = (Matrix, Matrix, Matrix, Matrix, Gate, i32, PlanOutputs);

    fn program(self) -> Program {
        TopK { logits: DType::F32, grouped: self.grouped, team: 32 }
            .program_of(c"route")
            .threads("ROUTE_THREADS", 32 * MAX_ROUTED_TOKENS)
            .expect("MAX_ROUTED_PAIRS", MAX_ROUTED_PAIRS)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TopKBackward {
    pub team: usize,
}

impl Kernel for TopKBackward {
    type Parameters = (Matrix, Matrix, Matrix, Matrix, Matrix, Gate, i32);

    fn program(self) -> Program {
        Program::new(source!("routing/top_k_backward.cu"), c"top_k_backward")
            .headers(&[SCORES_HEADER])
            .set("TEAM", self.team)
    }
}

fixed_kernel!(pub(super) WeighChoices(Matrix, Matrix, Matrix, Matrix, Gate, i32) =
    Program::new(source!("routing/weigh_choices.cu"), c"weigh_choices").headers(&[SCORES_HEADER]));

fn plan_program(entry: &'static CStr, kind: ChoiceKind) -> Program {
    counting_sort::program(source!("routing/plan.cu"), entry)
        .set("CHOICES", kind)
        .expect("LIST_WINDOW", LIST_WINDOW)
}

/// The two launches of the planner's counting sort.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum PlanKernel {
    CountPairs(ChoiceKind),
    PlacePairs(ChoiceKind),
}

impl Kernel for PlanKernel {
    type Parameters = (PlanProblem,);

    fn program(self) -> Program {
        match self {
            Self::CountPairs(kind) => plan_program(c"count_pairs", kind),
            Self::PlacePairs(kind) => plan_program(c"place_pairs", kind),
        }
    }
}

fixed_kernel!(pub(super) FindFirstPositions(PlanProblem, i32) = plan_program(c"find_first_positions", ChoiceKind::Sorted));
fixed_kernel!(pub(super) ListPairs(u64, u64, i32, i32) =
    plan_program(c"list_pairs", ChoiceKind::Mask).threads("LIST_THREADS", DEFAULT_THREADS));
fixed_kernel!(pub(super) MakeGroups(u64, u64, Matrix, i32, i32, i32) = index::program(c"make_groups"));
fixed_kernel!(pub(super) LimitSequences(u64, u64, i32, i32, i32, i32) = index::program(c"limit_sequences"));

#[cfg(test)]
pub(in crate::ops) fn programs() -> Vec<Program> {
    let mut programs = vec![
        Program::of(FindFirstPositions),
        Program::of(ListPairs),
        Program::of(MakeGroups),
        Program::of(LimitSequences),
        Program::of(Route { grouped: true }),
    ];
    for kind in [ChoiceKind::Ids, ChoiceKind::Mask, ChoiceKind::Sorted] {
        programs.extend([PlanKernel::CountPairs(kind), PlanKernel::PlacePairs(kind)].map(Program::of));
    }
    for (logits, team) in [(DType::F32, 8), (DType::F16, 16), (DType::BF16, 32)] {
        programs.extend(
            [TopK { logits, grouped: false, team }, TopK { logits, grouped: true, team: 32 }]
                .map(Program::of),
        );
        programs.push(Program::of(TopKBackward { team }));
    }
    programs.push(Program::of(WeighChoices));
    programs
}
