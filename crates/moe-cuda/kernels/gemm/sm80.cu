// The 16-bit GEMM for sm_80 and later, on mma.sync, at any strides. The host sets ELEMENT, the dtype of both operands,
// unless the weights are quantised.
//
// A block computes 128 x 128 products, 64 inputs a step, and each of its 8 warps 64 x 32 of them.
#include "gemm/epilogue.cuh"
#include "gemm/variant.cuh"
#include "ptx/sm80.cuh"

constexpr int THREADS = 256, TILE = 128, STEP = 64, STAGES = 3;
constexpr int OPERAND_BYTES = TILE * STEP * 2, STAGE_BYTES = 2 * OPERAND_BYTES;
constexpr int SHARED_BYTES = STAGES * STAGE_BYTES;
// With a gate, a tile's weight rows alternate between 8 of the gate and the matching 8 of up.
constexpr int TILE_OUTPUTS = TILE / Gemm::OPERANDS;

template <class Word> void store_chunk(uint32 to, Word word) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(word(0)), "r"(word(1)), "r"(word(2)),
                 "r"(word(3))
                 : "memory");
}

// Brings 8 elements of a row to shared memory. A negative row, and columns past `end`, are zero.
inline void load_chunk(uint32 to, const Matrix& matrix, const char* base, int row, int column, int end) {
    const int count = row < 0 ? 0 : min(max(end - column, 0), 8);
    const char* from = base + row * matrix.row_stride + column * matrix.column_stride;
    if (matrix.aligned && count == 8 && (!GATED || column % 8 == 0)) return copy_or_clear_async(to, from, true);
    auto element = [&](int index) -> uint32 {
        return index < count ? *(const uint16*)(from + index * matrix.column_stride) : 0;
    };
    auto word = [&](int index) { return element(2 * index) | element(2 * index + 1) << 16; };
    store_chunk(to, word);
}

