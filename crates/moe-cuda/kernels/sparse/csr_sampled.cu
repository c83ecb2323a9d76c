// out = left * transpose(right) at the entries of a CSR pattern. FIRST and SECOND are the operands' dtypes.
//
// A warp takes 32 entries of a line at a time, and the parts and warps of a line take turns. Each 8 lanes take 8 of
// those entries, WIDTH inputs a lane.
#include "sparse/teams.cuh"

constexpr int SPAN = 8;

// Lane i of each SPAN gets the total of their accumulators[i]. Each exchange halves the accumulators that a lane is
// left with.
inline float add_across(float (&accumulators)[SPAN]) {
#pragma unroll
    for (int half = SPAN / 2; half > 0; half /= 2) {
        const bool is_upper = lane_index() & half;
#pragma unroll
        for (int low = 0; low < half; ++low) {
            const float kept = is_upper ? accumulators[low + half] : accumulators[low],
                        given = is_upper ? accumulators[low] : accumulators[low + half];
            accumulators[low] = kept + __shfl_xor_sync(ALL_LANES, given, half);
        }
    }
    return accumulators[0];
}

extern "C" __global__ void __launch_bounds__(THREADS, 4)
csr_sampled(const Stack out, const Stack left, const Stack right, const Index index, const Schedule schedule,
            const int inputs) {
    wait_for_earlier_kernels();
    for_each_part(index, schedule, [&](const Team& team) {
        const int stride = schedule.parts * team.warps * 32;
        int first = team.begin + (team.part * team.warps + team.warp) * 32;
        auto row_at = [&](int first) { return index.columns[min(first + lane_index(), team.end - 1)]; };
        for (int next = first < team.end ? row_at(first) : 0; first < team.end; first += stride) {
            const uint32 own_row = next;
            next = row_at(first + stride);
            float accumulators[SPAN] = {};
            // All lanes stay in the loop for the shuffles. Those past the end repeat the last inputs, and drop them.
            for (int start = 0; start < inputs; start += SPAN * WIDTH) {
                const int input = start + lane_index() % SPAN * WIDTH, clamped = min(input, inputs - WIDTH);
                const auto factors = Vector<FIRST, WIDTH>::load(left.at(team.batch, 0, team.line, clamped));
                const char* column = right.at(team.batch, 0, 0, clamped);
                Vector<SECOND, WIDTH> vectors[SPAN];
#pragma unroll
                for (int step = 0; step < SPAN; ++step) {
                    vectors[step] = Vector<SECOND, WIDTH>::load(column + __shfl_sync(ALL_LANES, own_row, step, SPAN) *
                                                                             right.strides[2]);
                }
#pragma unroll
                for (int step = 0; step < SPAN; ++step) {
                    float sum = accumulators[step];
#pragma unroll
                    for (int offset = 0; offset < WIDTH; ++offset) {
                        sum = fmaf(factors[offset], vectors[step][offset], sum);
                    }
                    accumulators[step] = input < inputs ? sum : accumulators[step];
                }
            }
            const float dot = add_across(accumulators);
            if (first + lane_index() < team.end) {
                Vector<OUT>::store(out.at(team.batch, first + lane_index(), 0, 0), &dot);
            }
        }
    });
}
