// Joins the results of the parts of long lines, in a fixed order. A warp takes one row.
#include "sparse/attention/rows.cuh"

constexpr int THREADS = 256;

// Part p counts `weight(p)` times. A lane has two adjacent columns of each 64.
template <int SIDE, class Weight>
void merge_row(const Attention& problem, const Place& place, int row, int parts, Weight weight) {
    const ResultRow<SIDE> result{problem, place, row};
    const float* from = result.partial() + 2 * lane_index();
    float sums[WIDTH / 32] = {};
#pragma unroll 4
    for (int part = 0; part < parts; ++part) {
        const float factor = weight(part);
#pragma unroll
        for (int panel = 0; panel < WIDTH / 64; ++panel) {
            const float2 pair = *(const float2*)(from + (int64)part * BLOCK * WIDTH + 64 * panel);
            sums[2 * panel] += factor * pair.x, sums[2 * panel + 1] += factor * pair.y;
        }
    }
#pragma unroll
    for (int panel = 0; panel < WIDTH / 64; ++panel) {
        result.template store_whole<2>(64 * panel + 2 * lane_index(), &sums[2 * panel]);
    }
}

// Each part is a softmax of its own, and counts by its share of the row's sum of exponentials.
inline void merge_softmaxes(const Attention& problem, Place place, int row, int parts) {
    const float* partial = log_sum_exp_at(problem, place, row);
    float maximum = LOWEST, total = 0;
    for (int part = lane_index(); part < parts; part += 32) maximum = fmaxf(maximum, partial[part * BLOCK]);
    for (int offset = 16; offset > 0; offset /= 2)
        maximum = fmaxf(maximum, __shfl_xor_sync(ALL_LANES, maximum, offset));
    auto share = [&](int part) { return expf(partial[part * BLOCK] - maximum); };
    for (int part = lane_index(); part < parts; part += 32) total += share(part);
    total = warp_sum(total);

    const float factor = reciprocal_of_sum(total);
    merge_row<VALUE_SIDE>(problem, place, row, parts, [&](int part) { return share(part) * factor; });
    place.slot = -1;
    if (lane_index() == 0) *log_sum_exp_at(problem, place, row) = maximum + logf(total);
}

extern "C" __global__ void __launch_bounds__(THREADS)
attention_merge(const __grid_constant__ Attention problem, const __grid_constant__ Index index,
                const __grid_constant__ AttentionSchedule schedule) {
    wait_for_earlier_kernels();
    const int64 first_item = warp_in_grid() / BLOCK * schedule.parts;
    if (first_item >= schedule.long_items()) return;
    const Place place = place_of(problem, index, schedule, first_item);
    const int row = warp_in_grid() % BLOCK;
    if constexpr (IS_FORWARD) merge_softmaxes(problem, place, row, schedule.parts);
    else {
        auto once = [](int) { return 1.0f; };
        if (has_result(KEY_SIDE)) merge_row<KEY_SIDE>(problem, place, row, schedule.parts, once);
        if (has_result(VALUE_SIDE)) merge_row<VALUE_SIDE>(problem, place, row, schedule.parts, once);
    }
}
