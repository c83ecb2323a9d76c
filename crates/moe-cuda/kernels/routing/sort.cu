// One pass of a radix sort: a counting sort of keys, and their positions, by one digit.
#include "routing/counting_sort.cuh"

struct SortPass {
    Sizes sizes;
    // Single rows. In the first pass `positions` is null, and each key is at its own.
    Matrix keys, positions, sorted_keys, sorted_positions;
    // Flipping the sign bit puts negative keys first.
    int64 sign_bit;
    int shift;

    int64 key(int entry) const { return load_integer(keys, 0, entry); }
    int bucket_of(int entry) const { return (key(entry) ^ sign_bit) >> shift & sizes.buckets - 1; }
    void prepare() const {}
    void describe(int, int, int, int) const {}
    void skip(int) const {}
    void place(int entry, int row) const {
        store_integer(sorted_keys, 0, row, key(entry));
        *(int*)sorted_positions.at(0, row) = positions.data ? *(const int*)positions.at(0, entry) : entry;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) count_digits(const SortPass pass) { count_entries(pass); }
extern "C" __global__ void __launch_bounds__(THREADS, 1) place_keys(const SortPass pass) { place_entries(pass); }
