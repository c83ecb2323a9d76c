// From logits to scores, by a whole warp.
#pragma once
#include "prelude.cuh"

struct Gate {
    int experts, top_k;
    int is_sigmoid, renormalize, ranks_by_logit;
    int group_count, kept_groups, best_two;
    float scale;
};

// Integers in the order of their floats, with -0 equal to +0 and NaN below everything but "absent", which is 0.
inline uint32 key_of(float value) {
    uint32 bits = __float_as_uint(value + 0.0f);
    return value != value ? 1 : bits >> 31 ? ~bits : bits | 0x80000000u;
}

inline float value_of(uint32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

struct Softmax {
    float largest = 0, sum = 0;

    template <class Logit> void measure(int count, Logit logit) {
        uint32 key = key_of(-infinity());
        for (int index = lane_index(); index < count; index += 32) key = max(key, key_of(logit(index)));
        largest = value_of(warp_max(key));
        float partial = 0;
        for (int index = lane_index(); index < count; index += 32) partial += power(logit(index));
        sum = warp_sum(partial);
    }

    // Written so that infinite logits give no NaN.
    float power(float logit) const { return logit == -infinity() ? 0 : logit == largest ? 1 : expf(logit - largest); }
    float operator()(float logit) const { return sum == 0 ? 0 : power(logit) / sum; }
    float log_sum() const { return largest + logf(sum); }
};
