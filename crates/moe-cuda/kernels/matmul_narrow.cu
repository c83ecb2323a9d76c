// The matmul for decoding, where groups have few rows and the time goes into reading the weights.
//
// A block takes 32 rows of weights, and its warps take turns along them, a step at a time. Weights go from memory
// straight into registers, where packed ones are decoded. A lane holds a run of each of 4 rows, which is not the
// order of a fragment; but the tokens are read in the same order, so the sums are the same.
//
// The host defines WARPS, X_DTYPE and WEIGHTS_FORMAT, and ON_TENSOR_CORES if they suit those. Rows start on 16 bytes.
#include "ampere.cuh"
#include "epilogue.cuh"

constexpr int THREADS = 32 * WARPS, LINES = 32, RESIDENT_WARPS = 12;
// With a gate, the first half of the lines are gate rows and the second half their up rows.
constexpr int TILE_OUTPUTS = LINES / OPERANDS;
constexpr int TOKENS = ON_TENSOR_CORES ? 16 : 8;
// A lane's runs of 16 inputs in a step, and how far apart they are.
constexpr int TWIN = ON_TENSOR_CORES ? twin_distance(WEIGHTS_FORMAT) : 0, RUNS = TWIN ? 2 : 1, STEP = 64 * RUNS;
// A row is asked for this many bytes before it is needed.
constexpr int LOOKAHEAD = 128 * WARPS;

using Weights = Run<WEIGHTS_FORMAT, 16 * RUNS>;
using Inputs = Run<X_DTYPE, 16>;
// Packed weights leave the registers for a second step, which loads while the first is decoded.
constexpr bool LOADS_AHEAD = PACKING && ON_TENSOR_CORES;

// Where a lane's first run is in a step.
inline int own_column() { return TWIN ? lane_index() % 4 * 16 / TWIN * 2 * TWIN + lane_index() % 4 * 16 % TWIN : lane_index() % 4 * 16; }

// One warp's sums, padded against bank conflicts.
using Partials = float[TOKENS][LINES + 4];

#if ON_TENSOR_CORES
// Weights are the left operand, two fragments of 16 lines, and each 8 tokens a right one.
struct Sums {
    static constexpr int SOURCES = TOKENS / 8;
    float sums[SOURCES][2][4] = {};

    static int token_of(int source) { return 8 * source + lane_index() / 4; }

    template <class Load> void add(const Weights (&weights)[4], int tokens, Load load) {
        Inputs inputs[SOURCES][RUNS];
#pragma unroll
        for (int run = 0; run < RUNS; ++run) inputs[0][run] = load(0, run);
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            uint32 left[2][4][4];
#pragma unroll
            for (int index = 0; index < 32; ++index) {
                left[index / 16][index / 4 % 4][index % 4] = weights[index / 16 * 2 + index % 2].pair<X_DTYPE>(8 * run + index / 2 % 8);
            }
#pragma unroll
            for (int source = 0; source < SOURCES; ++source) {
                if (source > 0 && 8 * source >= tokens) break;
                if (source > 0) inputs[source][run] = load(source, run);
                const auto& right = inputs[source][run].words;
#pragma unroll
                for (int index = 0; index < 8; ++index) {
                    mma<X_DTYPE>(sums[source][index % 2], left[index % 2][index / 2], right[index / 2 * 2], right[index / 2 * 2 + 1]);
                }
            }
        }
    }

    void store(Partials& partials) const {
#pragma unroll
        for (int index = 0; index < SOURCES * 8; ++index) {
            const int source = index / 8, fragment = index / 4 % 2, slot = index % 4;
            partials[8 * source + lane_index() % 4 * 2 + slot % 2][16 * fragment + slot / 2 * 8 + lane_index() / 4] = sums[source][fragment][slot];
        }
    }
};
#else
// Every lane multiplies its own weights by every token, in f32.
struct Sums {
    static constexpr int SOURCES = TOKENS;
    float sums[SOURCES][4] = {};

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
            for (int index = 0; index < 64; ++index) sums[source][index % 4] += left[index % 4][index / 4] * inputs[index / 4];
        }
    }

    void store(Partials& partials) const {
#pragma unroll
        for (int index = 0; index < SOURCES * 4; ++index) {
            float sum = sums[index / 4][index % 4];
            sum += __shfl_xor_sync(ALL_LANES, sum, 1);
            sum += __shfl_xor_sync(ALL_LANES, sum, 2);
            if (lane_index() % 4 == 0) partials[index / 4][index % 4 * 8 + lane_index() / 4] = sum;
        }
    }
};
#endif

