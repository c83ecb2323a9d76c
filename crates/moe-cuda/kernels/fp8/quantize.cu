// Quantises rows to E4M3 in blocks of 128, and matrices of weights in blocks of 128 x 128.
//
// The host sets IN, the dtype of the input if its rows start on 16 bytes and are a multiple of four long, or else
// DType::Any.
#include "fp8/scale.cuh"
#include "settings.cuh"

constexpr int THREADS = 256;
// The blocks of a row that a warp has in flight.
constexpr int ROW_DEPTH = 4;

// A lane's four adjacent values of a block. Those past the row's end repeat earlier ones, so that loads need no branch.
struct Four {
    float values[4];

    void load(const Matrix& x, int64 row, int column, int columns) {
        const char* from = x.at(row, 0) + (int64)size_of(IN) * min(column, columns - 4);
        if constexpr (IN == F32) *(float4*)values = *(const float4*)from;
        else if constexpr (IN != DType::Any) {
            const uint2 bits = *(const uint2*)from;
#pragma unroll
            for (int index = 0; index < 4; ++index) {
                constexpr DType HALF = IN == F16 ? F16 : BF16;
                values[index] = decode<HALF>((index < 2 ? bits.x : bits.y) >> index % 2 * 16);
            }
        } else {
#pragma unroll
            for (int index = 0; index < 4; ++index) {
                values[index] = load_wide_unconditionally(x.at(row, min(column + index, columns - 1)), x.dtype);
            }
        }
    }

    float largest() const {
        return fmaxf(fmaxf(finite_magnitude(values[0]), finite_magnitude(values[1])),
                     fmaxf(finite_magnitude(values[2]), finite_magnitude(values[3])));
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
quantize_rows(const Matrix codes, const Matrix scales, const Matrix x, const int rows, const int columns,
              const int interleaves) {
    const uint32 chunks = divide_up(columns, ROW_DEPTH * FP8_BLOCK);
    wait_for_earlier_kernels();
    // The host keeps the number of chunks within 32 bits.
    for (uint32 item = warp_in_grid(); item < rows * chunks; item += warps_in_grid()) {
        const int row = item / chunks, first_block = item % chunks * ROW_DEPTH;
        auto column_of = [&](int slot) { return (first_block + slot) * FP8_BLOCK + 4 * lane_index(); };
        Four fours[ROW_DEPTH];
#pragma unroll
        for (int slot = 0; slot < ROW_DEPTH; ++slot) fours[slot].load(x, row, column_of(slot), columns);
        // The divisions cost as much as all else, so each of the first lanes does those of one block.
        float own_largest = 0;
#pragma unroll
        for (int slot = 0; slot < ROW_DEPTH; ++slot) {
            const float largest = warp_largest(fours[slot].largest());
            if (lane_index() % ROW_DEPTH == slot) own_largest = largest;
        }
        const ExactScale own(own_largest);
#pragma unroll
        for (int slot = 0; slot < ROW_DEPTH; ++slot) {
            const uint32 word = four_codes(own.of_lane(slot), fours[slot].values);
            if (interleaves) store_interleaved(codes, row, column_of(slot), columns, word);
            else store_four_codes(codes, row, column_of(slot), columns, word);
        }
        const int block = first_block + lane_index();
        if (lane_index() < ROW_DEPTH && block * FP8_BLOCK < columns) *(float*)scales.at(row, block) = own.value;
    }
}

// Codes and scales, each with the rows of all matrices one below the other.
struct Fp8Matrices {
    Matrix codes, scales;
};

// A block of threads takes a block of weights, and each warp 16 of its rows. `transposed` may be absent.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
quantize_weights(const Fp8Matrices out, const Fp8Matrices transposed, Matrix weights, const int64 matrix_stride,
                 const int matrices, const int rows, const int columns) {
    constexpr int WARPS = THREADS / 32, WARP_ROWS = FP8_BLOCK / WARPS;
    __shared__ float largest_of_warp[WARPS];
    // The odd pitch spreads a column over the banks.
    __shared__ uint32 words[FP8_BLOCK][FP8_BLOCK / 4 + 1];
    const int lane = lane_index(), warp = threadIdx.x / 32;
    const int down = divide_up(rows, FP8_BLOCK), across = divide_up(columns, FP8_BLOCK);
    wait_for_earlier_kernels();

    for (int64 item = blockIdx.x; item < (int64)matrices * down * across; item += gridDim.x) {
        const int64 matrix = item / across / down;
        const int block_row = item / across % down, block_column = item % across;
        const int top = block_row * FP8_BLOCK, left = block_column * FP8_BLOCK;
        Matrix own = weights;
        own.data += matrix * matrix_stride;
        Four fours[WARP_ROWS];
        float largest = 0;
#pragma unroll
        for (int line = 0; line < WARP_ROWS; ++line) {
            fours[line].load(own, min(top + warp * WARP_ROWS + line, rows - 1), left + 4 * lane, columns);
            largest = fmaxf(largest, fours[line].largest());
        }
        largest = warp_largest(largest);
        if (lane == 0) largest_of_warp[warp] = largest;
        __syncthreads();

        const ExactScale scale(warp_largest(largest_of_warp[lane % WARPS]));
#pragma unroll
        for (int line = 0; line < WARP_ROWS; ++line) {
            const uint32 word = four_codes(scale, fours[line].values);
            const int row = top + warp * WARP_ROWS + line;
            if (row < rows) store_four_codes(out.codes, matrix * rows + row, left + 4 * lane, columns, word);
            // Each four rows are dealt out to the quarters of the array, so that lanes read adjacent lines below.
            words[line % 4 * 32 + warp * (WARP_ROWS / 4) + line / 4][lane] = word;
        }
        if (threadIdx.x == 0) *(float*)out.scales.at(matrix * down + block_row, block_column) = scale.value;
        __syncthreads();
        if (!transposed.codes.data) continue;

        // A lane transposes squares of four rows by four columns.
#pragma unroll
        for (int square = warp; square < FP8_BLOCK / 4; square += WARPS) {
            auto word = [&](int row) { return words[32 * row + lane][square]; };
#pragma unroll
            for (int byte = 0; byte < 4; ++byte) {
                auto two = [&](int row) { return __byte_perm(word(row), word(row + 1), 0x40 + 0x11 * byte); };
                const int column = left + 4 * square + byte;
                if (column >= columns) break;
                store_four_codes(transposed.codes, matrix * columns + column, top + 4 * lane, rows,
                                 __byte_perm(two(0), two(2), 0x5410));
            }
        }
        if (threadIdx.x == 0) *(float*)transposed.scales.at(matrix * across + block_column, block_row) = scale.value;
    }
}
