// The epilogue of the Hopper GEMM that stores results. gemm/sm90/consumer.cuh says what its methods do.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/sm90/staging.cuh"

struct EpilogueArguments {
    // For the staged epilogues. The third axis of `pre_activation_map` is the gate and up halves.
    TensorMap out_map, pre_activation_map;
    // See gemm/sm90/backward_epilogue.cuh.
    Matrix routing_weights, weighted, dots;
};

// If KIND is Direct, each thread stores its own results at once. The staged kinds need outputs of ELEMENT whose rows,
// or columns if they are transposed, are aligned.
template <class Config, EpilogueKind KIND> struct StoreEpilogue {
    using Problem = typename Config::Problem;
    static constexpr int HELPER_WARPGROUPS = 0;
    static constexpr bool IS_DIRECT = KIND == EpilogueKind::Direct, TRANSPOSED = KIND == EpilogueKind::StagedTransposed;
    static_assert(IS_DIRECT || TRANSPOSED || KIND == EpilogueKind::Staged);
    static_assert(!TRANSPOSED || Problem::RAGGED_INPUTS, "only a weight gradient's map ends where its rows do");

    static constexpr int TILE_OUTPUTS = Config::TILE_OUTPUTS, OPERANDS = Problem::OPERANDS, GATED = Problem::GATED;
    // A part is the outputs that fill one staging tile.
    static constexpr int PARTS = TILE_OUTPUTS / STAGING_COLUMNS;
    // Beside the next tile's accumulators there are registers for 64 more, or for 32 if the producer decodes.
    static constexpr int SPARE_PARTS = (Problem::Format::QUANTIZED ? 1 : 2) / OPERANDS;
    static constexpr int DEFERRED_PARTS = IS_DIRECT ? 0 : PARTS < SPARE_PARTS ? PARTS : SPARE_PARTS;
    // A part's jobs are to store its result, and before that the halves of any pre-activation.
    static constexpr int PART_JOBS = Problem::Activation::IS_IDENTITY ? 1 : 1 + OPERANDS,
                         JOBS = DEFERRED_PARTS * PART_JOBS;

    const Problem& problem;
    const EpilogueArguments& arguments;
    Staging staging;
    int pending = 0, group, row, end, column;
    float deferred[DEFERRED_PARTS + (DEFERRED_PARTS == 0)][OPERANDS][STAGING_VALUES];

    void accept(typename Config::Accumulators& accumulators, const Tile& tile, int first_row) {
        group = tile.group, row = first_row, end = tile.end, column = tile.column;
        auto output = [&](int index) {
            return Output{accumulators[index], accumulators[index + GATED * TILE_OUTPUTS / 2]};
        };
        auto each = [&](auto body) {
#pragma unroll
            for (int index = 0; index < TILE_OUTPUTS / 2; index += 2) {
                body(row + index % 4 * 4 + lane_index() / 4, column + index / 4 * 8 + lane_index() % 4 * 2,
                     output(index), output(index + 1));
            }
        };
        add_extras<IS_DIRECT>(problem, tile, each);
        if constexpr (IS_DIRECT) store_directly<true>(problem, tile, each);
        else store_or_defer(output);
    }

    // `output(index)` is the accumulators behind a result.
    template <class OutputOf> void store_or_defer(OutputOf output) {
#pragma unroll
        for (int job = JOBS; job < PARTS * PART_JOBS; ++job) {
            store(job, [&](int half, int index) { return output(job / PART_JOBS * STAGING_VALUES + index)[half]; });
        }
#pragma unroll
        for (int index = 0; index < DEFERRED_PARTS * STAGING_VALUES; ++index) {
#pragma unroll
            for (int half = 0; half < OPERANDS; ++half) {
                deferred[index / STAGING_VALUES][half][index % STAGING_VALUES] = output(index)[half];
            }
        }
        pending = JOBS;
    }

    // The jobs are spread evenly over the steps, so that each finds its staging tile free.
    bool is_due(int step, int steps) const { return (step + 1) * (JOBS + 2) >= (JOBS - pending + 1) * steps; }

    void run_job() {
#pragma unroll
        for (int job = 0; job < JOBS; ++job) {
            if (pending == JOBS - job) {
                store(job, [&](int half, int index) { return deferred[job / PART_JOBS][half][index]; });
            }
        }
        --pending;
    }

    void close() const {
        if (!IS_DIRECT) wait_for_store_sources<0>();
    }

    // `accumulator(half, index)` is the job's part.
    template <class Accumulator> void store(int job, Accumulator accumulator) {
        const int half = job % PART_JOBS, first = column + job / PART_JOBS * STAGING_COLUMNS;
        if (half == PART_JOBS - 1) {
            auto result = [&](int index) {
                return problem.template activate<true>(accumulator(0, index), accumulator(GATED, index));
            };
            const Corner corner{first, row, Problem::RAGGED_INPUTS ? group : 0};
            staging.store<Config::ELEMENT, TRANSPOSED>(problem.out_of(group), arguments.out_map, corner, end,
                                                       problem.outputs, Problem::EXTRAS && problem.add, result);
        } else if (problem.pre_activation.data) {
            Matrix pre_activation = problem.pre_activation;
            pre_activation.data = pre_activation.at(0, half * problem.outputs);
            staging.store<Config::ELEMENT, false>(pre_activation, arguments.pre_activation_map, {first, row, half}, end,
                                                  problem.outputs, false,
                                                  [&](int index) { return accumulator(half, index); });
        }
    }
};
