// Ops that take each element on its own: arithmetic, and moving entries. The host sets OPERATION.
#include "sparse/sparse.cuh"

constexpr int THREADS = 256;
// Elements whose loads are in flight together in a thread.
constexpr int BATCH = 4;

struct Elements {
    Stack out, x, other;
    Index index;
    const int* sources;
    // Of the side that is walked: the values, where one side is dense.
    int64 count;
    int shape[4];
    // Whether all views are contiguous and alike, so that a position need not be taken apart.
    int is_flat;
    float number;
};

struct Place {
    int64 batch, matrix, row, column;

    char* in(const Stack& stack) const { return stack.at(batch, matrix, row, column); }
};

inline Place place_of(const Elements& all, uint64 position) {
    if (all.is_flat) return {0, 0, 0, (int64)position};
    auto take = [&](uint32 extent) -> int64 {
        const uint64 before = position;
        position /= extent;
        return before - position * extent;
    };
    constexpr bool IS_BLOCKS = OPERATION == Map::Expand || OPERATION == Map::Sample || OPERATION == Map::Reorder;
    const int64 column = take(IS_BLOCKS ? BLOCK : all.shape[3]), row = take(IS_BLOCKS ? BLOCK : all.shape[2]),
                matrix = take(all.shape[1]);
    return {(int64)position, matrix, row, column};
}

// Where an element of the values lies in a dense tensor.
inline Place dense_place(const Index& index, const Place& own) {
    const uint32 line = index.lines[own.matrix];
    return {own.batch, line / index.rows, line % index.rows * BLOCK + own.row,
            index.columns[own.matrix] * BLOCK + own.column};
}

inline float result_at(const Elements& all, const Place& own) {
    static_assert(OPERATION <= Map::Reorder, "this operation needs a branch here");
    if constexpr (OPERATION == Map::Clear) return 0;
    Place from = own;
    if constexpr (OPERATION == Map::Sample) from = dense_place(all.index, own);
    if constexpr (OPERATION == Map::Reorder) from.matrix = all.sources[own.matrix];
    const float value = Vector<FIRST>::load(from.in(all.x))[0];
    if constexpr (OPERATION == Map::Add) return value + Vector<SECOND>::load(own.in(all.other))[0];
    if constexpr (OPERATION == Map::Multiply) return value * Vector<SECOND>::load(own.in(all.other))[0];
    if constexpr (OPERATION == Map::Keep) return *own.in(all.other) ? value : all.number;
    return OPERATION == Map::Scale ? value * all.number : value;
}

extern "C" __global__ void __launch_bounds__(THREADS) elements(const Elements all) {
    wait_for_earlier_kernels();
    for (int64 first = (int64)blockIdx.x * THREADS * BATCH + threadIdx.x; first < all.count;
         first += threads_in_grid() * BATCH) {
        float results[BATCH];
        char* addresses[BATCH];
#pragma unroll
        for (int step = 0; step < BATCH; ++step) {
            const Place own = place_of(all, min(first + step * THREADS, all.count - 1));
            results[step] = result_at(all, own);
            addresses[step] = (OPERATION == Map::Expand ? dense_place(all.index, own) : own).in(all.out);
        }
#pragma unroll
        for (int step = 0; step < BATCH; ++step) {
            if (first + step * THREADS < all.count) Vector<OUT>::store(addresses[step], results + step);
        }
    }
}
