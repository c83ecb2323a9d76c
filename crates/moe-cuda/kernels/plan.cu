// A stable counting sort of pairs by expert, in two launches.
//
// Pairs are cut into one tile a block. `count_pairs` writes each tile's histogram. Every block of `place_pairs`
// then sums those for itself, which is cheaper than a third launch, and places its own pairs.
// One small tile needs no first launch.
#include "prelude.cuh"

constexpr int WARPS = 32, THREADS = 32 * WARPS;
// Experts are taken this many at a time, so that any number of them fits in shared memory.
constexpr int WINDOW = 256, COUNT_WINDOW = 8192;

struct Problem {
    // Ids, or a mask if their dtype is U8.
    Matrix choices;
    int *row_of_pair, *pair_of_row, *starts, *lengths, *counts;
    // [tiles, experts]; null if `count_pairs` is not launched.
    int* histograms;
    int pairs, top_k, experts, rows;
    // A multiple of THREADS.
    int tile_pairs;
    // `capacity` is negative if there is none.
    int max_pairs, multiple, capacity;

    // -1 for a pair with no expert.
    int expert_of(int pair) const {
        int choice = pair % top_k;
        int64 id = load_integer(choices.at(pair / top_k, choice), choices.dtype);
        if (choices.dtype == U8) return id ? choice : -1;
        return id >= 0 && id < experts ? id : -1;
    }

    // Placing overwrites the rows that have a pair.
    void mark_rows_unused() const {
        for (int64 row = blockIdx.x * THREADS + threadIdx.x; row < rows; row += gridDim.x * THREADS) pair_of_row[row] = -1;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) count_pairs(const Problem problem) {
    __shared__ int histogram[COUNT_WINDOW];
    wait_for_earlier_kernels();
    problem.mark_rows_unused();
    const int first = blockIdx.x * problem.tile_pairs, end = min((int64)first + problem.tile_pairs, (int64)problem.pairs);

    for (int base = 0; base < problem.experts; base += COUNT_WINDOW) {
        const int size = min(COUNT_WINDOW, problem.experts - base);
        for (int slot = threadIdx.x; slot < size; slot += THREADS) histogram[slot] = 0;
        __syncthreads();
        for (int pair = first + threadIdx.x; pair < end; pair += THREADS) {
            uint32 slot = problem.expert_of(pair) - base;
            if (slot < size) atomicAdd(&histogram[slot], 1);
        }
        __syncthreads();
        int* out = problem.histograms + (int64)blockIdx.x * problem.experts + base;
        for (int slot = threadIdx.x; slot < size; slot += THREADS) out[slot] = histogram[slot];
    }
}

// The sum of `value` over the threads before this one, plus `carry`, which then grows by the block's total.
inline int block_exclusive_sum(int value, int& carry, int (&warp_totals)[WARPS]) {
    const int inclusive = warp_inclusive_sum(value);
    if (lane_index() == 31) warp_totals[threadIdx.x / 32] = inclusive;
    __syncthreads();
    const int through_warp = warp_inclusive_sum(warp_totals[lane_index()]);
    const int before = carry + __shfl_sync(ALL_LANES, through_warp, threadIdx.x / 32) - __shfl_sync(ALL_LANES, inclusive, 31);
    carry += __shfl_sync(ALL_LANES, through_warp, 31);
    return before + inclusive - value;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) place_pairs(const Problem problem) {
    // For each warp and expert: first its pairs, then the rank within the expert of its next pair.
    __shared__ int ranks[WARPS][WINDOW];
    __shared__ int earlier[WINDOW], totals[WINDOW], starts[WINDOW], lengths[WINDOW];
    __shared__ int scan_space[2][WARPS];
    const int lane = lane_index(), warp = threadIdx.x / 32;
    wait_for_earlier_kernels();
    if (!problem.histograms) problem.mark_rows_unused();

    // Each warp owns a run of pairs, and walks it 32 at a time.
    const int run = problem.tile_pairs / WARPS;
    const int64 first = (int64)blockIdx.x * problem.tile_pairs + warp * run, end = min(first + run, (int64)problem.pairs);
    int pairs_before = 0, rows_before = 0;

    for (int base = 0; base < problem.experts; base += WINDOW) {
        const int size = min(WINDOW, problem.experts - base);
        for (int slot = lane; slot < size; slot += 32) ranks[warp][slot] = 0;
        if (threadIdx.x < size) earlier[threadIdx.x] = totals[threadIdx.x] = 0;
        __syncthreads();

        for (int64 pair = first + lane; pair < end; pair += 32) {
            uint32 slot = problem.expert_of(pair) - base;
            if (slot < size) atomicAdd(&ranks[warp][slot], 1);
        }
        if (problem.histograms) {
            const int slot = threadIdx.x % size, step = THREADS / size;
            int before = 0, total = 0;
#pragma unroll 16
            for (int tile = threadIdx.x < step * size ? threadIdx.x / size : gridDim.x; tile < gridDim.x; tile += step) {
                int count = problem.histograms[(int64)tile * problem.experts + base + slot];
                total += count;
                if (tile < blockIdx.x) before += count;
            }
            if (before) atomicAdd(&earlier[slot], before);
            if (total) atomicAdd(&totals[slot], total);
        }
        __syncthreads();

        // From here a thread stands for an expert.
        const int expert = base + threadIdx.x;
        int count = 0;
        if (threadIdx.x < size) {
            int rank = earlier[threadIdx.x];
#pragma unroll
            for (int owner = 0; owner < WARPS; ++owner) {
                int pairs = ranks[owner][threadIdx.x];
                ranks[owner][threadIdx.x] = rank;
                rank += pairs;
            }
            count = problem.histograms ? totals[threadIdx.x] : rank;
        }
        int start, length;
        if (problem.capacity >= 0) {
            start = (uint32)expert * problem.capacity;
            length = min(count, problem.capacity);
        } else {
            start = min(block_exclusive_sum(count, pairs_before, scan_space[0]), problem.max_pairs);
            length = min(count, problem.max_pairs - start);
            if (problem.multiple > 1) {
                int padded = ((uint32)length + problem.multiple - 1) / problem.multiple * problem.multiple;
                start = block_exclusive_sum(padded, rows_before, scan_space[1]);
            }
        }
        if (threadIdx.x < size) {
            starts[threadIdx.x] = start;
            lengths[threadIdx.x] = length;
            if (blockIdx.x == 0) problem.starts[expert] = start, problem.lengths[expert] = length, problem.counts[expert] = count;
        }
        __syncthreads();

        for (int64 step = first; step < end; step += 32) {
            const int pair = step + lane, chosen = pair < end ? problem.expert_of(pair) : -1;
            const uint32 slot = chosen - base, peers = __match_any_sync(ALL_LANES, chosen);
            const int place = __popc(peers & ((1u << lane) - 1)), rank = slot < size ? ranks[warp][slot] + place : 0;
            __syncwarp();
            if (slot < size) {
                if (place == 0) ranks[warp][slot] = rank + __popc(peers);
                const int row = rank < lengths[slot] ? starts[slot] + rank : -1;
                problem.row_of_pair[pair] = row;
                if (row >= 0) problem.pair_of_row[row] = pair;
            } else if (chosen < 0 && pair < end && base == 0) {
                problem.row_of_pair[pair] = -1;
            }
            __syncwarp();
        }
    }
}
