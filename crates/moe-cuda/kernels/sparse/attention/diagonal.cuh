// The causal rule inside a block.
//
// The warps that multiply together are a *unit*. A unit's rows lie within one step of a diagonal block. That step is
// masked, those to one side of it are whole, and those to the other side are skipped.
#pragma once
#include "sparse/attention/accumulators.cuh"

// A task's steps, for the unit whose first row in the block is `unit_row`. The transposed passes meet them in the
// order hidden, masked, whole; the others in the opposite order.
struct Steps {
    int whole, hidden;
    bool has_masked;

    Steps(const Task& task, int unit_row) {
        // Through shuffles, the compiler knows that a whole warp has the same values.
        has_masked = __shfl_sync(ALL_LANES, task.has_diagonal, 0);
        hidden = !has_masked ? 0 : IS_TRANSPOSED ? unit_row / STEP : STEPS_IN_BLOCK - 1 - unit_row / STEP;
        whole = __shfl_sync(ALL_LANES, task.end - task.begin, 0) * STEPS_IN_BLOCK - hidden - has_masked;
    }
};

// The masked step, for one warp.
struct Diagonal {
    // The warp's first row in the block.
    int warp_row;

    // Of the streamed row `streamed_row` + `offset`. With the first a constant, a mask takes one comparison a score.
    bool is_visible(int half, int streamed_row, int offset = 0) const {
        const int own_row = warp_row % STEP + row_of_half(half) - offset;
        return IS_TRANSPOSED ? streamed_row >= own_row : streamed_row <= own_row;
    }

    void mask(Scores& scores, float hidden_value) const {
#pragma unroll
        for (int index = 0; index < STEP / 2; ++index) {
            if (!is_visible(half_of(index), column_of(index, 0), column_of(0))) scores[index] = hidden_value;
        }
    }
};

// sums += weights * tile for the masked step, and waits for it. A whole product would multiply a hidden row by its
// weight of zero, which does harm if the row is not finite.
template <class Engine, class Weights, class Tile>
void accumulate_masked(Engine& engine, Sums& sums, const Weights& weights, Tile tile, bool is_tile_finite) {
    if (is_tile_finite) {
        engine.start_accumulating(sums, weights, tile);
        engine.template finish<0>(sums);
    } else engine.accumulate_visible(sums, weights, tile);
}

template <class Engine> void skip_steps(Engine& engine, int count) {
    for (int step = 0; step < count; ++step) {
        engine.template wait_for<KEY_SIDE>(), engine.template release<KEY_SIDE>();
        engine.template wait_for<VALUE_SIDE>(), engine.template release<VALUE_SIDE>();
        // The other units take two turns in this step.
        for (int turn = 0; turn < 2; ++turn) engine.take_turn(), engine.pass_turn();
    }
}
