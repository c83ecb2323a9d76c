// The backward passes of one item of blocks. Both recompute the probabilities, so that each sum has one writer.
#pragma once
#include "sparse/attention/diagonal.cuh"
#include "sparse/attention/rows.cuh"

// Those of row `row` of the block. A quad works on them together.
inline RowStatistics make_statistics(const Attention& problem, const Place& place, int row) {
    const int query = place.row * BLOCK + row, width = problem.widths[VALUE_SIDE];
    const int64 at = problem.query_index(place.batch, place.head, query);
    const Stack &out = problem.out, &grad_out = problem.own[VALUE_SIDE];
    const char* out_row = out.at(place.batch, place.head, query, 0);
    const char* grad_row = grad_out.at(place.batch, place.head, query, 0);
    const float log_sum_exp = problem.log_sum_exp[at];
    float dot = 0;
#pragma unroll
    for (int first = 0; first < WIDTH; first += 4 * CHUNK) {
        const int column = first + place_in_quad() * CHUNK;
        const auto outs = load_run<CHUNK>(out, out_row, column, width);
        const auto gradients = load_run<CHUNK>(grad_out, grad_row, column, width);
#pragma unroll
        for (int offset = 0; offset < CHUNK; ++offset) dot = fmaf(outs[offset], gradients[offset], dot);
    }
    return {RowStatistics::normalizer_of(log_sum_exp), quad_sum(dot)};
}

template <bool IS_MASKED, class Engine>
void step_for_queries(Engine& engine, float scale, const RowStatistics (&rows)[2], Sums& sums) {
    Scores scores, gradients;
    const auto keys = engine.template wait_for<KEY_SIDE>();
    engine.template start_scoring<KEY_SIDE>(scores, keys);
    engine.template start_scoring<VALUE_SIDE>(gradients, engine.template wait_for<VALUE_SIDE>());
    const bool are_keys_finite = !IS_MASKED || engine.is_known_finite(keys);

    engine.template finish<1>(scores);
#pragma unroll
    for (int index = 0; index < STEP / 2; ++index) {
        scores[index] = power_of_two(fmaf(scores[index], scale, -rows[half_of(index)].normalizer));
    }
    engine.template finish<0>(gradients);
    engine.template release<VALUE_SIDE>();
#pragma unroll
    for (int index = 0; index < STEP / 2; ++index) {
        gradients[index] = scores[index] * (gradients[index] - rows[half_of(index)].mean_gradient);
    }
    if (IS_MASKED) Diagonal{engine.warp_row()}.mask(gradients, 0);

    typename Engine::Weights weights;
    weights.pack(gradients);
    accumulate_masked(engine, sums, weights, keys, are_keys_finite);
    engine.template release<KEY_SIDE>();
}

template <class Engine> void run_for_queries(Engine& engine, const Attention& problem) {
    const Steps steps(engine.task(), engine.unit_row());
    const int warp_row = engine.warp_row();
    RowStatistics rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        rows[half] = make_statistics(problem, engine.task().place, warp_row + row_of_half(half));
    }
    // Every part of a long line stores the same values.
    if (place_in_quad() == 0) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            store_statistics(problem, engine.task().place, warp_row + row_of_half(half), rows[half]);
        }
    }

    Sums sums = {};
    engine.wait_for_own();
#pragma unroll 1
    for (int step = 0; step < steps.whole; ++step) step_for_queries<false>(engine, problem.scale * LOG2_E, rows, sums);
    if (steps.has_masked) step_for_queries<true>(engine, problem.scale * LOG2_E, rows, sums);
    engine.release_own();
    skip_steps(engine, steps.hidden);

    const Place place = engine.task().place;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        engine.store_half(ResultRow<KEY_SIDE>{problem, place, warp_row + row_of_half(half)}, sums, half, problem.scale);
    }
}

