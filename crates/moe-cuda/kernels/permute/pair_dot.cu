// dots[t, k] = dot(y[row of (t, k)], x[t]), and zero for a dropped pair. Both operands are IN.
// If there is an `out`, the same pass writes the weighted gather of x to it: together, the gradients of a combine.
//
// A warp takes whole rows, so the order of a sum is fixed. Neighbouring warps share a token, which L1 and L2 serve.
#include "permute/rows.cuh"

inline float dot_row(const ScaledMatrix& out, const ScaledMatrix& x, const ScaledMatrix& y, const Pairs& pairs,
                     int lane, int columns) {
    const int token = pairs.token, row = pairs.row(lane);
    float sum = 0;
    for (int chunk = 0; chunk < divide_up(columns, CHUNK_PACKETS * WIDTH); ++chunk) {
        Packet<IN> from_token[DEPTH], from_row[DEPTH];
        for_each_slot(chunk, columns, [&](int slot, int column) {
            from_row[slot].load(y.values, row, column);
            from_token[slot].load(x.values, token, column);
        });
        const float weight = pairs.weight(lane);
        for_each_packet(chunk, columns, [&](int slot, int column) {
            float values[WIDTH], factors[WIDTH], partial = 0;
            unpack(values, from_token[slot], x, token, column);
            unpack(factors, from_row[slot], y, row, column);
#pragma unroll
            for (int index = 0; index < WIDTH; ++index) {
                partial = fmaf(values[index], factors[index], partial);
                values[index] *= weight;
            }
            sum += partial;
            if (out.values.data) store_scaled<OUT>(out, row, column, values);
        });
    }
    return warp_sum(sum);
}

// Each token has `sharers` warps, which take its kept pairs in turn. Lists leave out the dropped pairs, so with
// those `dots` must start at zero.
extern "C" __global__ void __launch_bounds__(THREADS, 768 / THREADS)
pair_dot(const Matrix dots, const ScaledMatrix out, const ScaledMatrix x, const ScaledMatrix y, const Matrix weights,
         const Plan plan, const int columns, const int sharers) {
    wait_for_earlier_kernels();
    if (out.values.data) clear_unused_rows(out.values, plan, columns);

    for_each_item(plan.tokens, sharers, [&](int token, int sharer) {
        int skips = sharer;
        for (Pairs pairs{plan, weights, token}; pairs.advance();) {
            const bool dropped = !plan.lists && pairs.lane_row < 0 && pairs.lane_choice < plan.top_k;
            if (dropped && sharer == 0) store_float(dots.at(token, pairs.lane_choice), dots.dtype, 0);
            while (pairs.remaining) {
                const int lane = pairs.next();
                if (skips-- > 0) continue;
                skips = sharers - 1;
                const float dot = dot_row(out, x, y, pairs, lane, columns);
                if (lane_index() == lane) store_float(dots.at(token, pairs.lane_choice), dots.dtype, dot);
            }
        }
    });
}
