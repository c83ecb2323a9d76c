// From logits to scores, by a team of adjacent lanes.
#pragma once
#include "common/math.cuh"
#include "common/matrix.cuh"

// Any score but the softmax is pointwise: it depends on its own logit alone.
inline float pointwise_score(ScoreKind kind, float logit) {
    if (kind == ScoreKind::Sigmoid) return sigmoid(logit);
    // fmaxf drops NaN, but the second term keeps it.
    return sqrtf(fmaxf(logit, 0) + log1pf(expf(-fabsf(logit))));
}

// The derivative of the logarithm of a pointwise `score` by its logit.
inline float log_derivative(ScoreKind kind, float score) {
    if (kind == ScoreKind::Sigmoid) return 1 - score;
    // The numerator is the sigmoid of the logit. A tiny softplus would make this 0 / 0, so it gets the limit.
    const float softplus = score * score;
    return softplus < 1e-8f ? 0.5f : -expm1f(-softplus) / (2 * softplus);
}

struct Gate {
    int experts, top_k;
    ScoreKind score;
    int renormalize, ranks_by_logit;
    int group_count, kept_groups, best_two;
    float scale;

    bool is_pointwise() const { return score != ScoreKind::Softmax; }
};

// Integers in the order of their floats, with -0 equal to +0 and NaN below everything but "absent", which is 0.
inline uint32 key_of(float value) {
    uint32 bits = __float_as_uint(value + 0.0f);
    return value != value ? 1 : bits >> 31 ? ~bits : bits | 0x80000000u;
}

inline float value_of(uint32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

// Calls `body(token)` for the share of each team of LANES. Teams past the last token repeat it, so a warp stays whole.
template <int LANES, class Body> void for_each_token(int tokens, Body body) {
    for (int64 first = warp_in_grid() * (32 / LANES); first < tokens; first += warps_in_grid() * (32 / LANES)) {
        body(min(first + lane_index() / LANES, tokens - 1ll));
    }
}

template <int LANES = 32> struct Softmax {
    float largest = 0, sum = 0;

    template <class Logit> void measure(int count, Logit logit) {
        uint32 key = key_of(-infinity());
        for (int index = threadIdx.x % LANES; index < count; index += LANES) key = max(key, key_of(logit(index)));
        largest = value_of(warp_max<LANES>(key));
        float partial = 0;
        for (int index = threadIdx.x % LANES; index < count; index += LANES) partial += power(logit(index));
        sum = warp_sum<LANES>(partial);
    }

    // Written so that infinite logits give no NaN.
    float power(float logit) const { return logit == -infinity() ? 0 : logit == largest ? 1 : expf(logit - largest); }
    float operator()(float logit) const { return sum == 0 ? 0 : power(logit) / sum; }
    float log_sum() const { return largest + logf(sum); }
};
