// out[r] = weights[p] * x[p / K], and zero for an unused row. With no maps it is a plain conversion.
//
// It walks tokens rather than rows, so x is read once however many rows a token has.
// With COPY set, IN and OUT are one dtype whose bits are moved untouched.
#include "rows.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
gather(const Scaled out, const Scaled x, const Matrix weights, const Plan plan, const int columns) {
    wait_for_earlier_kernels();
    const int chunks = divide_up(columns, CHUNK_PACKETS * WIDTH);

    for_each_unused_row(plan, [&](int row) {
        for (int column = lane_index() * WIDTH; column < columns; column += 32 * WIDTH) {
            Packet<OUT>{}.store(out.values, row, column);
        }
    });

    for (int64 item = warp_in_grid(); item < (int64)plan.tokens * chunks; item += warps_in_grid()) {
        const int token = item / chunks, chunk = item % chunks;
        Packet<IN> packets[DEPTH];
        for_each_packet(chunk, columns, [&](int slot, int column) { packets[slot].load(x.values, token, column); });

        for (int choice = 0; choice < plan.top_k; choice += 32) {
            Pairs pairs(plan, weights, token, choice);
            int row;
            float weight;
            while (pairs.next(row, weight)) {
                for_each_packet(chunk, columns, [&](int slot, int column) {
#if COPY
                    packets[slot].store(out.values, row, column);
#else
                    float values[WIDTH];
                    unpack(values, packets[slot], x, token, column);
#pragma unroll
                    for (float& value : values) value *= weight;
                    store_scaled<OUT>(out, row, column, values);
#endif
                });
            }
        }
    }
}
