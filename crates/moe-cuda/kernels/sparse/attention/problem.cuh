// The arguments of fused attention, which all of its kernels share.
//
// Every pass gives a line of the pattern to one team of threads. The team keeps its *own* rows, and *streams* the rows
// that the line's entries name. Each comes as two sides, one as wide as the keys and one as wide as the values:
//
//   pass                  pattern      own                 streamed            results
//   Forward               as it is     queries             keys, values        -, out
//   GradQueries           as it is     queries, grad_out   keys, values        grad_queries, -
//   GradKeysAndValues     transposed   keys, values        queries, grad_out   grad_keys, grad_values
//
// GradKeys and GradValues each do half of the last, for heads too wide to keep both sums in registers.
//
// The host sets PASS; ELEMENT, the dtype of every tensor; BLOCK, which is 1 for CSR; and WIDTH, a multiple of 64 that
// neither side's width exceeds.
#pragma once
#include "sparse/sparse.cuh"

constexpr bool IS_FORWARD = PASS == AttentionPass::Forward;
constexpr bool IS_TRANSPOSED = !IS_FORWARD && PASS != AttentionPass::GradQueries;
constexpr int KEY_SIDE = 0, VALUE_SIDE = 1, OWN_SIDES = IS_FORWARD ? 1 : 2;

constexpr bool has_result(int side) {
    if (side == KEY_SIDE) return !IS_FORWARD && PASS != AttentionPass::GradValues;
    return PASS != AttentionPass::GradQueries && PASS != AttentionPass::GradKeys;
}

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

struct Attention {
    Stack own[2], streamed[2], results[2];
    // The forward pass's result, for GradQueries.
    Stack out;
    // [batch, head, query]. It is -inf for a query that attends to nothing.
    float* log_sum_exp;
    // Of the same shape. GradQueries writes them, and the transposed passes read them: see `RowStatistics`.
    float* statistics[2];
    // Where the parts of long lines leave their results: [slot, BLOCK, WIDTH] for each side, and [slot, BLOCK].
    float *partials[2], *partial_log_sum_exp;
    int widths[2];
    // Each `group` adjacent heads of the queries share one head of keys and values.
    int heads, group, queries;
    int causal;
    float scale;

    int own_heads() const { return IS_TRANSPOSED ? heads / group : heads; }
    int64 query_index(int batch, int head, int query) const { return ((int64)batch * heads + head) * queries + query; }
};

inline float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// What the backward pass needs of a query. With `score` scaled for base 2, a probability is 2^(score - normalizer),
// and its score's gradient is probability * (grad_probability - mean_gradient).
struct RowStatistics {
    float normalizer;
    // The probabilities' mean of their gradients, which equals the dot product of `out` and `grad_out`.
    float mean_gradient;

    // A row of -inf gets probabilities of zero.
    static float normalizer_of(float log_sum_exp) {
        return log_sum_exp == -infinity() ? infinity() : log_sum_exp * LOG2_E;
    }
};

// A running maximum starts here. From -inf, a score of -inf would give NaN.
constexpr float LOWEST = -3.40282347e38f;

// Of a row whose sum of 2^(score - maximum) is `sum`. An empty one gives zeros.
inline float reciprocal_of_sum(float sum) { return sum == 0 ? 0 : __fdividef(1, sum); }
inline float log_sum_exp_of(float maximum, float sum) { return (maximum + __log2f(sum)) * LN_2; }
