// The small ops around a plan. Integers are widened to 64 bits and cut back when stored, so sums wrap.
#include "common/groups.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;

// Combines `value` over this thread and those before it, after `carry`, which then takes in the whole block.
template <class T, class Combine> T block_scan(T value, T& carry, Combine combine) {
    __shared__ T warp_totals[WARPS];
    for (int offset = 1; offset < 32; offset *= 2) {
        const T below = __shfl_up_sync(ALL_LANES, value, offset);
        if (lane_index() >= offset) value = combine(below, value);
    }
    __syncthreads();
    if (lane_index() == 31) warp_totals[threadIdx.x / 32] = value;
    __syncthreads();
    for (int warp = 0; warp < WARPS; ++warp) {
        if (warp == threadIdx.x / 32) value = combine(carry, value);
        carry = combine(carry, warp_totals[warp]);
    }
    return value;
}

// Calls `body(row, column)` for this thread's share of a matrix.
template <class Body> void for_each_element(int rows, int columns, Body body) {
    for (int64 element = thread_in_grid(); element < (int64)rows * columns; element += threads_in_grid()) {
        body((int)(element / columns), (int)(element % columns));
    }
}

// Calls `body(row, first, end)`, with the whole block, for its share of the tiles of a matrix's rows.
template <class Body> void for_each_row_tile(int rows, int columns, int tile, Body body) {
    const int64 tiles = ((int64)columns + tile - 1) / tile;
    for (int64 item = blockIdx.x; item < rows * tiles; item += gridDim.x) {
        const int64 first = item % tiles * tile;
        body((int)(item / tiles), (int)first, (int)min(first + tile, (int64)columns));
    }
}

// A warp for each row.
extern "C" __global__ void __launch_bounds__(THREADS)
fill(const Matrix out, const int rows, const int columns, const int64 bits) {
    wait_for_earlier_kernels();
    for (int64 row = warp_in_grid(); row < rows; row += warps_in_grid()) {
        for (int column = lane_index(); column < columns; column += 32) store_integer(out, row, column, bits);
    }
}

// Adds to `out`, which starts at zero.
extern "C" __global__ void __launch_bounds__(THREADS)
histogram(const Matrix out, const Matrix x, const int rows, const int columns, const int bins, const int tile) {
    // The low bins are counted here first; the rest are too many to be contended.
    constexpr int SHARED_BINS = 4096;
    __shared__ int counts[SHARED_BINS];
    const int shared_bins = min(bins, SHARED_BINS);
    wait_for_earlier_kernels();
    for_each_row_tile(rows, columns, tile, [&](int row, int first, int end) {
        for (int bin = threadIdx.x; bin < shared_bins; bin += THREADS) counts[bin] = 0;
        __syncthreads();
        for (int column = first + threadIdx.x; column < end; column += THREADS) {
            const uint64 bin = load_integer(x, row, column);
            if (bin < shared_bins) atomicAdd(&counts[bin], 1);
            else if (bin < bins) atomicAdd((int*)out.at(row, bin), 1);
        }
        __syncthreads();
        for (int bin = threadIdx.x; bin < shared_bins; bin += THREADS) {
            if (counts[bin]) atomicAdd((int*)out.at(row, bin), counts[bin]);
        }
    });
}

// A long row takes three launches, one for each `ScanStep`, and needs no scratch: between them, each tile's total waits
// in the place of its last result. A row that is one tile takes the last step alone.
extern "C" __global__ void __launch_bounds__(THREADS)
cumsum(const Matrix out, const Matrix x, const int rows, const int columns, const int tile, const int inclusive,
       const ScanStep step) {
    auto add = [](uint64 left, uint64 right) { return left + right; };
    wait_for_earlier_kernels();
    for_each_row_tile(rows, columns, step == ScanStep::ScanTotals ? columns : tile, [&](int row, int first, int end) {
        uint64 carry = 0;
        if (step == ScanStep::ScanTotals) {
            // The host makes no more tiles than threads. The last one's total is not needed.
            const int64 last = (threadIdx.x + 1ll) * tile - 1;
            const uint64 sum = block_scan<uint64>(last < columns - 1 ? load_integer(out, row, last) : 0, carry, add);
            if (last < columns - 1) store_integer(out, row, last, sum);
            return;
        }
        // An exclusive sum is the inclusive one of the row moved right.
        auto term = [&](int column) -> uint64 {
            return column < end && column + inclusive > 0 ? load_integer(x, row, column + inclusive - 1) : 0;
        };
        if (step == ScanStep::SumTiles) {
            uint64 partial = 0;
            for (int column = first + threadIdx.x; column < end; column += THREADS) partial += term(column);
            block_scan(partial, carry, add);
            if (threadIdx.x == 0) store_integer(out, row, end - 1, carry);
            return;
        }
        if (first > 0) carry = load_integer(out, row, first - 1);
        for (int base = first; base < end; base += THREADS) {
            const int column = base + threadIdx.x;
            const uint64 sum = block_scan(term(column), carry, add);
            // The next tile is reading this one's last result, which is already right.
            if (column < (end == columns ? end : end - 1)) store_integer(out, row, column, sum);
        }
    });
}

