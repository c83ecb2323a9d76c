// The GEMM for f32, for mixed dtypes and for cards before sm_80: true f32 multiply-adds, at any strides.
//
// A block computes 128 x 128 products, 16 inputs a step, and a thread two by two squares of 4 x 4.
#include "gemm/epilogue.cuh"
#include "gemm/variant.cuh"

constexpr int THREADS = 256, TILE = 128, HALF = TILE / 2, STEP = 16;
// With a gate, a tile's left half is gate rows and its right half the matching up rows.
constexpr int TILE_OUTPUTS = TILE / Gemm::OPERANDS;

// Four elements of the row at `row`, from `column` on. A null row, and columns past `end`, are zero.
inline float4 load_four(const Matrix& matrix, const char* row, int column, int end) {
    if (row && matrix.aligned && matrix.dtype == F32 && column + 4 <= end && (!GATED || column % 4 == 0)) {
        return *(const float4*)(row + (int64)column * 4);
    }
    auto element = [&](int index) {
        return row && index < end ? load_wide(row + index * matrix.column_stride, matrix.dtype) : 0.0f;
    };
    return {element(column), element(column + 1), element(column + 2), element(column + 3)};
}

// A thread's share of bringing one half of an operand's tile to shared memory: four elements that are adjacent
// where they are stored. That is four inputs of a line, or if TRANSPOSED one input of four lines.
template <bool TRANSPOSED> struct OperandLoader {
    const char* source;
    int first_line, end;
    float4 fetched;

    static int line() { return TRANSPOSED ? threadIdx.x % 16 * 4 : threadIdx.x / 4; }
    static int input() { return TRANSPOSED ? threadIdx.x / 16 : threadIdx.x % 4 * 4; }

    // `row_of` finds the stored row of a line, or if TRANSPOSED that of an input.
    template <class RowOf> void start(const Matrix& matrix, const char* base, int first, int lines_end, RowOf row_of) {
        first_line = first + line(), end = lines_end;
        source = TRANSPOSED ? base : first_line < end ? base + row_of(first_line) * matrix.row_stride : nullptr;
    }
    template <class RowOf> void fetch(const Matrix& matrix, int first_input, int input_end, RowOf row_of) {
        const int own = first_input + input();
        if (TRANSPOSED)
            fetched = load_four(matrix, own < input_end ? source + row_of(own) * matrix.row_stride : nullptr,
                                first_line, end);
        else fetched = load_four(matrix, source, own, input_end);
    }
    template <class Problem> void fetch_quantized(const Problem& problem, const Tile& tile, int first_input) {
        const int own = first_input + input();
        fetched = {};
        if (own >= tile.input_end || first_line >= end) return;
        const auto decoder = TRANSPOSED
                                 ? problem.template load_quantized<4>(tile.group, own, first_line, end)
                                 : problem.template load_quantized<4>(tile.group, first_line, own, tile.input_end);
        fetched = {decoder[0], decoder[1], decoder[2], decoder[3]};
    }
    void store(float (&stage)[STEP][TILE + 4], int half) const {
        float* to = &stage[input()][half * HALF + line()];
        if (TRANSPOSED) *(float4*)to = fetched;
        else
            to[0] = fetched.x, to[TILE + 4] = fetched.y, to[2 * (TILE + 4)] = fetched.z, to[3 * (TILE + 4)] = fetched.w;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) gemm_simt(const Gemm problem) {
    // [buffer][x or weights][input][row], padded against bank conflicts in the transposing stores.
    __shared__ __align__(16) float stages[2][2][STEP][TILE + 4];
    const int own_row = threadIdx.x / 16 * 4, own_column = threadIdx.x % 16 * 4;
    wait_for_earlier_kernels();

    for_each_tile<TILE, TILE_OUTPUTS>(problem, [&](const Tile& tile) {
        OperandLoader<Gemm::X_TRANSPOSED> x[2];
        OperandLoader<Gemm::WEIGHTS_TRANSPOSED> weights[2];
        auto source_row = [&](int row) { return problem.source_row(row); };
        auto same_row = [](int row) { return row; };
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int top = GATED * half * problem.outputs;
            x[half].start(problem.x, problem.x.data, tile.row + half * HALF, tile.end, source_row);
            weights[half].start(problem.weights, problem.weights_of(tile.group),
                                top + tile.column + (GATED ? 0 : half * HALF), top + problem.outputs, same_row);
        }
        auto fetch = [&](int step) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                x[half].fetch(problem.x, tile.input + step * STEP, tile.input_end, source_row);
                if constexpr (WeightFormat::QUANTIZED)
                    weights[half].fetch_quantized(problem, tile, tile.input + step * STEP);
                else weights[half].fetch(problem.weights, tile.input + step * STEP, tile.input_end, same_row);
            }
        };

        float accumulators[8][8] = {};
        const int steps = divide_up(tile.input_end - tile.input, STEP);
        fetch(0);
        for (int step = 0; step < steps; ++step) {
            auto& stage = stages[step % 2];
#pragma unroll
            for (int half = 0; half < 2; ++half) x[half].store(stage[0], half), weights[half].store(stage[1], half);
            __syncthreads();
            if (step + 1 < steps) fetch(step + 1);
#pragma unroll
            for (int input = 0; input < STEP; ++input) {
                __align__(16) float left[8], right[8];
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    *(float4*)&left[half * 4] = *(const float4*)&stage[0][input][half * HALF + own_row];
                    *(float4*)&right[half * 4] = *(const float4*)&stage[1][input][half * HALF + own_column];
                }
#pragma unroll
                for (int index = 0; index < 64; ++index) {
                    accumulators[index / 8][index % 8] += left[index / 8] * right[index % 8];
                }
            }
        }
        __syncthreads();

        auto each = [&](auto body) {
#pragma unroll
            for (int line = 0; line < 8; ++line) {
                auto output = [&](int index) {
                    return Output{accumulators[line][index], accumulators[line][index + GATED * 4]};
                };
#pragma unroll
                for (int index = 0; index < 8 / Gemm::OPERANDS; index += 2) {
                    body(tile.row + line / 4 * HALF + own_row + line % 4,
                         tile.column + index / 4 * HALF + own_column + index % 4, output(index), output(index + 1));
                }
            }
        };
        add_extras(problem, tile, each);
        store_directly<false>(problem, tile, each);
    });
}
