// out[t] = sum over k of weights[t, k] * x[row of (t, k)], in the order of k. With ADD, the old out[t] comes first.
#include "permute/rows.cuh"

// Rows whose loads are in flight together.
constexpr int BATCH = 8 / DEPTH;

// Adds the next COUNT pairs, or all that remain if those are fewer.
template <int COUNT>
void add_rows(float (&accumulators)[DEPTH][WIDTH], Pairs& pairs, const ScaledMatrix& x, int chunk, int columns) {
    if constexpr (COUNT > 1) {
        if (__popc(pairs.remaining) < COUNT) return add_rows<COUNT - 1>(accumulators, pairs, x, chunk, columns);
    }
    Packet<IN> packets[COUNT][DEPTH];
    int lanes[COUNT], rows[COUNT];
#pragma unroll
    for (int pair = 0; pair < COUNT; ++pair) lanes[pair] = pairs.next(), rows[pair] = pairs.row(lanes[pair]);
#pragma unroll
    for (int pair = 0; pair < COUNT; ++pair) {
        for_each_slot(chunk, columns,
                      [&](int slot, int column) { packets[pair][slot].load(x.values, rows[pair], column); });
    }
#pragma unroll
    for (int pair = 0; pair < COUNT; ++pair) {
        const float weight = pairs.weight(lanes[pair]);
        for_each_slot(chunk, columns, [&](int slot, int column) {
            float values[WIDTH];
            unpack(values, packets[pair][slot], x, rows[pair], column);
#pragma unroll
            for (int index = 0; index < WIDTH; ++index) {
                accumulators[slot][index] = fmaf(weight, values[index], accumulators[slot][index]);
            }
        });
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 768 / THREADS)
combine(const ScaledMatrix out, const ScaledMatrix x, const Matrix weights, const Plan plan, const int columns) {
    wait_for_earlier_kernels();
    for_each_item(plan.tokens, divide_up(columns, CHUNK_PACKETS * WIDTH), [&](int token, int chunk) {
        float accumulators[DEPTH][WIDTH] = {};
        if constexpr (ADD) {
            for_each_slot(chunk, columns, [&](int slot, int column) {
                Packet<OUT> old;
                old.load(out.values, token, column);
                unpack(accumulators[slot], old, out, token, column);
            });
        }
        for (Pairs pairs{plan, weights, token}; pairs.advance();) {
            while (pairs.remaining) add_rows<BATCH>(accumulators, pairs, x, chunk, columns);
        }
        for_each_packet(chunk, columns,
                        [&](int slot, int column) { store_scaled<OUT>(out, token, column, accumulators[slot]); });
    });
}
