// The GEMV, or decode kernel: the product for when groups have few rows and the time goes into reading the weights.
//
// A block takes 32 rows of weights, and its warps take turns along them, a step at a time. Weights go from memory
// straight into registers, where quantised ones are decoded. A lane holds a segment of each of 4 rows, which is not the
// order of a fragment; but the tokens are read in the same order, so the sums are the same.
//
// The host sets WARPS, X_DTYPE, and ON_TENSOR_CORES if the operands suit those. Rows of x and of dense weights start on
// 16 bytes, and have a multiple of 64 inputs.
#include "gemm/epilogue.cuh"
#include "gemm/gemv_step.cuh"
#include "ptx/sm80.cuh"

constexpr int THREADS = 32 * WARPS, LINES = 32, RESIDENT_WARPS = 12;
// With a gate, the first half of the lines are gate rows and the second half their up rows.
constexpr int TILE_OUTPUTS = LINES / Gemm::OPERANDS;
constexpr int TOKENS = ON_TENSOR_CORES ? 16 : 8;
// A row is asked for this many bytes before it is needed.
constexpr int LOOKAHEAD = 128 * WARPS;

// Most quantised weights leave the registers for a second step, which loads while the first is decoded.
constexpr bool LOADS_AHEAD = WeightFormat::QUANTIZED && WeightFormat::FITS_TWICE && ON_TENSOR_CORES;

// One warp's partial sums, padded against bank conflicts.
using Partials = float[TOKENS][LINES + 4];

// Weights are the left operand, two fragments of 16 lines, and each 8 tokens a right one.
struct TensorCoreAccumulators {
    static constexpr int SOURCES = TOKENS / 8;
    float values[SOURCES][2][4] = {};

    static int token_of(int source) { return 8 * source + lane_index() / 4; }

    template <class Load> void add(const Weights (&weights)[4], int tokens, Load load) {
        Inputs inputs[SOURCES][SEGMENTS];
#pragma unroll
        for (int segment = 0; segment < SEGMENTS; ++segment) inputs[0][segment] = load(0, segment);
#pragma unroll
        for (int segment = 0; segment < SEGMENTS; ++segment) {
            uint32 left[2][4][4];
#pragma unroll
            for (int index = 0; index < 32; ++index) {
                left[index / 16][index / 4 % 4][index % 4] =
                    weights[index / 16 * 2 + index % 2].pair<X_DTYPE>(8 * segment + index / 2 % 8);
            }
#pragma unroll
            for (int source = 0; source < SOURCES; ++source) {
                if (source > 0 && 8 * source >= tokens) break;
                if (source > 0) inputs[source][segment] = load(source, segment);
                const auto& right = inputs[source][segment].words;
#pragma unroll
                for (int index = 0; index < 8; ++index) {
                    mma<X_DTYPE>(values[source][index % 2], left[index % 2][index / 2], right[index / 2 * 2],
                                 right[index / 2 * 2 + 1]);
                }
            }
        }
    }

    void store(Partials& partials) const {
#pragma unroll
        for (int index = 0; index < SOURCES * 8; ++index) {
            const int source = index / 8, fragment = index / 4 % 2, slot = index % 4;
            partials[8 * source + lane_index() % 4 * 2 + slot % 2][16 * fragment + slot / 2 * 8 + lane_index() / 4] =
                values[source][fragment][slot];
        }
    }
};

// Every lane multiplies its own weights by every token, in f32.
struct SimtAccumulators {
    static constexpr int SOURCES = TOKENS;
    float values[SOURCES][4] = {};

    static int token_of(int source) { return source; }

    template <class Load> void add(const Weights (&weights)[4], int tokens, Load load) {
        Inputs inputs = load(0, 0);
        float left[4][16];
#pragma unroll
        for (int index = 0; index < 64; ++index) left[index / 16][index % 16] = weights[index / 16][index % 16];
#pragma unroll
        for (int source = 0; source < SOURCES; ++source) {
            if (source > 0 && source >= tokens) break;
            if (source > 0) inputs = load(source, 0);
#pragma unroll
            for (int index = 0; index < 64; ++index) {
                values[source][index % 4] += left[index % 4][index / 4] * inputs[index / 4];
            }
        }
    }

    void store(Partials& partials) const {
#pragma unroll
        for (int index = 0; index < SOURCES * 4; ++index) {
            float sum = values[index / 4][index % 4];
            sum += __shfl_xor_sync(ALL_LANES, sum, 1);
            sum += __shfl_xor_sync(ALL_LANES, sum, 2);
            if (lane_index() % 4 == 0) partials[index / 4][index % 4 * 8 + lane_index() / 4] = sum;
        }
    }
};

using Accumulators = Conditional<ON_TENSOR_CORES, TensorCoreAccumulators, SimtAccumulators>;

