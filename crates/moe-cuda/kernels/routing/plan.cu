// The planner: a counting sort of pairs by expert.
//
// The host sets CHOICES. With ids or a mask, entry p is pair p. When they are sorted, entry i is a position in
// `indices`, and two more launches first find the position that lists each pair first.
#include "common/groups.cuh"
#include "common/pair_lists.cuh"
#include "routing/counting_sort.cuh"
#include "settings.cuh"

constexpr int LIST_THREADS = 256;

struct PlanProblem {
    Sizes sizes;
    // [tokens, top_k]; or when sorted the indices, a single row like their bins.
    Matrix choices, bins;
    int *row_of_pair, *pair_of_row, *starts, *lengths, *counts, *first_positions;
    int top_k, rows;

    // -1 if it is out of range.
    int pair_of(int entry) const {
        if (CHOICES != ChoiceKind::Sorted) return entry;
        const uint64 pair = load_integer(choices, 0, entry);
        return pair < sizes.entries ? (int)pair : -1;
    }

    int bucket_of(int entry) const {
        uint64 id;
        if (CHOICES == ChoiceKind::Sorted) {
            const int pair = pair_of(entry);
            if (pair < 0 || first_positions[pair] != entry) return -1;
            id = count_not_above(sizes.buckets, entry, [&](int bin) { return load_integer(bins, 0, bin); });
        } else {
            const int token = (uint32)entry / top_k, choice = entry - token * top_k;
            if (CHOICES == ChoiceKind::Mask) return *choices.at(token, choice) ? choice : -1;
            id = load_integer(choices, token, choice);
        }
        return id < sizes.buckets ? (int)id : -1;
    }

    // Placing overwrites the rows that have a pair.
    void prepare() const {
        for (int64 row = thread_in_grid(); row < rows; row += threads_in_grid()) pair_of_row[row] = -1;
    }

    void describe(int expert, int start, int length, int count) const {
        starts[expert] = start, lengths[expert] = length, counts[expert] = count;
    }

    void place(int entry, int row) const {
        const int pair = pair_of(entry);
        row_of_pair[pair] = row;
        if (row >= 0) pair_of_row[row] = pair;
    }

    void skip(int entry) const {
        if (CHOICES != ChoiceKind::Sorted) row_of_pair[entry] = -1;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) count_pairs(const PlanProblem problem) { count_entries(problem); }
extern "C" __global__ void __launch_bounds__(THREADS, 1) place_pairs(const PlanProblem problem) {
    place_entries(problem);
}

// Launched with `step` 0, to mark every pair as not listed, and then with 1.
extern "C" __global__ void __launch_bounds__(THREADS) find_first_positions(const PlanProblem problem, const int step) {
    wait_for_earlier_kernels();
    for (int64 entry = thread_in_grid(); entry < problem.sizes.entries; entry += threads_in_grid()) {
        if (step == 0) problem.first_positions[entry] = problem.sizes.entries, problem.row_of_pair[entry] = -1;
        else if (const int pair = problem.pair_of(entry); pair >= 0)
            atomicMin(&problem.first_positions[pair], (int)entry);
    }
}

extern "C" __global__ void __launch_bounds__(LIST_THREADS)
list_pairs(int2* lists, const int* row_of_pair, const int tokens, const int top_k) {
    wait_for_earlier_kernels();
    const int lane = lane_index();
    for (int64 token = warp_in_grid(); token < tokens; token += warps_in_grid()) {
        int2* list = lists + token * top_k;
        int length = 0;
#pragma unroll 4
        for (int first = 0; first < top_k; first += 32) {
            const int row = first + lane < top_k ? row_of_pair[token * top_k + first + lane] : -1;
            const uint32 kept = __ballot_sync(ALL_LANES, row >= 0);
            if (row >= 0) list[length + __popc(kept & ((1u << lane) - 1))] = {row, first + lane};
            length += __popc(kept);
        }
        if (length + lane < min(top_k, (length / LIST_WINDOW + 1) * LIST_WINDOW)) list[length + lane] = {-1, 0};
    }
}
