// The gradient of the router's weights, carried back to its logits, TEAM lanes for each token.
#include "routing/scores.cuh"
#include "settings.cuh"

constexpr int THREADS = 256;
// Logits that a lane has at once.
constexpr int DEPTH = TEAM == 32 ? 4 : 8;

extern "C" __global__ void __launch_bounds__(THREADS)
top_k_backward(const Matrix out, const Matrix base, const Matrix gradient, const Matrix logits, const Matrix ids,
               const Gate gate, const int tokens) {
    const int lane = threadIdx.x % TEAM;
    const bool spans_all = !gate.is_pointwise() && !gate.renormalize;
    wait_for_earlier_kernels();

    for_each_token<TEAM>(tokens, [&](int64 token) {
        auto logit = [&](int expert) { return load_wide(logits.at(token, expert), logits.dtype); };
        auto id = [&](int place) { return *(const int*)ids.at(token, place); };
        auto is_valid = [&](int place) { return (uint32)id(place) < gate.experts; };
        auto chosen_logit = [&](int place) { return is_valid(place) ? logit(id(place)) : -infinity(); };
        auto gradient_of = [&](int place) { return gate.scale * load_wide(gradient.at(token, place), gradient.dtype); };
        Softmax<TEAM> softmax;
        if (!gate.is_pointwise()) {
            softmax.measure(spans_all ? gate.experts : gate.top_k,
                            [&](int index) { return spans_all ? logit(index) : chosen_logit(index); });
        }
        auto score = [&](int place) {
            return gate.is_pointwise() ? pointwise_score(gate.score, chosen_logit(place))
                                       : softmax(chosen_logit(place));
        };

        // Raising one logit lowers the weights that share its divisor, by their mean gradient.
        float divisor = 0, mean = 0;
#pragma unroll 1
        for (int place = lane; place < gate.top_k; place += TEAM) {
            const float own = score(place);
            // A choice that names no expert has no part in it, even with NaN as its gradient or its score.
            const float added = fmaf(own, gradient_of(place), mean);
            divisor += own, mean = is_valid(place) ? added : mean;
        }
        divisor = gate.is_pointwise() && gate.renormalize ? warp_sum<TEAM>(divisor) + 1e-20f : 1;
        mean = warp_sum<TEAM>(mean) / divisor;
        // A token that chose no expert has no gradient, even if its logits are NaN. A sum of zero makes every share
        // zero.
        const Softmax<TEAM> shares{softmax.largest, mean == 0 ? 0 : softmax.sum};

#pragma unroll 1
        for (int first = 0; first < gate.experts; first += TEAM * DEPTH) {
            float results[DEPTH] = {};
#pragma unroll 1
            for (int top = 0; top < gate.top_k; top += TEAM) {
                // Each lane works out one choice's term, and then all look for those of their own experts.
                const int place = min(top + lane, gate.top_k - 1), own_id = id(place);
                const float own = score(place);
                const float derivative = gate.is_pointwise() ? own / divisor * log_derivative(gate.score, own) : own;
                const float own_term = derivative * (gradient_of(place) - (gate.renormalize ? mean : 0));
                for (int owner = 0; owner < min(TEAM, gate.top_k - top); ++owner) {
                    const int expert = __shfl_sync(ALL_LANES, own_id, owner, TEAM);
                    const float term = __shfl_sync(ALL_LANES, own_term, owner, TEAM);
#pragma unroll
                    for (int slot = 0; slot < DEPTH; ++slot) {
                        results[slot] += expert == first + slot * TEAM + lane ? term : 0;
                    }
                }
            }
#pragma unroll
            for (int slot = 0; slot < DEPTH; ++slot) {
                const int expert = first + slot * TEAM + lane;
                if (expert >= gate.experts) break;
                if (spans_all) results[slot] -= mean * shares(logit(expert));
                if (base.data) results[slot] += load_wide(base.at(token, expert), base.dtype);
                store_float(out.at(token, expert), out.dtype, results[slot]);
            }
        }
    });
}
