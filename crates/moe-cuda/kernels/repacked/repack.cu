// Writes the layout of repacked/layout.cuh, a step of a panel to a block.
//
// The host sets WeightFormat, the `Packed` format, and RepackedFormat. Matrices have whole panels and whole steps, so
// all their rows can be taken as one matrix.
#include "common/matrix.cuh"
#include "settings.cuh"

constexpr int THREADS = PANEL_THREADS;
using Layout = RepackedFormat::Layout;
using FormatRecipe = RepackedFormat::Recipe;

// Each matrix has `rows` rows, and `scale_rows` rows of scales.
struct Repacking {
    char* out;
    Matrix codes, scales;
    int matrices, rows, inputs, scale_rows, rows_per_scale_log2;

    PackedBlock block(int64 row, int column) const {
        const int64 scale_row = row / rows * scale_rows + (row % rows >> rows_per_scale_log2);
        const int64 block = column / WeightFormat::BLOCK;
        const uint8* row_scales = (const uint8*)scales.at(scale_row, 0);
        return {(const uint8*)codes.at(row, 0) + block * WeightFormat::CODE_BYTES,
                row_scales + WeightFormat::SCALE_HEADER_BYTES + block * WeightFormat::SCALE_BYTES, row_scales};
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) repack(const Repacking problem) {
    const int steps = problem.inputs / PANEL_STEP, thread = threadIdx.x;
    const int64 panels = (int64)problem.matrices * (problem.rows / PANEL_ROWS);
    wait_for_earlier_kernels();
    for (int64 item = blockIdx.x; item < panels * steps; item += gridDim.x) {
        const int64 first_row = item / steps * PANEL_ROWS;
        const int step = item % steps, first_column = step * PANEL_STEP;
        char* const panel = problem.out + item / steps * Layout::bytes_of(steps);
        char* const codes = panel + Layout::step_offset(step);

        uint32 words[Layout::WORDS] = {};
#pragma unroll
        for (int number = 0; number < PANEL_PAIRS; ++number) {
            const uint32 column = first_column + number / 2 * 8 + thread % 4 * 2;
            const PackedBlock block = problem.block(first_row + thread / 4 * 2 + number % 2, column);
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                FormatRecipe::Codes::place(words, number, half,
                                           FormatRecipe::code(block, column % WeightFormat::BLOCK + half));
            }
        }
#pragma unroll
        for (int word = 0; word < Layout::WORDS; ++word)
            *(uint32*)(codes + Layout::word_offset(thread, word)) = words[word];

        if (thread >= PANEL_ROWS) continue;
        uint64 fields = 0;
        for (int group = 0; group < Layout::GROUPS; ++group) {
            const uint32 column = first_column + group * FormatRecipe::GROUP;
            const uint64 field =
                FormatRecipe::field(problem.block(first_row + thread, column), column % WeightFormat::BLOCK);
            fields |= field << group * FormatRecipe::FIELD_BITS;
        }
        RowRecords<Layout::FIELD_BYTES>::store(codes + Layout::CODE_BYTES, thread, fields);
        if (!Layout::has_header(step)) continue;
        const uint32 header = FormatRecipe::header(problem.block(first_row + thread, first_column));
        RowRecords<FormatRecipe::HEADER_BYTES>::store(panel + Layout::header_offset(step), thread, header);
    }
}