// Adds the warps' partial sums in a fixed order, two adjacent outputs of one token to a thread, and stores them.
inline void epilogue(const Gemm& problem, const Tile& tile, const Partials (&partials)[WARPS]) {
    constexpr int ACROSS = TILE_OUTPUTS / 2;
    const int line = threadIdx.x % ACROSS * 2;
    for (int token = threadIdx.x / ACROSS; token < min(tile.end - tile.row, TOKENS); token += THREADS / ACROSS) {
        float totals[Gemm::OPERANDS][2] = {};
#pragma unroll
        for (int index = 0; index < WARPS * Gemm::OPERANDS * 2; ++index) {
            const int half = index / 2 % Gemm::OPERANDS;
            totals[half][index % 2] +=
                partials[index / (2 * Gemm::OPERANDS)][token][half * TILE_OUTPUTS + line + index % 2];
        }
        auto each = [&](auto body) {
            body(tile.row + token, tile.column + line, Output{totals[0][0], totals[GATED][0]},
                 Output{totals[0][1], totals[GATED][1]});
        };
        add_extras(problem, tile, each);
        store_directly<ON_TENSOR_CORES>(problem, tile, each);
    }
}

// The weight row of a tile's line. Lines past the last output repeat that.
inline int row_of(const Gemm& problem, const Tile& tile, int line) {
    return line / TILE_OUTPUTS * problem.outputs + min(tile.column + line % TILE_OUTPUTS, problem.outputs - 1);
}

// Asks L2 for what a tile begins with, a line to a lane.
inline void prefetch_start(const Gemm& problem, const Tile& tile) {
    const int row = row_of(problem, tile, lane_index()), first = threadIdx.x / 32 * 128;
    const int end = min(WeightFormat::bytes_of(problem.inputs), (int64)LOOKAHEAD);
#pragma unroll 1
    for (int byte = first; byte < end; byte += 128 * WARPS) prefetch(problem.weights_row(tile.group, row) + byte);
    if (WeightFormat::QUANTIZED && first == 0) prefetch(problem.scales_row(tile.group, row));
}

// `before_end` is called when all of the tile's weights have been asked for.
template <class Call> void main_loop(const Gemm& problem, const Tile& tile, Partials& partials, Call before_end) {
    const int lane = lane_index(), warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const int64 row_bytes = WeightFormat::bytes_of(problem.inputs);
    const char *rows[4], *scales[4], *sources[Accumulators::SOURCES];
#pragma unroll
    for (int slot = 0; slot < 4; ++slot) {
        const int row = row_of(problem, tile, 8 * slot + lane / 4);
        rows[slot] = problem.weights_row(tile.group, row), scales[slot] = problem.scales_row(tile.group, row);
    }
    auto load_weights = [&](Weights(&weights)[4], int base) {
#pragma unroll
        for (int slot = 0; slot < 4; ++slot)
            weights[slot].load(rows[slot], scales[slot], weights_column(problem, base));
    };
    Weights weights[4], ahead[4];
    if (LOADS_AHEAD && warp * STEP < problem.inputs) load_weights(ahead, warp * STEP);
    // Tokens past the last row repeat that.
#pragma unroll
    for (int source = 0; source < Accumulators::SOURCES; ++source) {
        sources[source] =
            problem.x.at((uint32)problem.source_row(min(tile.row + Accumulators::token_of(source), tile.end - 1)), 0);
    }

    const char* const own_row = problem.weights_row(tile.group, row_of(problem, tile, lane));
    int64 asked = LOOKAHEAD + 128 * warp;
    bool has_called = false;
    Accumulators accumulators;
    for (int base = warp * STEP; base < problem.inputs; base += WARPS * STEP) {
        if (LOADS_AHEAD) {
#pragma unroll
            for (int slot = 0; slot < 4; ++slot) weights[slot] = ahead[slot];
            load_weights(ahead, base + WARPS * STEP < problem.inputs ? base + WARPS * STEP : base);
        } else load_weights(weights, base);
        if (asked < WeightFormat::bytes_of(base + STEP) + LOOKAHEAD) {
            if (asked < row_bytes) prefetch(own_row + asked);
            else if (!has_called) before_end(), has_called = true;
            asked += 128 * WARPS;
        }
        accumulators.add(weights, tile.end - tile.row,
                         [&](int source, int segment) { return load_inputs(problem, sources[source], base, segment); });
    }
    if (!has_called) before_end();
    accumulators.store(partials);
}

extern "C" __global__ void __launch_bounds__(THREADS, divide_up(RESIDENT_WARPS, WARPS)) gemv(const Gemm problem) {
    __shared__ Partials partials[WARPS];
    wait_for_earlier_kernels();

    // The next tile is found early, so that its weights can follow this one's without a gap.
    TileScheduler<TOKENS, TILE_OUTPUTS> scheduler;
    Tile tile, next;
    bool has_next = scheduler.next(problem, next);
    if (has_next) prefetch_start(problem, next);
    while (has_next) {
        tile = next, has_next = scheduler.next(problem, next);
        main_loop(problem, tile, partials[threadIdx.x / 32], [&] {
            if (has_next) prefetch_start(problem, next);
        });
        __syncthreads();
        epilogue(problem, tile, partials);
        __syncthreads();
    }
}
