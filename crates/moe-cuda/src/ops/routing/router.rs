//! The fused router: when a layer takes it, and its launch.

use moe_core::contract::{PlanOutputs, PlanRule, RouterRequest, RoutingOps};
use moe_core::{DType, Result};

use super::is_unpadded;
use super::kernels::{self, CHOICE_HEADERS, Gate};
use crate::Cuda;
use crate::jit::{Kernel, Program, cuda_struct, source};
use crate::ops::arguments::{LIST_WINDOW, Matrix, has_lists};

const THREADS: usize = 512;
/// The largest cluster that every card with clusters has.
const CLUSTER: usize = 8;
/// The inputs that a warp takes at once.
const STEP: usize = 32;
/// A thread stands for an expert.
const MAX_EXPERTS: usize = THREADS;
/// With more experts, a large tile's partial sums would not fit in shared memory.
const MAX_EXPERTS_OF_LARGE_TILE: usize = 256;
const SMALL_TILE: usize = 16;
const LARGE_TILE: usize = 32;

cuda_struct! {
    /// routing/router.cu explains the fields.
    pub(crate) struct RouterProblem {
        logits: Matrix,
        ids: Matrix,
        weights: Matrix,
        x: Matrix,
        router: Matrix,
        router_bias: Matrix,
        selection_bias: Matrix,
        plan: kernels::PlanOutputs,
        gate: Gate,
        tokens: i32,
        hidden: i32,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Router {
    /// Of the tokens and the router.
    dtype: DType,
    /// A power of two, from 16 on.
    max_experts: usize,
    /// The tokens of a cluster.
    tile: usize,
    grouped: bool,
}

impl Kernel for Router {
    type Parameters = (RouterProblem,);

    fn program(self) -> Program {
        Program::new(source!("routing/router.cu"), c"router")
            .headers(CHOICE_HEADERS)
            .set("DTYPE", self.dtype)
            .set("MAX_EXPERTS", self.max_experts)
            .set("TOKENS", self.tile)
            .set("GROUPED", self.grouped)
            .set("TEAM", 32usize)
            .cluster(CLUSTER)
            .threads("THREADS", THREADS)
            .expect("STEP", STEP)
            .expect("MAX_PLANNED_CHOICES", LIST_WINDOW)
    }
}

impl Router {
    fn choose(cuda: &Cuda, problem: &RouterProblem, dtype: DType) -> Option<Self> {
        let RouterProblem { x, router, gate, .. } = problem;
        let [tokens, hidden, experts] =
            [problem.tokens, problem.hidden, gate.experts].map(|size| size as usize);
        // A second wave of clusters would be slower than a GEMM. A cluster's multiprocessors must be neighbours, so only
        // some are sure to take part in the first.
        let is_one_wave = |tile| tokens.div_ceil(tile) * CLUSTER <= cuda.context.multiprocessors * 3 / 4;
        // The large tile is slower, but spares a few tokens the planner's launch.
        let wants_large = (SMALL_TILE + 1..=LARGE_TILE).contains(&tokens) || !is_one_wave(SMALL_TILE);
        let tile = if wants_large && experts <= MAX_EXPERTS_OF_LARGE_TILE { LARGE_TILE } else { SMALL_TILE };
        let suits = cuda.context.target.features >= 90
            && dtype.size() == 2
            && x.dtype == router.dtype
            && x.aligned != 0
            && router.aligned != 0
            && hidden.is_multiple_of(STEP)
            && experts <= MAX_EXPERTS
            && is_one_wave(tile);
        let max_experts = experts.next_power_of_two().max(16);
        suits.then_some(Self { dtype, max_experts, tile, grouped: gate.group_count > 0 })
    }
}

pub(super) fn launch(
    cuda: &Cuda,
    mut request: RouterRequest<'_, Cuda>,
    out: PlanOutputs<'_, Cuda>,
    rule: PlanRule,
) -> Result<()> {
    let (arguments, [tokens, hidden]) = (cuda.arguments("layer"), [0, 1].map(|axis| request.x.shape()[axis]));
    let ([ids, weights, logits, selection_bias], gate) = cuda.top_k_arguments(&request.top_k())?;
    let mut problem = RouterProblem {
        logits,
        ids,
        weights,
        x: arguments.matrix("x", request.x)?,
        router: arguments.matrix("router", request.router)?,
        router_bias: arguments.optional("router_bias", request.router_bias)?,
        selection_bias,
        plan: kernels::PlanOutputs::default(),
        gate,
        tokens: tokens as i32,
        hidden: hidden as i32,
    };
    let Some(kernel) = Router::choose(cuda, &problem, request.x.dtype()).filter(|_| tokens > 0) else {
        return request.in_steps(cuda, out, rule);
    };
    let plans = tokens <= kernel.tile && is_unpadded(rule) && !has_lists(request.rule.top_k);
    if plans {
        problem.plan = cuda.plan_outputs(&out)?;
    }
    // SAFETY: the core checked the shapes and the gate, and `choose` the alignment and the number of experts. The kernel
    // plans only for one cluster, whose pairs fit its table and have a row each.
    unsafe { cuda.launch(kernel, tokens.div_ceil(kernel.tile) * CLUSTER, (problem,))? };
    if plans { Ok(()) } else { cuda.plan(request.plan(out, rule)) }
}

#[cfg(test)]
pub(in crate::ops) fn programs(target: crate::jit::nvrtc::Target) -> Vec<Program> {
    let kernels = [
        Router { dtype: DType::F16, max_experts: 16, tile: LARGE_TILE, grouped: false },
        Router { dtype: DType::BF16, max_experts: 128, tile: SMALL_TILE, grouped: false },
        Router {
            dtype: DType::BF16,
            max_experts: MAX_EXPERTS_OF_LARGE_TILE,
            tile: LARGE_TILE,
            grouped: true,
        },
        Router { dtype: DType::BF16, max_experts: MAX_EXPERTS, tile: SMALL_TILE, grouped: true },
    ];
    kernels.into_iter().filter(|_| target.features >= 90).map(Program::of).collect()
}