// Adds the warps' sums in a fixed order, two adjacent outputs of one token to a thread, and stores them.
inline void finish(const Matmul& problem, const Tile& tile, const Partials (&partials)[WARPS]) {
    constexpr int ACROSS = TILE_OUTPUTS / 2;
    const int line = threadIdx.x % ACROSS * 2;
    for (int token = threadIdx.x / ACROSS; token < min(tile.end - tile.row, TOKENS); token += THREADS / ACROSS) {
        float totals[OPERANDS][2] = {};
#pragma unroll
        for (int index = 0; index < WARPS * OPERANDS * 2; ++index) {
            const int half = index / 2 % OPERANDS;
            totals[half][index % 2] += partials[index / (2 * OPERANDS)][token][half * TILE_OUTPUTS + line + index % 2];
        }
        auto each = [&](auto body) {
            body(tile.row + token, tile.column + line, Output{totals[0][0], totals[GATED][0]}, Output{totals[0][1], totals[GATED][1]});
        };
        add_extras(problem, tile, each);
        store_directly<ON_TENSOR_CORES>(problem, tile, each);
    }
}

// The weight row of a tile's line. Lines past the last output repeat that.
inline int row_of(const Matmul& problem, const Tile& tile, int line) {
    return line / TILE_OUTPUTS * problem.outputs + min(tile.column + line % TILE_OUTPUTS, problem.outputs - 1);
}

// Asks L2 for what a tile begins with, a line to a lane.
inline void prefetch_start(const Matmul& problem, const Tile& tile) {
    const int row = row_of(problem, tile, lane_index()), first = threadIdx.x / 32 * 128;
    const int end = min(bytes_of(WEIGHTS_FORMAT, problem.inputs), (int64)LOOKAHEAD);
#pragma unroll 1
    for (int byte = first; byte < end; byte += 128 * WARPS) prefetch(problem.weights_row(tile.group, row) + byte);
    if (PACKING && first == 0) prefetch(problem.scales_row(tile.group, row));
}

// `before_end` is called when all of the tile's weights have been asked for.
template <class Call> void multiply(const Matmul& problem, const Tile& tile, Partials& partials, Call before_end) {
    const int lane = lane_index(), warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const int64 row_bytes = bytes_of(WEIGHTS_FORMAT, problem.inputs);
    const char *rows[4], *scales[4], *sources[Sums::SOURCES];
#pragma unroll
    for (int slot = 0; slot < 4; ++slot) {
        const int row = row_of(problem, tile, 8 * slot + lane / 4);
        rows[slot] = problem.weights_row(tile.group, row), scales[slot] = problem.scales_row(tile.group, row);
    }
    // MXFP4 may end in half a step. The lanes past it repeat the run before theirs, with inputs of zero.
    auto is_past_end = [&](int base) { return WEIGHTS_FORMAT == MXFP4 && base + own_column() >= problem.inputs; };
    auto column_of = [&](int base) { return base + own_column() - (is_past_end(base) ? 64 : 0); };
    auto load_weights = [&](Weights (&weights)[4], int base) {
#pragma unroll
        for (int slot = 0; slot < 4; ++slot) weights[slot].load<!PACKING>(rows[slot], scales[slot], column_of(base));
    };
    Weights weights[4], ahead[4];
    if (LOADS_AHEAD && warp * STEP < problem.inputs) load_weights(ahead, warp * STEP);
    // Tokens past the last row repeat that.
#pragma unroll
    for (int source = 0; source < Sums::SOURCES; ++source) sources[source] = problem.x.at((uint32)problem.source_row(min(tile.row + Sums::token_of(source), tile.end - 1)), 0);

    const char* const own_row = problem.weights_row(tile.group, row_of(problem, tile, lane));
    int64 asked = LOOKAHEAD + 128 * warp;
    bool has_called = false;
    Sums sums;
    for (int base = warp * STEP; base < problem.inputs; base += WARPS * STEP) {
        if (LOADS_AHEAD) {
#pragma unroll
            for (int slot = 0; slot < 4; ++slot) weights[slot] = ahead[slot];
            load_weights(ahead, base + WARPS * STEP < problem.inputs ? base + WARPS * STEP : base);
        } else load_weights(weights, base);
        if (asked < bytes_of(WEIGHTS_FORMAT, base + STEP) + LOOKAHEAD) {
            if (asked < row_bytes) prefetch(own_row + asked);
            else if (!has_called) before_end(), has_called = true;
            asked += 128 * WARPS;
        }
        sums.add(weights, tile.end - tile.row, [&](int source, int run) {
            Inputs inputs = {};
            if (!is_past_end(base)) inputs.load(sources[source], nullptr, base + own_column() + run * TWIN);
            return inputs;
        });
    }
    if (!has_called) before_end();
    sums.store(partials);
}

extern "C" __global__ void __launch_bounds__(THREADS, divide_up(RESIDENT_WARPS, WARPS)) matmul_narrow(const Matmul problem) {
    __shared__ Partials partials[WARPS];
    wait_for_earlier_kernels();

    // The next tile is found early, so that its weights can follow this one's without a gap.
    Tiles<TOKENS, TILE_OUTPUTS> tiles;
    Tile tile, next;
    bool has_next = tiles.next(problem, next);
    if (has_next) prefetch_start(problem, next);
    while (has_next) {
        tile = next, has_next = tiles.next(problem, next);
        multiply(problem, tile, partials[threadIdx.x / 32], [&] {
            if (has_next) prefetch_start(problem, next);
        });
        __syncthreads();
        finish(problem, tile, partials);
        __syncthreads();
    }
}
