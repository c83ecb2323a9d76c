// Fused attention on blocks with plain cores, in f32 throughout: for f32 tensors, and for cards without mma.sync.
#include "sparse/attention/double_buffer.cuh"
#include "sparse/attention/passes.cuh"

static_assert(!USES_TENSOR_CORES);

// ROWS rows of WIDTH in f32. They are padded so that a column avoids bank conflicts.
template <int ROWS> struct FloatTile {
    static constexpr int ROW_BYTES = (WIDTH + 4) * sizeof(float), BYTES = ROWS * ROW_BYTES;
    uint32 address;

    uint32 at(int row, int column) const { return address + row * ROW_BYTES + column * sizeof(float); }
    char* pointer(int row, int column) const {
        return (char*)__cvta_shared_to_generic(address) + row * ROW_BYTES + column * sizeof(float);
    }
    Vector<F32, 4> load(int row, int column) const { return Vector<F32, 4>::load(pointer(row, column)); }
};

template <int ROWS> void copy_tile(FloatTile<ROWS> tile, const Stack& stack, const char* corner, int width) {
#pragma unroll 4
    for (int position = threadIdx.x; position < ROWS * WIDTH / 4; position += THREADS) {
        const int row = position / (WIDTH / 4), column = position % (WIDTH / 4) * 4;
        const char* from = corner + row * stack.strides[2];
        if constexpr (ALIGNED && ELEMENT == F32) start_copy(tile.at(row, column), from + 4 * column, column < width);
        else {
            const auto run = load_run<4>(stack, from, column, width);
            *(float4*)tile.pointer(row, column) = {run[0], run[1], run[2], run[3]};
        }
    }
}

// For wide loads, a lane's sums have four adjacent columns of each 16: sums[8 * j + 4 * k + 2 * half + i] is column
// 16 * j + 4 * place + 2 * k + i.
struct PlainEngine : DoubleBuffer<FloatTile> {
    struct Weights {
        Scores values;

        void pack(const Scores& scores) {
#pragma unroll
            for (int index = 0; index < STEP / 2; ++index) values[index] = scores[index];
        }
    };

    static constexpr int sum_index(int sixteen, int half, int offset) {
        return 8 * sixteen + offset / 2 * 4 + 2 * half + offset % 2;
    }

    // Of COLUMNS columns from `first` on.
    template <int SIDE, int COLUMNS> void score_columns(Scores& scores, StreamedTile tile, int first) const {
#pragma unroll
        for (float& score : scores) score = 0;
#pragma unroll 4
        for (int column = first; column < first + COLUMNS; column += 4) {
            const Vector<F32, 4> own[2] = {own_tile(SIDE).load(row_in_tile() + row_of_half(0), column),
                                           own_tile(SIDE).load(row_in_tile() + row_of_half(1), column)};
#pragma unroll
            for (int index = 0; index < STEP / 2; ++index) {
                const auto streamed = tile.load(column_of(index), column);
#pragma unroll
                for (int offset = 0; offset < 4; ++offset) {
                    scores[index] = fmaf(own[half_of(index)][offset], streamed[offset], scores[index]);
                }
            }
        }
    }

    template <int SIDE> void start_scoring(Scores& scores, StreamedTile tile) const {
        // For a query with few keys, these products nearly cancel against their mean. Shorter sums round less.
        constexpr int COLUMNS = PASS == AttentionPass::GradQueries && SIDE == VALUE_SIDE ? 16 : WIDTH;
        score_columns<SIDE, COLUMNS>(scores, tile, 0);
#pragma unroll 1
        for (int first = COLUMNS; first < WIDTH; first += COLUMNS) {
            Scores more;
            score_columns<SIDE, COLUMNS>(more, tile, first);
#pragma unroll
            for (int index = 0; index < STEP / 2; ++index) scores[index] += more[index];
        }
    }

    // Of the rows of the tile for which `is_visible(half, row)` holds.
    template <class IsVisible>
    static void accumulate(Sums& sums, const Weights& weights, StreamedTile tile, IsVisible is_visible) {
#pragma unroll 1
        for (int place = 0; place < 4; ++place) {
#pragma unroll
            for (int index = 0; index < STEP / 2; ++index) {
                if (half_of(index) == 1) continue;
                const int row = column_of(index, place);
                const float factors[2] = {from_quad(weights.values[index], place),
                                          from_quad(weights.values[index + 2], place)};
#pragma unroll
                for (int sixteen = 0; sixteen < WIDTH / 16; ++sixteen) {
                    const auto run = tile.load(row, 16 * sixteen + 4 * place_in_quad());
#pragma unroll
                    for (int each = 0; each < 8; ++each) {
                        const int half = each / 4, offset = each % 4;
                        if (is_visible(half, row))
                            sums[sum_index(sixteen, half, offset)] += factors[half] * run[offset];
                    }
                }
            }
        }
    }

    static void start_accumulating(Sums& sums, const Weights& weights, StreamedTile tile) {
        accumulate(sums, weights, tile, [](int, int) { return true; });
    }

    // Leaving hidden rows out costs no more than looking at them would.
    static bool is_known_finite(StreamedTile) { return false; }
    static void accumulate_visible(Sums& sums, const Weights& weights, StreamedTile tile) {
        accumulate(sums, weights, tile, [](int half, int row) { return Diagonal{warp_row()}.is_visible(half, row); });
    }

    template <int SIDE> static void store_half(ResultRow<SIDE> result, const Sums& sums, int half, float factor) {
#pragma unroll
        for (int sixteen = 0; sixteen < WIDTH / 16; ++sixteen) {
            float values[4];
#pragma unroll
            for (int offset = 0; offset < 4; ++offset) values[offset] = sums[sum_index(sixteen, half, offset)] * factor;
            result.template store<4>(16 * sixteen + 4 * place_in_quad(), values);
        }
    }
};

constexpr int SHARED_BYTES = PlainEngine::SHARED_BYTES;

extern "C" __global__ void __launch_bounds__(THREADS)
attention_simt_blocks(const __grid_constant__ Attention problem, const __grid_constant__ Index index,
                      const __grid_constant__ AttentionSchedule schedule) {
    extern __shared__ __align__(16) char shared[];
    wait_for_earlier_kernels();
    PlainEngine engine{{problem, index, schedule, shared_address(shared)}};
    engine.start_item();
    run_item(engine, problem);
}
