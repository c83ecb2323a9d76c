// FP8 scales: the largest finite magnitude of each 128 values, or of all, over the largest value of the FP8 type.
// For the whole tensor, `out` must start at the smallest scale.
#include "permute/rows.cuh"

// A block of values is this many lanes of one packet slot; single elements take all four slots.
constexpr int BLOCK_LANES = WIDTH == 1 ? 32 : SCALE_BLOCK / WIDTH;
static_assert(DEPTH == 4 && BLOCK_LANES <= 32);

extern "C" __global__ void __launch_bounds__(THREADS)
scales(const Matrix out, const Matrix x, const int rows, const int columns, const int whole_tensor,
       const float largest) {
    wait_for_earlier_kernels();
    const int chunks = divide_up(columns, CHUNK_PACKETS * WIDTH);
    auto scale_of = [&](float magnitude) { return fmaxf(magnitude / largest, 0x1p-126f); };
    float overall = 0;

    for_each_item(rows, chunks, [&](int row, int chunk) {
        Packet<IN> packets[DEPTH];
        for_each_slot(chunk, columns, [&](int slot, int column) { packets[slot].load(x, row, column); });
        float highest[DEPTH] = {};
#pragma unroll
        for (int slot = 0; slot < DEPTH; ++slot) {
            float& own = highest[WIDTH == 1 ? 0 : slot];
#pragma unroll
            for (int index = 0; index < WIDTH; ++index) {
                const float magnitude = fabsf(packets[slot].get(index));
                if (magnitude < infinity() && column_of(chunk, slot) < columns) own = fmaxf(own, magnitude);
            }
            overall = fmaxf(overall, own);
            for (int offset = BLOCK_LANES / 2; offset > 0 && !whole_tensor; offset /= 2) {
                own = fmaxf(own, __shfl_xor_sync(ALL_LANES, own, offset));
            }
        }
        for_each_packet(chunk, columns, [&](int slot, int column) {
            if (!whole_tensor && column % SCALE_BLOCK == 0) {
                *(float*)out.at(row, column / SCALE_BLOCK) = scale_of(highest[slot]);
            }
        });
    });
    if (whole_tensor) {
        // Positive floats have the order of their bits, and an integer maximum is the same in any order.
        const uint32 bits = warp_max(__float_as_uint(scale_of(overall)));
        if (lane_index() == 0) atomicMax((uint32*)out.data, bits);
    }
}
