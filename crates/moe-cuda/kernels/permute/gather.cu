// out[r] = weights[p] * x[p / K], and zero for an unused row. With no maps it is a plain conversion.
//
// It walks tokens rather than rows, so x is read once however many rows a token has.
// With COPY set, IN and OUT are one dtype whose bits are moved untouched.
#include "permute/rows.cuh"

// Writes a token's chunk to the `row` of the pair that `lane` holds.
template <bool AS_BITS, DType DTYPE>
void write_row(const ScaledMatrix& out, const ScaledMatrix& x, const Packet<DTYPE> (&packets)[DEPTH],
               const Pairs& pairs, int lane, int row, int chunk, int columns) {
    if constexpr (AS_BITS) {
        for_each_packet(chunk, columns, [&](int slot, int column) { packets[slot].store(out.values, row, column); });
    } else {
        const float weight = pairs.weight(lane);
        for_each_packet(chunk, columns, [&](int slot, int column) {
            float values[WIDTH];
            unpack(values, packets[slot], x, pairs.token, column);
#pragma unroll
            for (float& value : values) value *= weight;
            store_scaled<OUT>(out, row, column, values);
        });
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
gather(const ScaledMatrix out, const ScaledMatrix x, const Matrix weights, const Plan plan, const int columns) {
    wait_for_earlier_kernels();
    const int chunks = divide_up(columns, CHUNK_PACKETS * WIDTH);

    clear_unused_rows(out.values, plan, columns);

    for_each_item(plan.tokens, chunks, [&](int token, int chunk) {
        // A scatter comes here with its maps swapped, and reading its padding would be wasted time.
        if (plan.top_k == 1 && plan.row_of_pair && plan.row_of_pair[token] < 0) return;
        Packet<IN> packets[DEPTH];
        for_each_slot(chunk, columns, [&](int slot, int column) { packets[slot].load(x.values, token, column); });

        for (Pairs pairs{plan, weights, token}; pairs.advance();) {
            while (pairs.remaining) {
                const int lane = pairs.next(), row = pairs.row(lane);
                write_row<COPY>(out, x, packets, pairs, lane, row, chunk, columns);
            }
        }
    });
}
