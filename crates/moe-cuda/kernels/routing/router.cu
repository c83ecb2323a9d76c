// The fused router, for few tokens: its matmul, top-k and the plan in one launch. Latency is all that matters here.
//
// A cluster takes TOKENS tokens, and its blocks talk through shared memory:
//   1. Each block multiplies a share of the inputs, and sends the partial logits to the block that owns their token.
//   2. The owner adds them in a fixed order, and one of its warps chooses the token's experts.
//   3. If there is only one cluster, the choices go to one of its blocks, which makes the plan.
//
// The host sets DTYPE, of the tokens and the router; MAX_EXPERTS, a power of two; TOKENS; and CLUSTER. Rows of both
// operands start on 16 bytes, and have a multiple of STEP inputs.
#include "ptx/cluster.cuh"
#include "routing/choice.cuh"
#include "routing/plan_outputs.cuh"

constexpr int WARPS = 16, THREADS = 32 * WARPS, MAX_PLANNED_CHOICES = 16;
// A warp multiplies a strip of experts, a step at a time, with a batch of steps in flight.
constexpr int STRIP = 16, STEP = 32, BATCH = 64 / TOKENS;
// With few experts, warps share a strip and take turns along the inputs, as the blocks do.
constexpr int STRIPS = MAX_EXPERTS / STRIP, SHARERS = STRIPS >= WARPS ? 1 : STRIPS * 2 == WARPS ? 2 : 4;
constexpr int PARTS = CLUSTER * SHARERS, ROUNDS = divide_up(STRIPS, WARPS);
// Block b owns the tokens b, b + CLUSTER and so on, each in a slot. Those are the rows that one lane accumulates.
constexpr int SLOTS = TOKENS / CLUSTER;
// The block with the fewest tokens of its own.
constexpr int PLANNER = CLUSTER - 1;
static_assert(CLUSTER == 8 && (TOKENS == 16 || TOKENS == 32) && TEAM == 32);
static_assert(THREADS % MAX_EXPERTS == 0 && TOKENS * MAX_PLANNED_CHOICES <= THREADS);

struct RouterProblem {
    // The first three are outputs. Either bias may be absent.
    Matrix logits, ids, weights, x, router, router_bias, selection_bias;
    // Null unless the kernel makes the plan.
    PlanOutputs plan;
    Gate gate;
    int tokens, hidden;
};

struct Shared {
    // The sum over the parts replaces the first.
    alignas(16) float partials[SLOTS][PARTS][MAX_EXPERTS];
    KeyCache caches[GROUPED ? SLOTS : 1];
    int choices[TOKENS * MAX_PLANNED_CHOICES];
    // For each expert, a bit for each token that chose it.
    uint32 choosers[MAX_EXPERTS];
    int starts_in_warp[MAX_EXPERTS], warp_totals[WARPS];
    uint64 barriers[2];

    Barrier partials_arrived() const { return {shared_address(&barriers[0])}; }
    Barrier choices_arrived() const { return {shared_address(&barriers[1])}; }
};

// A lane's logits: four adjacent experts, for one token of each slot.
struct Accumulators {
    float values[SLOTS / 2][2][4] = {};

    float4 of_slot(int slot) const {
        const auto& [low, high] = values[slot / 2];
        const int row = slot % 2 * 2;
        return {low[row], low[row + 1], high[row], high[row + 1]};
    }
};

// Tokens are the left operand. A lane loads 8 adjacent inputs of both operands, which is not the order of a fragment,
// but the sums are the same. Rows past the last repeat that.
inline Accumulators multiply(const RouterProblem& problem, int first_token, int tokens, int strip, int part) {
    const int row = lane_index() / 4, offset = lane_index() % 4 * 16, steps = problem.hidden / STEP;
    const char *experts[2], *sources[SLOTS];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int expert = strip * STRIP + row / 2 * 4 + 2 * half + row % 2;
        experts[half] = problem.router.at(min(expert, problem.gate.experts - 1), 0) + offset;
    }
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
        sources[slot] = problem.x.at(first_token + min(slot * CLUSTER + row, tokens - 1), 0) + offset;
    }
    Accumulators accumulators;
#pragma unroll 1
    for (int first = part * BATCH; first < steps; first += PARTS * BATCH) {
        uint4 right[BATCH][2], left[BATCH][SLOTS];
#pragma unroll
        for (int step = 0; step < BATCH; ++step) {
            const uint32 byte = min(first + step, steps - 1) * (STEP * 2);
#pragma unroll
            for (int half = 0; half < 2; ++half) right[step][half] = *(const uint4*)(experts[half] + byte);
#pragma unroll
            for (int slot = 0; slot < SLOTS; ++slot) left[step][slot] = *(const uint4*)(sources[slot] + byte);
        }
#pragma unroll
        for (int step = 0; step < BATCH; ++step) {
            // Both operands are cleared, since zero times infinity is NaN. A branch would hold back the step's loads.
            const uint32 mask = step == 0 || first + step < steps ? ~0u : 0;
#pragma unroll
            for (int index = 0; index < SLOTS; ++index) {
                const uint4 upper = left[step][index / 2 * 2], lower = left[step][index / 2 * 2 + 1],
                            weights = right[step][index % 2];
                auto& sums = accumulators.values[index / 2][index % 2];
                mma<DTYPE>(sums, {upper.x & mask, lower.x & mask, upper.y & mask, lower.y & mask}, weights.x & mask,
                           weights.y & mask);
                mma<DTYPE>(sums, {upper.z & mask, lower.z & mask, upper.w & mask, lower.w & mask}, weights.z & mask,
                           weights.w & mask);
            }
        }
    }
    return accumulators;
}