// Scores are transposed here: a row is a key, and a column a query. Calls `body(index, statistic)` for each.
template <class Body> void for_each_score(const float* statistics, Body body) {
#pragma unroll
    for (int first = 0; first < STEP / 2; first += 4) {
        const float2 pair = *(const float2*)(statistics + column_of(first));
#pragma unroll
        for (int index = first; index < first + 4; ++index) body(index, index % 2 == 0 ? pair.x : pair.y);
    }
}

template <bool IS_MASKED, class Engine>
void step_for_keys(Engine& engine, float scale, Sums& grad_keys, Sums& grad_values) {
    const Diagonal diagonal{engine.warp_row()};
    Scores scores, gradients;
    typename Engine::Weights probabilities, weights;
    const auto queries = engine.template wait_for<KEY_SIDE>();
    engine.take_turn();
    engine.template start_scoring<KEY_SIDE>(scores, queries);
    const auto grad_out = engine.template wait_for<VALUE_SIDE>();
    if (has_result(KEY_SIDE)) engine.template start_scoring<VALUE_SIDE>(gradients, grad_out);
    engine.pass_turn();
    const bool are_finite = !IS_MASKED || (engine.is_known_finite(queries) && engine.is_known_finite(grad_out));

    engine.template finish<has_result(KEY_SIDE)>(scores);
    for_each_score(engine.template statistics<KEY_SIDE>(), [&](int index, float normalizer) {
        scores[index] = power_of_two(fmaf(scores[index], scale, -normalizer));
    });
    if (IS_MASKED) diagonal.mask(scores, 0);
    if constexpr (has_result(KEY_SIDE)) {
        engine.template finish<0>(gradients);
        for_each_score(engine.template statistics<VALUE_SIDE>(), [&](int index, float mean_gradient) {
            gradients[index] = scores[index] * (gradients[index] - mean_gradient);
        });
        if (IS_MASKED) diagonal.mask(gradients, 0);
        weights.pack(gradients);
    }
    probabilities.pack(scores);

    engine.take_turn();
    if (are_finite) {
        if (has_result(VALUE_SIDE)) engine.start_accumulating(grad_values, probabilities, grad_out);
        if (has_result(KEY_SIDE)) engine.start_accumulating(grad_keys, weights, queries);
        engine.pass_turn();
        if (has_result(VALUE_SIDE)) engine.template finish<has_result(KEY_SIDE)>(grad_values);
        engine.template release<VALUE_SIDE>();
        if (has_result(KEY_SIDE)) engine.template finish<0>(grad_keys);
    } else {
        engine.pass_turn();
        if (has_result(VALUE_SIDE)) engine.accumulate_visible(grad_values, probabilities, grad_out);
        if (has_result(KEY_SIDE)) engine.accumulate_visible(grad_keys, weights, queries);
        engine.template release<VALUE_SIDE>();
    }
    engine.template release<KEY_SIDE>();
}

template <class Engine> void run_for_keys(Engine& engine, const Attention& problem) {
    const float scale = problem.scale * LOG2_E;
    Sums grad_keys = {}, grad_values = {};
    engine.wait_for_own();
#pragma unroll 1
    for (int member = 0; member < problem.group; ++member) {
        if (member > 0) engine.next_task();
        const Steps steps(engine.task(), engine.unit_row());
        skip_steps(engine, steps.hidden);
        if (steps.has_masked) step_for_keys<true>(engine, scale, grad_keys, grad_values);
#pragma unroll 1
        for (int step = 0; step < steps.whole; ++step) step_for_keys<false>(engine, scale, grad_keys, grad_values);
    }
    engine.release_own();

    const Place place = engine.task().place;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int row = engine.warp_row() + row_of_half(half);
        if (has_result(KEY_SIDE)) {
            engine.store_half(ResultRow<KEY_SIDE>{problem, place, row}, grad_keys, half, problem.scale);
        }
        if (has_result(VALUE_SIDE)) engine.store_half(ResultRow<VALUE_SIDE>{problem, place, row}, grad_values, half, 1);
    }
}
