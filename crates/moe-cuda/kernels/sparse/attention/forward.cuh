// The forward pass of one item of blocks, with an online softmax.
#pragma once
#include "sparse/attention/diagonal.cuh"
#include "sparse/attention/rows.cuh"

// For each half, in base 2. A lane sums only its own columns until the end.
struct OnlineSoftmax {
    // A maximum moves only when a score passes it by this much, so most steps need not rescale the sums. Weights then
    // reach 256, which f16 holds.
    static constexpr float SLACK = 8;
    float scale;
    float maxima[2] = {LOWEST, LOWEST}, totals[2] = {}, corrections[2];

    // Turns scores into weights. The sums of earlier steps must then be rescaled before these are added.
    void absorb(Scores& scores) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float largest = fmaxf(scores[2 * half], scores[2 * half + 1]);
#pragma unroll
            for (int index = 4 + 2 * half; index < STEP / 2; index += 4) {
                largest = fmaxf(largest, fmaxf(scores[index], scores[index + 1]));
            }
            largest = quad_max(largest) * scale;
            const float maximum = largest > maxima[half] + SLACK ? largest : maxima[half];
            corrections[half] = power_of_two(maxima[half] - maximum);
            maxima[half] = maximum, totals[half] *= corrections[half];
        }
#pragma unroll
        for (int index = 0; index < STEP / 2; ++index) {
            scores[index] = power_of_two(fmaf(scores[index], scale, -maxima[half_of(index)]));
            totals[half_of(index)] += scores[index];
        }
    }

    void rescale(Sums& sums) const {
        if (!__any_sync(ALL_LANES, corrections[0] != 1 || corrections[1] != 1)) return;
#pragma unroll
        for (int index = 0; index < WIDTH / 2; ++index) sums[index] *= corrections[half_of(index)];
    }
};

// Each step's softmax runs while the tensor cores add the values of the step before it.
template <class Engine> void attend_overlapped(Engine& engine, Steps steps, OnlineSoftmax& softmax, Sums& sums) {
    const int count = steps.whole + steps.has_masked;
    Scores scores;
    typename Engine::Weights weights;
    auto absorb = [&](int step) {
        engine.template release<KEY_SIDE>();
        if (step == count - 1) {
            engine.release_own();
            if (steps.has_masked) Diagonal{engine.warp_row()}.mask(scores, -infinity());
        }
        softmax.absorb(scores);
    };

    engine.template start_scoring<KEY_SIDE>(scores, engine.template wait_for<KEY_SIDE>());
    engine.template finish<0>(scores);
    absorb(0);
    weights.pack(scores);
#pragma unroll 1
    for (int step = 1; step < count; ++step) {
        const auto keys = engine.template wait_for<KEY_SIDE>();
        engine.take_turn();
        engine.template start_scoring<KEY_SIDE>(scores, keys);
        engine.start_accumulating(sums, weights, engine.template wait_for<VALUE_SIDE>());
        engine.pass_turn();
        engine.template finish<1>(scores);
        absorb(step);
        engine.compute_before_next_wait(scores);
        engine.template finish<0>(sums);
        engine.template release<VALUE_SIDE>();
        weights.pack(scores);
        softmax.rescale(sums);
    }
    const auto values = engine.template wait_for<VALUE_SIDE>();
    accumulate_masked(engine, sums, weights, values, !steps.has_masked || engine.is_known_finite(values));
    engine.template release<VALUE_SIDE>();
}

template <class Engine> void attend_in_order(Engine& engine, Steps steps, OnlineSoftmax& softmax, Sums& sums) {
    auto weigh = [&](bool is_masked) {
        Scores scores;
        typename Engine::Weights weights;
        engine.template start_scoring<KEY_SIDE>(scores, engine.template wait_for<KEY_SIDE>());
        if (is_masked) Diagonal{engine.warp_row()}.mask(scores, -infinity());
        softmax.absorb(scores);
        softmax.rescale(sums);
        weights.pack(scores);
        return weights;
    };
#pragma unroll 1
    for (int step = 0; step < steps.whole; ++step) {
        const auto weights = weigh(false);
        engine.start_accumulating(sums, weights, engine.template wait_for<VALUE_SIDE>());
    }
    if (steps.has_masked) {
        const auto weights = weigh(true);
        const auto values = engine.template wait_for<VALUE_SIDE>();
        accumulate_masked(engine, sums, weights, values, engine.is_known_finite(values));
    }
}

template <class Engine> void run_forward(Engine& engine, const Attention& problem) {
    const Steps steps(engine.task(), engine.unit_row());
    OnlineSoftmax softmax{problem.scale * LOG2_E};
    Sums sums = {};
    engine.wait_for_own();
    if (steps.whole + steps.has_masked == 0) engine.release_own();
    else if constexpr (Engine::IS_ASYNCHRONOUS) attend_overlapped(engine, steps, softmax, sums);
    else attend_in_order(engine, steps, softmax, sums);
    skip_steps(engine, steps.hidden);

    const Place place = engine.task().place;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int row = engine.warp_row() + row_of_half(half);
        const float total = quad_sum(softmax.totals[half]);
        engine.store_half(ResultRow<VALUE_SIDE>{problem, place, row}, sums, half, reciprocal_of_sum(total));
        if (place_in_quad() == 0) *log_sum_exp_at(problem, place, row) = log_sum_exp_of(softmax.maxima[half], total);
    }
}
