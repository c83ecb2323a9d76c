// The loads of the GEMM on mma.sync. They run STAGES steps ahead of the main loop, also across the ends of tiles.
#pragma once
#include "gemm/sm80/config.cuh"

// Eight threads cover a line, so the block takes half a box in each pass.
constexpr int PASS_LINES = 32, PASS_BYTES = BOX_BYTES / 2;
inline int own_line(int pass) { return pass * PASS_LINES + threadIdx.x / 8; }
inline int own_column() { return threadIdx.x % 8 * 8; }
inline uint32 own_chunk(int pass) { return swizzled(own_line(0), threadIdx.x % 8) + pass * PASS_BYTES; }

// Eight elements of a stored row. They are zero unless the row exists, and so are those from column `end` on.
struct Chunk {
    bool has_row;
    int row, column, end;

    bool is_inside() const { return has_row && column < end; }

    void copy(uint32 to, const Matrix& matrix, const char* base) const {
        if (WHOLE_CHUNKS) {
            const char* from = base + 2ll * column + (uint64)(uint32)row * (uint32)matrix.row_stride;
            return copy_or_clear_async(to, from, is_inside());
        }
        const char* from = base + row * matrix.row_stride + column * matrix.column_stride;
        const int count = is_inside() ? min(end - column, 8) : 0;
        if (matrix.aligned && count == 8 && (!GATED || column % 8 == 0)) return copy_or_clear_async(to, from, true);
        auto element = [&](int index) -> uint32 {
            return index < count ? *(const uint16*)(from + index * matrix.column_stride) : 0;
        };
        store_words(to, [&](int word) { return element(2 * word) | element(2 * word + 1) << 16; });
    }
};

inline Chunk weights_chunk(const Gemm& problem, const Tile& tile, int input, int pass) {
    constexpr int OUTPUT_BOXES = WEIGHT_BOXES / Gemm::OPERANDS;
    const int top = pass / 2 / OUTPUT_BOXES * problem.outputs, line = own_line(pass % 2);
    const int output = tile.column + pass / 2 % OUTPUT_BOXES * BOX_SIZE;
    if (Gemm::WEIGHTS_TRANSPOSED)
        return {input + line < tile.input_end, input + line, top + output + own_column(), top + problem.outputs};
    return {output + line < problem.outputs, top + output + line, input + own_column(), tile.input_end};
}

// Each kind of weights has `load`, which starts a step's loads, and `decode`, which finishes one half of them.
struct DenseWeights {
    void load(const Gemm& problem, const Tile& tile, int input, uint32 boxes) {
#pragma unroll
        for (int pass = 0; pass < 2 * WEIGHT_BOXES; ++pass) {
            weights_chunk(problem, tile, input, pass)
                .copy(boxes + own_chunk(pass), problem.weights, problem.weights_of(tile.group));
        }
    }

    void decode(uint32, int) {}
};

// Quantised weights in whole boxes. Each four warps take every other box.
template <class Problem> struct BoxedWeights {
    WeightBox<Problem, ELEMENT> own_boxes[WEIGHT_BOXES / 2];

    static int box_number(int index) { return 2 * index + threadIdx.x / 128; }

    void load(const Problem& problem, const Tile& tile, int input, uint32) {
#pragma unroll
        for (int index = 0; index < WEIGHT_BOXES / 2; ++index) {
            const auto [row, column] = box_corner<WEIGHT_BOXES>(problem, tile, box_number(index), input);
            own_boxes[index].load(problem, tile.group, row, column);
        }
    }

    void decode(uint32 boxes, int half) {
        const int index = half - 2 + WEIGHT_BOXES / 2;
        if (index >= 0) own_boxes[index].store(boxes + box_number(index) * BOX_BYTES);
    }
};

// Quantised weights of any size and alignment.
template <class Problem> struct RaggedWeights {
    typename Problem::Format::template Decoder<8> decoders[2 * WEIGHT_BOXES];
    bool is_inside[2 * WEIGHT_BOXES];

    void load(const Problem& problem, const Tile& tile, int input, uint32) {
#pragma unroll
        for (int pass = 0; pass < 2 * WEIGHT_BOXES; ++pass) {
            const Chunk chunk = weights_chunk(problem, tile, input, pass);
            is_inside[pass] = chunk.is_inside();
            if (is_inside[pass])
                decoders[pass] = problem.template load_quantized<8>(tile.group, chunk.row, chunk.column, chunk.end);
        }
    }

    void decode(uint32 boxes, int half) {
#pragma unroll
        for (int pass = half * WEIGHT_BOXES; pass < (half + 1) * WEIGHT_BOXES; ++pass) {
            store_words(boxes + own_chunk(pass),
                        [&](int word) { return is_inside[pass] ? decoders[pass].template pair<ELEMENT>(word) : 0; });
        }
    }
};

struct Loader {
    using Quantized = Conditional<WHOLE_CHUNKS, BoxedWeights<Gemm>, RaggedWeights<Gemm>>;

    const Gemm& problem;
    Scheduler scheduler;
    Tile tile;
    int input;
    // The stored rows of x for each pass, or -1. In a weight gradient that gathers, they are pairs.
    int rows[2 * X_BOXES];
    Conditional<WeightFormat::QUANTIZED, Quantized, DenseWeights> weights;
    // Of the stage that was loaded last.
    uint32 weight_boxes;

    // After the block's last tile, every chunk lies outside. So `load` needs no branch, and can overlap the main loop.
    bool next_tile() {
        const bool is_there = scheduler.next(problem, tile);
        if (is_there) tile = tile.uniform<Gemm>();
        else tile.input = 0, tile.input_end = -1;
        input = tile.input;
        look_up_rows();
        return is_there;
    }

    void look_up_rows() {
#pragma unroll
        for (int pass = 0; pass < (Gemm::X_TRANSPOSED ? 2 : 2 * X_BOXES); ++pass) {
            const int row = (Gemm::X_TRANSPOSED ? input : tile.row) + own_line(pass);
            if (!Gemm::X_TRANSPOSED) rows[pass] = row < tile.end && tile.input_end > 0 ? problem.source_row(row) : -1;
            else rows[pass] = row >= tile.input_end ? -1 : GATHERED ? problem.pair_of_row[row] : row;
        }
    }

    // A whole warp calls this soon after each load, so that the next need not wait for a gather's pairs.
    void advance() {
        if (tile.input_end < 0) return;
        if (tile.input_end - input <= STEP) next_tile();
        else {
            input += STEP;
            if (Gemm::X_TRANSPOSED) look_up_rows();
        }
    }

    void load(uint32 stage) {
        int tokens[2];
#pragma unroll
        for (int pass = 0; pass < 2 * X_BOXES; ++pass) {
            Chunk chunk{rows[pass] >= 0, rows[pass], input + own_column(), tile.input_end};
            if (Gemm::X_TRANSPOSED) {
                if (pass < 2) tokens[pass] = GATHERED ? (uint32)rows[pass] / problem.top_k : rows[pass];
                chunk = {rows[pass % 2] >= 0, tokens[pass % 2], tile.row + pass / 2 * BOX_SIZE + own_column(),
                         tile.end};
            }
            chunk.copy(stage + own_chunk(pass), problem.x, problem.x.data);
        }
        weights.load(problem, tile, input, weight_boxes = stage + X_BYTES);
        commit_copies();
    }

    void decode(int half) { weights.decode(weight_boxes, half); }
};
