// The matmul for f32, for mixed dtypes and for cards before sm_80: true f32 multiply-adds, at any strides.
//
// A block computes 128 x 128 products, 16 inputs a step, and a thread two by two squares of 4 x 4.
#include "matmul.cuh"

constexpr int THREADS = 256, TILE = 128, HALF = TILE / 2, STEP = 16;
// When fused, a tile's left half is gate rows and its right half the matching up rows.
constexpr int TILE_OUTPUTS = FUSED ? HALF : TILE;

// Four inputs of the row at `row`, from `input` on. A null row, and inputs past the end, are zero.
inline float4 load_inputs(const Matrix& matrix, const char* row, int input, int inputs) {
    if (row && matrix.aligned && matrix.dtype == F32 && input + 4 <= inputs) return *(const float4*)(row + (int64)input * 4);
    auto element = [&](int index) {
        return row && index < inputs ? load_float(row + index * matrix.column_stride, matrix.dtype) : 0.0f;
    };
    return {element(input), element(input + 1), element(input + 2), element(input + 3)};
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) matmul_fma(const Matmul problem) {
    // [buffer][x or weights][input][row], padded against bank conflicts in the transposing stores.
    __shared__ __align__(16) float stages[2][2][STEP][TILE + 4];
    const int load_row = threadIdx.x / 4, load_input = threadIdx.x % 4 * 4;
    const int own_row = threadIdx.x / 16 * 4, own_column = threadIdx.x % 16 * 4;
    wait_for_earlier_kernels();

    for_each_tile<TILE, TILE_OUTPUTS>(problem, [&](const Tile& tile) {
        const char* sources[2][2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int row = tile.row + half * HALF + load_row, output = tile.column + (FUSED ? 0 : half * HALF) + load_row;
            sources[0][half] = row < tile.end ? problem.x.at(problem.source_row(row), 0) : nullptr;
            sources[1][half] = output < problem.outputs ? problem.weight_row(tile.group, output + FUSED * half * problem.outputs) : nullptr;
        }
        float4 fetched[2][2];
        auto fetch = [&](int step) {
#pragma unroll
            for (int part = 0; part < 4; ++part) {
                const Matrix& matrix = part < 2 ? problem.x : problem.weights;
                fetched[part / 2][part % 2] = load_inputs(matrix, sources[part / 2][part % 2], step * STEP + load_input, problem.inputs);
            }
        };

        float sums[8][8] = {};
        const int steps = divide_up(problem.inputs, STEP);
        fetch(0);
        for (int step = 0; step < steps; ++step) {
            auto& stage = stages[step % 2];
#pragma unroll
            for (int part = 0; part < 4; ++part) {
                const float* values = &fetched[part / 2][part % 2].x;
#pragma unroll
                for (int index = 0; index < 4; ++index) stage[part / 2][load_input + index][part % 2 * HALF + load_row] = values[index];
            }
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
                for (int index = 0; index < 64; ++index) sums[index / 8][index % 8] += left[index / 8] * right[index % 8];
            }
        }
        __syncthreads();

#pragma unroll
        for (int line = 0; line < 8; ++line) {
            const int row = tile.row + line / 4 * HALF + own_row + line % 4;
            if (row >= tile.end) continue;
            auto result = [&](int index) {
                const float value = sums[line][index];
                return FUSED ? value * sigmoid(value) * sums[line][index % 4 + 4] : value;
            };
#pragma unroll
            for (int index = 0; index < (FUSED ? 4 : 8); index += 2) {
                store_pair(problem, row, tile.column + index / 4 * HALF + own_column + index % 4, result(index), result(index + 1));
            }
        }
    });
}
