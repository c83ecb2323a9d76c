// The two block-sparse products, out = left * transpose(right), whose operands have the dtypes FIRST and SECOND.
//
// With SAMPLED the output is sparse: a tile is part of an entry, and sums over `length` inputs. Otherwise `left` is:
// a tile is part of a line by some of the `length` columns, and sums over the line's entries.
#include "sparse/tile_product.cuh"

constexpr int ROW_PARTS = BLOCK / TILE_ROWS;

// Writes the first `columns` of the results, from `corner` of `out` on.
inline void store(const Stack& out, char* corner, const Results& results, int columns) {
    if (out.aligned) {
        constexpr int WIDTH = 16 / size_of(OUT), VECTORS = TILE_COLUMNS / WIDTH;
        for (int position = threadIdx.x; position < TILE_ROWS * VECTORS; position += THREADS) {
            const int row = position / VECTORS, column = position % VECTORS * WIDTH;
            const auto vector = Vector<F32, WIDTH>::load((const char*)&results[row][column]);
            float values[WIDTH];
#pragma unroll
            for (int offset = 0; offset < WIDTH; ++offset) values[offset] = vector[offset];
            if (column < columns) {
                Vector<OUT, WIDTH>::store(corner + row * out.strides[2] + column * size_of(OUT), values);
            }
        }
        return;
    }
    const bool is_transposed = out.strides[2] < out.strides[3];
    for (int position = threadIdx.x; position < TILE_ROWS * TILE_COLUMNS; position += THREADS) {
        const int row = is_transposed ? position % TILE_ROWS : position / TILE_COLUMNS;
        const int column = is_transposed ? position / TILE_ROWS : position % TILE_COLUMNS;
        if (column < columns) {
            Vector<OUT>::store(corner + row * out.strides[2] + column * out.strides[3], &results[row][column]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
block_matmul(const Stack out, const Stack left, const Stack right, const Index index, const int* sources,
             const int length) {
    __shared__ Shared shared;
    const uint32 units = SAMPLED ? index.entries : index.heads * index.rows;
    const uint32 column_parts = SAMPLED ? BLOCK / TILE_COLUMNS : divide_up(length, TILE_COLUMNS);
    wait_for_earlier_kernels();

    for (uint64 tile = blockIdx.x; tile < (uint64)index.batches * units * ROW_PARTS * column_parts; tile += gridDim.x) {
        const uint64 strip = tile / column_parts, whole = strip / ROW_PARTS;
        const int column = (tile - strip * column_parts) * TILE_COLUMNS, row = strip % ROW_PARTS * TILE_ROWS;
        const int batch = whole / units, unit = whole - (uint64)batch * units;
        const uint32 line = SAMPLED ? index.lines[unit] : index.longest_first[unit];
        const int head = line / index.rows, dense_row = line % index.rows * BLOCK + row;
        if constexpr (SAMPLED) {
            const int right_line = index.columns[unit] * BLOCK + column;
            multiply(shared, divide_up(length, STEP), [&](int step) {
                const int input = step * STEP;
                return Pieces{{left, left.at(batch, head, dense_row, input), TILE_ROWS, length - input},
                              {right, right.at(batch, head, right_line, input), TILE_COLUMNS, length - input}};
            });
            store(out, out.at(batch, unit, row, column), shared.results, TILE_COLUMNS);
        } else {
            constexpr uint32 STEPS = BLOCK / STEP;
            const int begin = index.offsets[line], end = index.offsets[line + 1];
            // A warp looks up 32 entries at once, so that few steps wait for that.
            const char *left_corner, *right_corner;
            multiply(shared, (end - begin) * STEPS, [&](uint32 step) {
                if (step % (32 * STEPS) == 0) {
                    const int entry = min(begin + (int)(step / STEPS) + lane_index(), end - 1);
                    left_corner = left.at(batch, sources ? sources[entry] : entry, row, 0);
                    right_corner = right.at(batch, head, column, index.columns[entry] * BLOCK);
                }
                auto corner = [&](const char* own, const Stack& stack) {
                    return (const char*)__shfl_sync(ALL_LANES, (uint64)own, step / STEPS) +
                           step % STEPS * STEP * stack.strides[3];
                };
                return Pieces{{left, corner(left_corner, left), TILE_ROWS, STEP},
                              {right, corner(right_corner, right), length - column, STEP}};
            });
            store(out, out.at(batch, head, dense_row, column), shared.results, length - column);
        }
    }
}
