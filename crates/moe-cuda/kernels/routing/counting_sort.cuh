// A stable counting sort of entries into buckets, in two launches. The planner and the radix sort are both this.
//
// Entries are cut into one tile a block. `count_entries` writes each tile's histogram. Every block of
// `place_entries` then sums those for itself, which is cheaper than a third launch, and places its own entries.
// One small tile needs no first launch.
//
// A problem has a `Sizes sizes`, and these methods:
//   bucket_of(entry), or -1 for none;
//   prepare(), which the whole grid runs before any entry is placed;
//   describe(bucket, start, length, count), called once for each bucket;
//   place(entry, row), with a row of -1 for an entry that finds no room;
//   skip(entry), for an entry with no bucket.
#pragma once
#include "common/matrix.cuh"

constexpr int WARPS = 32, THREADS = 32 * WARPS;
// Buckets are taken this many at a time, so that any number of them fits in shared memory.
constexpr int WINDOW = 256, COUNT_WINDOW = 8192;

struct Sizes {
    // [tiles, buckets]; null if `count_entries` is not launched.
    int* histograms;
    int entries, buckets;
    // A multiple of THREADS.
    int tile_entries;
    // As in `PlanRule`. `capacity` is negative if there is none.
    int max_entries, multiple, capacity;
};

template <class Problem> void count_entries(const Problem& problem) {
    const Sizes& sizes = problem.sizes;
    __shared__ int histogram[COUNT_WINDOW];
    wait_for_earlier_kernels();
    problem.prepare();
    const int first = blockIdx.x * sizes.tile_entries,
              end = min((int64)first + sizes.tile_entries, (int64)sizes.entries);

    for (int base = 0; base < sizes.buckets; base += COUNT_WINDOW) {
        const int size = min(COUNT_WINDOW, sizes.buckets - base);
        for (int slot = threadIdx.x; slot < size; slot += THREADS) histogram[slot] = 0;
        __syncthreads();
        for (int entry = first + threadIdx.x; entry < end; entry += THREADS) {
            uint32 slot = problem.bucket_of(entry) - base;
            if (slot < size) atomicAdd(&histogram[slot], 1);
        }
        __syncthreads();
        int* out = sizes.histograms + (int64)blockIdx.x * sizes.buckets + base;
        for (int slot = threadIdx.x; slot < size; slot += THREADS) out[slot] = histogram[slot];
    }
}

// The sum of `value` over the threads before this one, plus `carry`, which then grows by the block's total.
inline int block_exclusive_sum(int value, int& carry, int (&warp_totals)[WARPS]) {
    const int inclusive = warp_inclusive_sum(value);
    if (lane_index() == 31) warp_totals[threadIdx.x / 32] = inclusive;
    __syncthreads();
    const int through_warp = warp_inclusive_sum(warp_totals[lane_index()]);
    const int before =
        carry + __shfl_sync(ALL_LANES, through_warp, threadIdx.x / 32) - __shfl_sync(ALL_LANES, inclusive, 31);
    carry += __shfl_sync(ALL_LANES, through_warp, 31);
    return before + inclusive - value;
}

// The lanes whose slot is the same, if that is within the window. `match.any` takes a turn for each distinct value, so
// a ballot for each bit is faster, unless there are few `slots`, or few lanes have one, as in a mask.
inline uint32 lanes_with_slot(uint32 slot, int slots) {
    auto matched = [&] { return __match_any_sync(ALL_LANES, min(slot, (uint32)WINDOW)); };
    if (slots <= 16) return matched();
    uint32 peers = __ballot_sync(ALL_LANES, slot < WINDOW);
    if (__popc(peers) <= 6) return matched();
#pragma unroll
    for (int bit = 1; bit < WINDOW; bit *= 2) {
        const uint32 set = __ballot_sync(ALL_LANES, slot & bit);
        peers &= slot & bit ? set : ~set;
    }
    return peers;
}

