// Copies matrices of MXFP4 into E4M3 with a scale for each row, for many_tokens.cu to multiply long groups by.
//
// Half a warp takes a row, and a lane 16 adjacent weights at a time.
#include "gemm/fp8/mxfp4.cuh"
#include "gemm/variant.cuh"

constexpr int THREADS = 256, ROW_LANES = 16, DEPTH = 4;

// Both outputs are contiguous. Each group has `lines` rows, which are an even number.
extern "C" __global__ void __launch_bounds__(THREADS)
expand_to_fp8(const Gemm problem, uint4* const codes, float* const scales, const int lines) {
    // By distance.
    __shared__ uint2 tables[THREADS];
    tables[threadIdx.x] = magnitudes_at(threadIdx.x);
    __syncthreads();
    const uint32 chunks = (uint32)problem.inputs / 16, own = threadIdx.x % ROW_LANES;
    wait_for_earlier_kernels();
    for (uint32 line = thread_in_grid() / ROW_LANES; line < problem.groups.count * lines;
         line += threads_in_grid() / ROW_LANES) {
        const uint2* words = (const uint2*)problem.weights_row(line / lines, line % lines);
        const uint8* exponents = (const uint8*)problem.scales_row(line / lines, line % lines);
        if (16 * own < chunks) prefetch((const char*)(words + 16 * own));
        uint32 largest = 0;
#pragma unroll DEPTH
        for (uint32 block = own; block < chunks / 2; block += ROW_LANES) largest = max(largest, exponents[block]);
        largest = warp_max<ROW_LANES>(largest);
        if (own == 0) scales[line] = common_factor(largest);
#pragma unroll 1
        for (uint32 first = own; first < chunks; first += DEPTH * ROW_LANES) {
            uint2 sixteens[DEPTH], own_tables[DEPTH];
#pragma unroll
            for (int slot = 0; slot < DEPTH; ++slot) {
                const uint32 chunk = min(first + slot * ROW_LANES, chunks - 1);
                sixteens[slot] = words[chunk], own_tables[slot] = tables[largest - exponents[chunk / 2]];
            }
#pragma unroll
            for (int slot = 0; slot < DEPTH; ++slot) {
                const uint2 table = own_tables[slot], both = sixteens[slot];
                if (first + slot * ROW_LANES >= chunks) break;
                codes[(uint64)line * chunks + first + slot * ROW_LANES] = {
                    look_up(table, both.x, 0), look_up(table, both.x, 1), look_up(table, both.y, 0),
                    look_up(table, both.y, 1)};
            }
        }
    }
}
