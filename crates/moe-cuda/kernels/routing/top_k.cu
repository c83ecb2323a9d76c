// Top-k on logits in memory, alone or with the plan. The host sets LOGITS, their dtype.
#include "routing/choice.cuh"
#include "routing/plan_outputs.cuh"

constexpr int THREADS = 256, ROUTE_THREADS = 512;

template <int WARPS>
void choose_all(const Matrix& ids, const Matrix& weights, const Matrix& logits, const Matrix& bias, const Gate& gate,
                int tokens) {
    __shared__ KeyCache caches[WARPS];
    wait_for_earlier_kernels();
    for_each_token<TEAM>(tokens, [&](int64 token) {
        auto logit = [&](int expert) { return load_float(logits.at(token, expert), LOGITS); };
        choose(ids, weights, token, logit, bias, gate, caches[threadIdx.x / 32], [](int) {});
    });
}

extern "C" __global__ void __launch_bounds__(THREADS, 4)
top_k(const Matrix ids, const Matrix weights, const Matrix logits, const Matrix bias, const Gate gate,
      const int tokens) {
    choose_all<THREADS / 32>(ids, weights, logits, bias, gate, tokens);
}

constexpr int MAX_ROUTED_PAIRS = 128;

// Top-k and a plan without padding, in one block. So few pairs need no sort: each counts those that come before
// it.
extern "C" __global__ void __launch_bounds__(ROUTE_THREADS)
route(const Matrix ids, const Matrix weights, const Matrix logits, const Matrix bias, const Gate gate, const int tokens,
      const PlanOutputs out) {
    __shared__ int chosen[MAX_ROUTED_PAIRS];
    choose_all<ROUTE_THREADS / 32>(ids, weights, logits, bias, gate, tokens);
    __syncthreads();
    const int pairs = tokens * gate.top_k;
    if (threadIdx.x < pairs) {
        chosen[threadIdx.x] = *(const int*)ids.at(threadIdx.x / gate.top_k, threadIdx.x % gate.top_k);
    }
    __syncthreads();
    // An item is a pair, or after those an expert.
    for (int item = threadIdx.x; item < pairs + gate.experts; item += blockDim.x) {
        const int expert = item < pairs ? chosen[item] : item - pairs;
        int lower = 0, equal = 0;
#pragma unroll 8
        for (int other = 0; other < pairs; ++other) {
            lower += chosen[other] < expert, equal += chosen[other] == expert && other < item;
        }
        if (item < pairs) out.row_of_pair[item] = lower + equal, out.pair_of_row[lower + equal] = item;
        else out.starts[expert] = lower, out.lengths[expert] = out.counts[expert] = equal;
    }
}
