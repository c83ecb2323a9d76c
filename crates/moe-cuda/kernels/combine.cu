// out[t] = sum over k of weights[t, k] * x[row of (t, k)], in the order of k.
#include "rows.cuh"

// Rows whose loads are in flight together.
constexpr int BATCH = 4;

extern "C" __global__ void __launch_bounds__(THREADS)
combine(const Scaled out, const Scaled x, const Matrix weights, const Plan plan, const int columns) {
    wait_for_earlier_kernels();
    const int chunks = divide_up(columns, CHUNK_PACKETS * WIDTH);

    for (int64 item = warp_in_grid(); item < (int64)plan.tokens * chunks; item += warps_in_grid()) {
        const int token = item / chunks, chunk = item % chunks;
        float sums[DEPTH][WIDTH] = {};

        for (int choice = 0; choice < plan.top_k; choice += 32) {
            Pairs pairs(plan, weights, token, choice);
            while (pairs.remaining) {
                Packet<IN> packets[BATCH][DEPTH];
                int row[BATCH];
                float weight[BATCH];
                bool present[BATCH];
#pragma unroll
                for (int pair = 0; pair < BATCH; ++pair) {
                    present[pair] = pairs.next(row[pair], weight[pair]);
                    if (!present[pair]) continue;
                    for_each_packet(chunk, columns, [&](int slot, int column) {
                        packets[pair][slot].load(x.values, row[pair], column);
                    });
                }
#pragma unroll
                for (int pair = 0; pair < BATCH; ++pair) {
                    if (!present[pair]) continue;
                    for_each_packet(chunk, columns, [&](int slot, int column) {
                        float values[WIDTH];
                        unpack(values, packets[pair][slot], x, row[pair], column);
#pragma unroll
                        for (int index = 0; index < WIDTH; ++index) {
                            sums[slot][index] = fmaf(weight[pair], values[index], sums[slot][index]);
                        }
                    });
                }
            }
        }
        for_each_packet(chunk, columns, [&](int slot, int column) { store_scaled<OUT>(out, token, column, sums[slot]); });
    }
}