// The fragments of 16 lines by 16 inputs. A TRANSPOSED tile is stored as two of 64 inputs by 64 lines.
// Each lane gives the corner of the 8 x 8 square that its quarter of the warp loads.
template <bool TRANSPOSED> void load_square(uint32 (&fragments)[4], uint32 tile, int line, int input) {
    const int offset = lane_index() % 8;
    load_fragments<TRANSPOSED>(fragments, tile + (TRANSPOSED ? swizzled(line / 64 * 64 + input + offset, line % 64 / 8)
                                                             : swizzled(line + offset, input / 8)));
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) gemm_sm80(const Gemm problem) {
    extern __shared__ __align__(128) char shared[];
    const uint32 stages = shared_address(shared);
    const int lane = lane_index(), warp_row = threadIdx.x / 128 * 64, warp_column = threadIdx.x / 32 % 4 * 32;
    const int load_row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    wait_for_earlier_kernels();

    for_each_tile<TILE, TILE_OUTPUTS>(problem, [&](const Tile& tile) {
        int x_rows[4];
#pragma unroll
        for (int pass = 0; pass < 4; ++pass) {
            const int row = tile.row + pass * 32 + load_row;
            x_rows[pass] = !Gemm::X_TRANSPOSED && row < tile.end ? problem.source_row(row) : -1;
        }
        const char* weights = problem.weights_of(tile.group);
        const int steps = divide_up(tile.input_end - tile.input, STEP);
        // A step's quantised weights are loaded before the arithmetic of an earlier one, and decoded after it.
        WeightFormat::Decoder<8> decoders[4];
        bool is_inside[4];
        auto load_weights = [&](int pass, uint32 to, int row, int column, int end) {
            if (!WeightFormat::QUANTIZED) return load_chunk(to, problem.weights, weights, row, column, end);
            is_inside[pass] = row >= 0 && column < end;
            decoders[pass] = problem.load_quantized<8>(tile.group, max(row, 0), column < end ? column : 0, end);
        };
        auto decode_step = [&](int step) {
#pragma unroll
            for (int pass = 0; pass < 4 && WeightFormat::QUANTIZED && step < steps; ++pass) {
                const uint32 to =
                    stages + step % STAGES * STAGE_BYTES + OPERAND_BYTES + swizzled(pass * 32 + load_row, chunk);
                store_chunk(to, [&](int index) { return is_inside[pass] ? decoders[pass].pair<ELEMENT>(index) : 0; });
            }
        };
        auto load_step = [&](int step) {
            const uint32 stage = stages + step % STAGES * STAGE_BYTES;
#pragma unroll
            for (int pass = 0; pass < 4 && step < steps; ++pass) {
                const int line = pass * 32 + load_row, first = tile.input + step * STEP;
                const uint32 to = stage + swizzled(line, chunk);
                // Where the thread's chunk lies in a plain tile, and in a transposed one.
                const int input = first + chunk * 8, offset = line / 64 * 64 + chunk * 8;
                const int input_row = first + line % 64 < tile.input_end ? first + line % 64 : -1;
                if (Gemm::X_TRANSPOSED)
                    load_chunk(to, problem.x, problem.x.data, input_row < 0 ? -1 : problem.source_row(input_row),
                               tile.row + offset, tile.end);
                else load_chunk(to, problem.x, problem.x.data, x_rows[pass], input, tile.input_end);

                const int position = Gemm::WEIGHTS_TRANSPOSED ? offset : line,
                          top = GATED * (position / 8 % 2) * problem.outputs;
                const int output = tile.column + (GATED ? position / 16 * 8 + position % 8 : position);
                if (Gemm::WEIGHTS_TRANSPOSED)
                    load_weights(pass, to + OPERAND_BYTES, input_row, top + output, top + problem.outputs);
                else
                    load_weights(pass, to + OPERAND_BYTES, output < problem.outputs ? top + output : -1, input,
                                 tile.input_end);
            }
            commit_copies();
        };

        float accumulators[4][4][4] = {};
        const bool has_rows = tile.row + warp_row < tile.end;
        // The steps before 0 only fill the ring.
        for (int step = 1 - STAGES; step < steps; ++step) {
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            load_step(step + STAGES - 1);
            const uint32 stage = stages + step % STAGES * STAGE_BYTES;
#pragma unroll
            for (int slice = 0; slice < STEP / 16 && step >= 0 && has_rows; ++slice) {
                uint32 right[2][4];
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    const int line = warp_column + half * 16 + lane / 16 * 8;
                    load_square<Gemm::WEIGHTS_TRANSPOSED>(right[half], stage + OPERAND_BYTES, line,
                                                          slice * 16 + lane / 8 % 2 * 8);
                }
#pragma unroll
                for (int down = 0; down < 4; ++down) {
                    uint32 left[4];
                    load_square<Gemm::X_TRANSPOSED>(left, stage, warp_row + down * 16 + lane / 8 % 2 * 8,
                                                    slice * 16 + lane / 16 * 8);
#pragma unroll
                    for (int across = 0; across < 4; ++across) {
                        mma<ELEMENT>(accumulators[down][across], left, right[across / 2][across % 2 * 2],
                                     right[across / 2][across % 2 * 2 + 1]);
                    }
                }
            }
            decode_step(step + STAGES - 1);
        }

        auto each = [&](auto body) {
#pragma unroll
            for (int line = 0; line < 8; ++line) {
#pragma unroll
                for (int across = 0; across < 4; across += Gemm::OPERANDS) {
                    auto output = [&](int index) {
                        return Output{accumulators[line / 2][across][index],
                                      accumulators[line / 2][across + GATED][index]};
                    };
                    const int column = tile.column + (warp_column + across * 8) / Gemm::OPERANDS + lane % 4 * 2;
                    body(tile.row + warp_row + line * 8 + lane / 4, column, output(line % 2 * 2),
                         output(line % 2 * 2 + 1));
                }
            }
        };
        add_extras(problem, tile, each);
        store_directly<true>(problem, tile, each);
    });
}
