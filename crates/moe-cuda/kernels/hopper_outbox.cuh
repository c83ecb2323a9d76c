// What becomes of a warp's 16 rows of sums in the Hopper matmul.
//
// Memory takes a tile's results more slowly than the tensor cores could go on. So an outbox `take`s the sums, gets rid
// of what it can at once and holds the rest; `send` then does one of its `pending` jobs between the next tile's steps.
#pragma once
#include "epilogue.cuh"
#include "hopper_strips.cuh"
#include "hopper_tiles.cuh"

// The order of `Exit` in hopper.rs. Strips need outputs of ELEMENT whose rows, or columns, are aligned.
enum Exit : int { DIRECT, STRIPS, TRANSPOSED_STRIPS, THROUGH_ACTIVATION };

struct Outputs {
    // The output, and what is kept before the activation, whose third axis is the gate and up halves.
    TensorMap out, kept;
    // See hopper_backward.cuh.
    Matrix routing_weights, weighted, dots;
};

// A tile's outputs, cut into strips.
constexpr int PARTS = TILE_OUTPUTS / STRIP_COLUMNS;

struct Outbox {
    // Beside the next tile's sums there are registers for 64 more.
    static constexpr int HELD_PARTS = EXIT == DIRECT ? 0 : PARTS * OPERANDS < 2 ? PARTS : 2 / OPERANDS;
    // A part's jobs are to store its result, and before that any halves that are kept.
    static constexpr int PART_JOBS = CURVE == NO_CURVE ? 1 : 1 + OPERANDS, JOBS = HELD_PARTS * PART_JOBS;

    const Matmul& problem;
    const Outputs& outputs;
    Strips strips;
    int pending = 0, group, row, end, column;
    float held[HELD_PARTS + (HELD_PARTS == 0)][OPERANDS][STRIP_VALUES];

    void take(Sums& sums, const Tile& tile, int first_row) {
        group = tile.group, row = first_row, end = tile.end, column = tile.column;
        auto output = [&](int index) { return Output{sums[index], sums[index + GATED * TILE_OUTPUTS / 2]}; };
        auto each = [&](auto body) {
#pragma unroll
            for (int index = 0; index < TILE_OUTPUTS / 2; index += 2) {
                body(row + index % 4 * 4 + lane_index() / 4, column + index / 4 * 8 + lane_index() % 4 * 2, output(index), output(index + 1));
            }
        };
        add_extras<EXIT == DIRECT>(problem, tile, each);
        if constexpr (EXIT == DIRECT) return store_directly<true>(problem, tile, each);
#pragma unroll
        for (int job = JOBS; job < PARTS * PART_JOBS; ++job) {
            store(job, [&](int half, int index) { return output(job / PART_JOBS * STRIP_VALUES + index)[half]; });
        }
#pragma unroll
        for (int index = 0; index < HELD_PARTS * STRIP_VALUES; ++index) {
#pragma unroll
            for (int half = 0; half < OPERANDS; ++half) held[index / STRIP_VALUES][half][index % STRIP_VALUES] = output(index)[half];
        }
        pending = JOBS;
    }

    // The jobs are spread evenly over the steps, so that each finds its strip free.
    bool is_due(int step, int steps) const { return (step + 1) * (JOBS + 2) >= (JOBS - pending + 1) * steps; }

    void send() {
#pragma unroll
        for (int job = 0; job < JOBS; ++job) {
            if (pending == JOBS - job) store(job, [&](int half, int index) { return held[job / PART_JOBS][half][index]; });
        }
        --pending;
    }

    void close() const {
        if (EXIT != DIRECT) wait_for_store_sources<0>();
    }

    // `sum(half, index)` is the job's part.
    template <class Sum> void store(int job, Sum sum) {
        const int half = job % PART_JOBS, first = column + job / PART_JOBS * STRIP_COLUMNS;
        if (half == PART_JOBS - 1) {
            auto result = [&](int index) { return problem.activation.apply<true>(sum(0, index), sum(GATED, index)).value; };
            const Corner corner{first, row, RAGGED_INPUTS ? group : 0};
            strips.store<EXIT == TRANSPOSED_STRIPS>(problem.out_of(group), outputs.out, corner, end, problem.outputs, EXTRAS && problem.add, result);
        } else if (problem.kept.data) {
            Matrix kept = problem.kept;
            kept.data = kept.at(0, half * problem.outputs);
            strips.store<false>(kept, outputs.kept, {first, row, half}, end, problem.outputs, false, [&](int index) { return sum(half, index); });
        }
    }
};
