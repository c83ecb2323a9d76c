// The matmul for decoding, where groups have few rows and the time goes into reading the weights.
//
// A block takes 32 rows of weights, and its warps take turns along them, 64 inputs at a time. Weights go from memory
// straight into registers, where packed ones are decoded. A lane holds 16 adjacent inputs of 4 rows, which is not the
// order of a fragment; but the tokens are read in the same order, so the sums are the same.
//
// The host defines WARPS, X_DTYPE and WEIGHTS_FORMAT, and ON_TENSOR_CORES if they suit those. Rows start on 16 bytes.
#include "ampere.cuh"
#include "epilogue.cuh"

constexpr int THREADS = 32 * WARPS, LINES = 32, STEP = 64;
// With a gate, the first half of the lines are gate rows and the second half their up rows.
constexpr int TILE_OUTPUTS = LINES / OPERANDS;
constexpr int TOKENS = ON_TENSOR_CORES ? 16 : 8;
// A row is asked for this many bytes before it is needed.
constexpr int LOOKAHEAD = 256 * WARPS;

using Weights = Run<WEIGHTS_FORMAT, 16>;
using Inputs = Run<X_DTYPE, 16>;
// A lane's share of one step: its weights, and the first tokens' inputs.
struct Step {
    Weights weights[4];
    Inputs inputs;
};
// Packed weights leave the registers for a second step, which loads while the first is decoded.
constexpr bool LOADS_AHEAD = PACKING && ON_TENSOR_CORES;

// One warp's sums, padded against bank conflicts.
using Partials = float[TOKENS][LINES + 4];

inline void prefetch(const char* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

#if ON_TENSOR_CORES
// Weights are the left operand, two fragments of 16 lines, and each 8 tokens a right one.
struct Sums {
    static constexpr int SOURCES = TOKENS / 8;
    float sums[SOURCES][2][4] = {};

    static int token_of(int source) { return 8 * source + lane_index() / 4; }

    template <class Load> void add(const Weights (&weights)[4], Inputs inputs, int tokens, Load load) {
        uint32 left[2][4][4];
#pragma unroll
        for (int index = 0; index < 32; ++index) {
            left[index / 16][index / 4 % 4][index % 4] = weights[index / 16 * 2 + index % 2].pair<X_DTYPE>(index / 2 % 8);
        }
#pragma unroll
        for (int source = 0; source < SOURCES; ++source) {
            if (source > 0 && 8 * source >= tokens) break;
            if (source > 0) inputs = load(source);
#pragma unroll
            for (int index = 0; index < 8; ++index) {
                mma<X_DTYPE>(sums[source][index % 2], left[index % 2][index / 2], inputs.words[index / 2 * 2], inputs.words[index / 2 * 2 + 1]);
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

    template <class Load> void add(const Weights (&weights)[4], Inputs inputs, int tokens, Load load) {
        float left[4][16];
#pragma unroll
        for (int index = 0; index < 64; ++index) left[index / 16][index % 16] = weights[index / 16][index % 16];
#pragma unroll
        for (int source = 0; source < SOURCES; ++source) {
            if (source > 0 && source >= tokens) break;
            if (source > 0) inputs = load(source);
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

extern "C" __global__ void __launch_bounds__(THREADS, divide_up(12, WARPS)) matmul_narrow(const Matmul problem) {
    __shared__ Partials partials[WARPS];
    const int lane = lane_index(), warp = threadIdx.x / 32;
    const int64 row_bytes = bytes_of(WEIGHTS_FORMAT, problem.inputs);
    wait_for_earlier_kernels();

    for_each_tile<TOKENS, TILE_OUTPUTS>(problem, [&](const Tile& tile) {
        // Lines past the last output, and tokens past the last row, repeat those.
        auto row_of = [&](int line) { return line / TILE_OUTPUTS * problem.outputs + min(tile.column + line % TILE_OUTPUTS, problem.outputs - 1); };
        const char* const own_row = problem.weights_row(tile.group, row_of(lane));
        for (int byte = 128 * warp; byte < min(row_bytes, (int64)LOOKAHEAD); byte += 128 * WARPS) prefetch(own_row + byte);
        const char *rows[4], *scales[4];
#pragma unroll
        for (int slot = 0; slot < 4; ++slot) {
            const int row = row_of(8 * slot + lane / 4);
            rows[slot] = problem.weights_row(tile.group, row), scales[slot] = problem.scales_row(tile.group, row);
        }
        int sources[Sums::SOURCES];
#pragma unroll
        for (int source = 0; source < Sums::SOURCES; ++source) sources[source] = problem.source_row(min(tile.row + Sums::token_of(source), tile.end - 1));

        auto load_inputs = [&](int source, int base) {
            Inputs inputs;
            inputs.load(problem.x.at(sources[source], 0), nullptr, base + lane % 4 * 16);
            return inputs;
        };
        auto load_step = [&](int base) {
            Step step;
#pragma unroll
            for (int slot = 0; slot < 4; ++slot) step.weights[slot].load(rows[slot], scales[slot], base + lane % 4 * 16);
            step.inputs = load_inputs(0, base);
            return step;
        };
        Sums sums;
        Step ahead;
        if (LOADS_AHEAD && warp * STEP < problem.inputs) ahead = load_step(warp * STEP);
        for (int base = warp * STEP; base < problem.inputs; base += WARPS * STEP) {
            const Step step = LOADS_AHEAD ? ahead : load_step(base);
            if (LOADS_AHEAD) ahead = load_step(base + WARPS * STEP < problem.inputs ? base + WARPS * STEP : base);
            if (const int64 byte = bytes_of(WEIGHTS_FORMAT, base) + LOOKAHEAD; byte < row_bytes) prefetch(own_row + byte);
            sums.add(step.weights, step.inputs, tile.end - tile.row, [&](int source) { return load_inputs(source, base); });
        }
        sums.store(partials[warp]);
        __syncthreads();
        finish(problem, tile, partials);
        __syncthreads();
    });
}
