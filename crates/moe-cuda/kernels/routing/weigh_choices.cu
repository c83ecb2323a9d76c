// The weights of choices that the caller has made, a warp for each token.
#include "routing/scores.cuh"

constexpr int THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS)
weigh_choices(const Matrix known_ids, const Matrix weights, const Matrix logits, const Matrix ids, const Gate gate,
              const int tokens) {
    wait_for_earlier_kernels();
    for (int64 token = warp_in_grid(); token < tokens; token += warps_in_grid()) {
        auto logit = [&](int expert) { return load_wide(logits.at(token, expert), logits.dtype); };
        auto known_id = [&](int place) {
            const int64 id = load_integer(ids, token, place);
            return id >= 0 && id < gate.experts ? (int)id : -1;
        };
        auto chosen_logit = [&](int place) {
            const int id = known_id(place);
            return id < 0 ? -infinity() : logit(id);
        };
        Softmax<> softmax;
        if (!gate.is_pointwise() && gate.renormalize) softmax.measure(gate.top_k, chosen_logit);
        else if (!gate.is_pointwise()) softmax.measure(gate.experts, logit);
        auto score = [&](int place) {
            const float own = chosen_logit(place);
            return gate.is_pointwise() ? pointwise_score(gate.score, own) : softmax(own);
        };

        float divisor = 1;
        if (gate.is_pointwise() && gate.renormalize) {
            float partial = 0;
            for (int place = lane_index(); place < gate.top_k; place += 32) partial += score(place);
            divisor = warp_sum(partial) + 1e-20f;
        }
        for (int place = lane_index(); place < gate.top_k; place += 32) {
            *(int*)known_ids.at(token, place) = known_id(place);
            *(float*)weights.at(token, place) = score(place) / divisor * gate.scale;
        }
    }
}
