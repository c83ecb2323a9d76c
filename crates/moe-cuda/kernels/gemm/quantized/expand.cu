// Copies the matrices of `Packed` weights into the tokens' dtype, for the dense GEMM to multiply long groups by.
//
// Each weight is decoded as kernel.cu would. The host sets ELEMENT. Inputs and outputs are multiples of 64.
#include "gemm/variant.cuh"

// A warp takes SPAN inputs of ROWS rows. Its halves take alternate rows, and a thread decodes 16 adjacent weights.
constexpr int THREADS = 256, ROWS = 8, SPAN = 256;

// `out` is contiguous, with `lines` rows for each group.
extern "C" __global__ void __launch_bounds__(THREADS) expand(const Gemm problem, uint4* out, const int lines) {
    // Through this, each store fills whole sectors. The padding puts the chunks of eight lanes on different banks.
    __shared__ uint4 all_chunks[THREADS / 32][ROWS][2][16 + 4];
    auto& chunks = all_chunks[threadIdx.x / 32];
    const uint32 spans = divide_up(problem.inputs, SPAN), items = problem.groups.count * (lines / ROWS) * spans;
    const uint32 lane = lane_index(), row_chunks = (uint32)problem.inputs / 8;
    wait_for_earlier_kernels();
    for (uint32 item = warp_in_grid(); item < items; item += warps_in_grid()) {
        const uint32 line = item / spans * ROWS, first_column = item % spans * SPAN;
        const int group = line / lines, own_row = line % lines + lane / 16;
        const uint32 column = min(first_column + lane % 16 * 16, problem.inputs - 16);
        const char *codes = problem.weights_row(group, own_row), *scales = problem.scales_row(group, own_row);
        const int64 next_scales = problem.rows_per_scale_log2 == 0 ? problem.scales.row_stride : 0;
        WeightFormat::Decoder<16> weights[ROWS / 2];
#pragma unroll
        for (auto& decoder : weights) {
            decoder.load(codes, scales, column);
            codes += 2 * problem.weights.row_stride, scales += 2 * next_scales;
        }
        __syncwarp();
#pragma unroll
        for (int index = 0; index < ROWS; ++index) {
            auto pair = [&](int number) { return weights[index / 2].pair<ELEMENT>(index % 2 * 4 + number); };
            chunks[index / 2 * 2 + lane / 16][index % 2][lane % 16] = {pair(0), pair(1), pair(2), pair(3)};
        }
        __syncwarp();
        if (first_column / 8 + lane >= row_chunks) continue;
        uint4* to = out + (uint64)line * row_chunks + first_column / 8 + lane;
#pragma unroll
        for (int row = 0; row < ROWS; ++row, to += row_chunks) *to = chunks[row][lane % 2][lane / 2];
    }
}