template <class Problem> void place_entries(const Problem& problem) {
    const Sizes& sizes = problem.sizes;
    // For each warp and bucket: first its entries, then the rank within the bucket of its next entry.
    __shared__ int ranks[WARPS][WINDOW];
    __shared__ int earlier[WINDOW], totals[WINDOW], starts[WINDOW], lengths[WINDOW];
    __shared__ int scan_space[2][WARPS];
    const int lane = lane_index(), warp = threadIdx.x / 32;
    wait_for_earlier_kernels();
    if (!sizes.histograms) problem.prepare();

    // Each warp owns a stretch of entries, and walks it 32 at a time.
    const int stretch = sizes.tile_entries / WARPS;
    const int64 first = (int64)blockIdx.x * sizes.tile_entries + warp * stretch,
                end = min(first + stretch, (int64)sizes.entries);
    int entries_before = 0, rows_before = 0;

    for (int base = 0; base < sizes.buckets; base += WINDOW) {
        const int size = min(WINDOW, sizes.buckets - base);
        for (int slot = lane; slot < size; slot += 32) ranks[warp][slot] = 0;
        if (threadIdx.x < size) earlier[threadIdx.x] = totals[threadIdx.x] = 0;
        __syncthreads();

        for (int64 entry = first + lane; entry < end; entry += 32) {
            uint32 slot = problem.bucket_of(entry) - base;
            if (slot < size) atomicAdd(&ranks[warp][slot], 1);
        }
        if (sizes.histograms) {
            const int slot = threadIdx.x % size, step = THREADS / size;
            int before = 0, total = 0;
#pragma unroll 16
            for (int tile = threadIdx.x < step * size ? threadIdx.x / size : gridDim.x; tile < gridDim.x;
                 tile += step) {
                int count = sizes.histograms[(int64)tile * sizes.buckets + base + slot];
                total += count;
                if (tile < blockIdx.x) before += count;
            }
            if (before) atomicAdd(&earlier[slot], before);
            if (total) atomicAdd(&totals[slot], total);
        }
        __syncthreads();

        // From here a thread stands for a bucket.
        const int bucket = base + threadIdx.x;
        int count = 0;
        if (threadIdx.x < size) {
            int rank = earlier[threadIdx.x];
#pragma unroll
            for (int owner = 0; owner < WARPS; ++owner) {
                int entries = ranks[owner][threadIdx.x];
                ranks[owner][threadIdx.x] = rank;
                rank += entries;
            }
            count = sizes.histograms ? totals[threadIdx.x] : rank;
        }
        int start, length;
        if (sizes.capacity >= 0) {
            start = (uint32)bucket * sizes.capacity;
            length = min(count, sizes.capacity);
        } else {
            start = min(block_exclusive_sum(count, entries_before, scan_space[0]), sizes.max_entries);
            length = min(count, sizes.max_entries - start);
            if (sizes.multiple > 1) {
                int padded = ((uint32)length + sizes.multiple - 1) / sizes.multiple * sizes.multiple;
                start = block_exclusive_sum(padded, rows_before, scan_space[1]);
            }
        }
        if (threadIdx.x < size) {
            starts[threadIdx.x] = start;
            lengths[threadIdx.x] = length;
            if (blockIdx.x == 0) problem.describe(bucket, start, length, count);
        }
        __syncthreads();

        for (int64 step = first; step < end; step += 32) {
            const int entry = step + lane, chosen = entry < end ? problem.bucket_of(entry) : -1;
            const uint32 slot = chosen - base, peers = lanes_with_slot(slot, size);
            const int place = __popc(peers & ((1u << lane) - 1)), rank = slot < size ? ranks[warp][slot] + place : 0;
            __syncwarp();
            if (slot < size) {
                if (place == 0) ranks[warp][slot] = rank + __popc(peers);
                problem.place(entry, rank < lengths[slot] ? starts[slot] + rank : -1);
            } else if (chosen < 0 && entry < end && base == 0) {
                problem.skip(entry);
            }
            __syncwarp();
        }
    }
}