// A plan without padding. A token chooses an expert at most once, so a pair's rank in its group is a count of bits.
inline void make_plan(const RouterProblem& problem, Shared& shared) {
    const PlanOutputs& out = problem.plan;
    const int pair = threadIdx.x, expert = threadIdx.x, warp = threadIdx.x / 32;
    const uint32 token = (uint32)pair / problem.gate.top_k;
    const bool has_pair = token < problem.tokens;
    shared.choices_arrived().wait(0);
    const int chosen = has_pair ? shared.choices[pair] : 0;
    if (has_pair) atomicOr(&shared.choosers[chosen], 1u << token);
    __syncthreads();

    const int count = expert < MAX_EXPERTS ? __popc(shared.choosers[expert]) : 0, through = warp_inclusive_sum(count);
    if (expert < MAX_EXPERTS) shared.starts_in_warp[expert] = through - count;
    if (lane_index() == 31) shared.warp_totals[warp] = through;
    __syncthreads();

    auto start_of = [&](int expert) {
        int start = shared.starts_in_warp[expert];
#pragma unroll
        for (int other = 0; other < MAX_EXPERTS / 32; ++other)
            start += other < expert / 32 ? shared.warp_totals[other] : 0;
        return start;
    };
    if (expert < problem.gate.experts)
        out.starts[expert] = start_of(expert), out.lengths[expert] = out.counts[expert] = count;
    if (has_pair) {
        const int row = start_of(chosen) + __popc(shared.choosers[chosen] & ((1u << token) - 1));
        out.row_of_pair[pair] = row, out.pair_of_row[row] = pair;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) router(const RouterProblem problem) {
    __shared__ Shared shared;
    const Gate& gate = problem.gate;
    const int block = rank_in_cluster(), lane = lane_index(), warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const int first_token = blockIdx.x / CLUSTER * TOKENS, tokens = min(problem.tokens - first_token, TOKENS);
    const int owned = (tokens + CLUSTER - 1 - block) / CLUSTER, strips = divide_up(gate.experts, STRIP);
    const int expert = threadIdx.x % MAX_EXPERTS;
    const bool plans = problem.plan.starts;
    if (threadIdx.x == 0) {
        shared.partials_arrived().initialize(1), shared.choices_arrived().initialize(1);
        shared.partials_arrived().arrive_expecting(owned * PARTS * strips * STRIP * sizeof(float));
        if (plans && block == PLANNER) shared.choices_arrived().arrive_expecting(tokens * gate.top_k * sizeof(int));
        Barrier::publish_initialization();
    }
    if (threadIdx.x < MAX_EXPERTS) shared.choosers[expert] = 0;
    __syncthreads();
    arrive_in_cluster();
    wait_for_earlier_kernels();

    // The biases are asked for now, so that they arrive with the weights.
    if (problem.router_bias.data && expert < gate.experts) prefetch(problem.router_bias.at(0, expert));
    if (problem.selection_bias.data && expert < gate.experts) prefetch(problem.selection_bias.at(0, expert));
    const int part = warp % SHARERS * CLUSTER + block;
    auto strip_of = [&](int round) { return round * WARPS + warp / SHARERS; };
    Accumulators accumulators[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
        if (strip_of(round) < strips)
            accumulators[round] = multiply(problem, first_token, tokens, strip_of(round), part);
    }
    // No block may be sent anything before its barriers are ready.
    wait_for_cluster();
#pragma unroll
    for (int index = 0; index < ROUNDS * SLOTS; ++index) {
        const int strip = strip_of(index / SLOTS), slot = index % SLOTS;
        if (strip >= strips || slot * CLUSTER + lane / 4 >= tokens) continue;
        auto& to = (float4&)shared.partials[slot][part][strip * STRIP + lane % 4 * 4];
        send(lane / 4, to, accumulators[index / SLOTS].of_slot(slot), shared.partials_arrived());
    }

    const bool has_bias = problem.router_bias.data && expert < gate.experts;
    const float bias = has_bias ? load_wide(problem.router_bias.at(0, expert), problem.router_bias.dtype) : 0;
    shared.partials_arrived().wait(0);
#pragma unroll 1
    for (int slot = threadIdx.x / MAX_EXPERTS; slot < owned && expert < gate.experts; slot += THREADS / MAX_EXPERTS) {
        float logit = 0;
#pragma unroll
        for (int part = 0; part < PARTS; ++part) logit += shared.partials[slot][part][expert];
        logit += bias;
        shared.partials[slot][0][expert] = *(float*)problem.logits.at(first_token + slot * CLUSTER + block, expert) =
            logit;
    }
    __syncthreads();

    if (warp < owned) {
        const int token = warp * CLUSTER + block;
        auto logit = [&](int expert) { return shared.partials[warp][0][expert]; };
        auto announce = [&](int choice) {
            if (plans && lane < gate.top_k)
                send(PLANNER, shared.choices[token * gate.top_k + lane], choice, shared.choices_arrived());
        };
        choose(problem.ids, problem.weights, first_token + token, logit, problem.selection_bias, gate,
               shared.caches[GROUPED ? warp : 0], announce);
    }
    if (plans && block == PLANNER) make_plan(problem, shared);
}