extern "C" __global__ void __launch_bounds__(THREADS)
round_up(const Matrix out, const Matrix x, const int rows, const int columns, const int64 multiple) {
    wait_for_earlier_kernels();
    for_each_element(rows, columns, [&](int row, int column) {
        const int64 value = load_integer(x, row, column), remainder = value % multiple;
        store_integer(out, row, column, (uint64)(value - remainder) + (remainder > 0 ? multiple : 0));
    });
}

extern "C" __global__ void __launch_bounds__(THREADS)
take(const Matrix out, const Matrix x, const int* indices, const int rows, const int columns, const int x_columns) {
    wait_for_earlier_kernels();
    for_each_element(rows, columns, [&](int row, int column) {
        const int index = indices[row * columns + column];
        store_integer(out, row, column, index < 0 ? 0 : load_integer(x, index / x_columns, index % x_columns));
    });
}

// One block. A group ends at the running sum of the sizes, or at the running maximum of the ends.
extern "C" __global__ void __launch_bounds__(THREADS)
make_groups(int* starts, int* lengths, const Matrix bounds, const int count, const int rows, const int are_sizes) {
    __shared__ uint32 ends[THREADS];
    auto combine = [&](uint32 left, uint32 right) {
        return are_sizes ? min(left + right, (uint32)rows) : max(left, right);
    };
    wait_for_earlier_kernels();
    uint32 carry = 0;
    for (int base = 0; base < count; base += THREADS) {
        const int group = base + threadIdx.x;
        const uint32 before = carry,
                     bound = group < count ? min(max(load_integer(bounds, 0, group), 0ll), (int64)rows) : 0;
        ends[threadIdx.x] = block_scan(bound, carry, combine);
        __syncthreads();
        const uint32 start = threadIdx.x == 0 ? before : ends[threadIdx.x - 1];
        if (group < count) starts[group] = start, lengths[group] = ends[threadIdx.x] - start;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
replicate(const Matrix out, const Matrix x, const GroupTable groups, const int batch) {
    wait_for_earlier_kernels();
    for_each_element(batch, groups.rows, [&](int row, int column) {
        const int group = count_not_above(groups.count, column,
                                          [&](int index) { return groups.starts[index] + groups.lengths[index]; });
        const bool inside = group < groups.count && groups.starts[group] <= column;
        store_integer(out, row, column, inside ? load_integer(x, row, group) : 0);
    });
}

extern "C" __global__ void __launch_bounds__(THREADS)
replicate_backward(const Matrix out, const Matrix x, const GroupTable groups, const int batch) {
    wait_for_earlier_kernels();
    for_each_row_tile(batch, groups.count, 1, [&](int row, int group, int) {
        const int start = groups.starts[group], length = groups.lengths[group];
        float partial = 0, total = 0;
#pragma unroll 4
        for (int offset = threadIdx.x; offset < length; offset += THREADS) {
            partial += load_float(x, row, start + offset);
        }
        block_scan(partial, total, [](float left, float right) { return left + right; });
        if (threadIdx.x == 0) store_float(out.at(row, group), out.dtype, total);
    });
}

// A warp for each sequence and expert. `ids` and `out` have `pairs` elements for each sequence.
extern "C" __global__ void __launch_bounds__(THREADS)
limit_sequences(int* out, const int* ids, const int sequences, const int pairs, const int experts, const int capacity) {
    wait_for_earlier_kernels();
    for (int64 item = warp_in_grid(); item < (int64)sequences * experts; item += warps_in_grid()) {
        const int start = item / experts * pairs, expert = item % experts;
        for (int first = 0, taken = 0; first < pairs; first += 32) {
            const int pair = first + lane_index();
            const bool is_own = pair < pairs && ids[start + pair] == expert;
            const uint32 own = __ballot_sync(ALL_LANES, is_own);
            if (is_own) out[start + pair] = taken + __popc(own & ((1u << lane_index()) - 1)) < capacity ? expert : -1;
            taken += __popc(own);
        }
    }
}
