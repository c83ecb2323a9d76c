// The inverse of repack.cu for FP8 and MXFP4, a pair of codes to a thread.
//
// The host sets WeightFormat, the `Packed` format, and RepackedFormat.
#include "common/matrix.cuh"
#include "settings.cuh"

constexpr int THREADS = 256;
using Layout = RepackedFormat::Layout;
using Codes = RepackedFormat::Codes;

// Both planes are contiguous. Each matrix has `rows` rows, and `scale_rows` rows of scales.
extern "C" __global__ void __launch_bounds__(THREADS)
unpack_codes(char* const codes, char* const scales, const char* const repacked, const int matrices, const int rows,
             const int inputs, const int scale_rows, const int rows_per_scale) {
    const int pairs = inputs / 2, blocks = divide_up(inputs, WeightFormat::BLOCK);
    wait_for_earlier_kernels();
    for (int64 item = thread_in_grid(); item < (int64)matrices * rows * pairs; item += threads_in_grid()) {
        const int64 row = item / pairs;
        const uint32 column = item % pairs * 2, step = column / PANEL_STEP, line = row % PANEL_ROWS;
        const char* panel = repacked + row / PANEL_ROWS * Layout::bytes_of(inputs / PANEL_STEP);
        const char* start = panel + Layout::step_offset(step);
        const uint32 thread = line / 2 * 4 + column / 2 % 4, number = column % PANEL_STEP / 8 * 2 + line % 2;
        const uint32 word = *(const uint32*)(start + Layout::word_offset(thread, Codes::word_of(number)));
        const bool has_scale = column % WeightFormat::BLOCK == 0 && row % rows % rows_per_scale == 0;
        const int64 scale =
            (row / rows * scale_rows + row % rows / rows_per_scale) * blocks + column / WeightFormat::BLOCK;

        if constexpr (Codes::BITS == 8) {
            const uint32 two = word >> number % 2 * 16;
            codes[2 * item] = two, codes[2 * item + 1] = two >> 8;
            if (has_scale) ((uint32*)scales)[scale] = RowRecords<4>::load(panel + Layout::header_offset(step), line);
        } else {
            const uint32 pair = Codes::pair(word, 0, number), nibbles = (pair >> 12 & 0x80008) | (pair >> 6 & 0x70007);
            codes[item] = nibbles | nibbles >> 12;
            const uint64 fields = RowRecords<Layout::FIELD_BYTES>::load(start + Layout::CODE_BYTES, line);
            if (has_scale) scales[scale] = Layout::field_of(fields, column % PANEL_STEP / WeightFormat::BLOCK);
        }
    }
}
