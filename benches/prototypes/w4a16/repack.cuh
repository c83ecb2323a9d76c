// Makes the device layouts of formats.cuh.
//
// A source gives a file's fields by row and column: `code`, and those of `exponent`, `scale`, `zero`, `units` and
// `six_bit_fields` that its scales have. In a first projection, it gives gate and up rows in turn.
#pragma once
#include "formats.cuh"

// Where a thread of a panel stores its row's scales for the step that starts at `column`.
struct ScaleSlot {
    char *header, *scales;
    int thread, row, column;
};

template <class Codes, class Source> DEVICE void store_scales(const ExponentScales<Codes>*, const Source& source, ScaleSlot slot) {
    if (slot.thread % 2 == 1) return;
    uint32 word = 0;
    for (int index = 0; index < 4; ++index) {
        const uint32 exponent = source.exponent(slot.row + index % 2, slot.column + index / 2 * 32) + ExponentScales<Codes>::REBASE;
        word |= rotate_left(exponent << 7 + index % 2 * 16, 32 - index / 2 * 8);
    }
    ((uint32*)slot.scales)[slot.thread / 2] = word;
}

template <class Codes, int GROUP, class Source> DEVICE void store_scales(const ZeroPointScales<Codes, GROUP>*, const Source& source, ScaleSlot slot) {
    auto word = [&](int column) { return source.zero(slot.row, column) << 16 | source.scale(slot.row, column); };
    if (GROUP == 32) ((uint2*)slot.scales)[slot.thread] = {word(slot.column), word(slot.column + 32)};
    else if (slot.header) ((uint32*)slot.header)[slot.thread] = word(slot.column);
}

template <class Codes, class Source> DEVICE void store_scales(const SymmetricScales<Codes>*, const Source& source, ScaleSlot slot) {
    ((uint32*)slot.scales)[slot.thread] = source.scale(slot.row, slot.column + 32) << 16 | source.scale(slot.row, slot.column);
}

template <class Codes, class Source> DEVICE void store_scales(const SixBitScales<Codes>*, const Source& source, ScaleSlot slot) {
    if (slot.header) ((uint32*)slot.header)[slot.thread] = source.units(slot.row, slot.column);
    const uint32 fields = source.six_bit_fields(slot.row, slot.column + 32) << 12 | source.six_bit_fields(slot.row, slot.column);
    ((uint16*)slot.scales)[slot.thread] = fields, slot.scales[2 * PANEL_ROWS + slot.thread] = fields >> 16;
}

// The grid is steps by panels by experts, with PANEL_ROWS threads. `to` starts as zeros, which pad the last panel.
// The source numbers its rows through all the experts.
template <class Weights, class Source> __global__ void repack(char* to, Source source, int rows) {
    using Codes = typename Weights::Codes;
    const int step = blockIdx.x, thread = threadIdx.x, row = blockIdx.z * rows + blockIdx.y * PANEL_ROWS + thread;
    if (blockIdx.y * PANEL_ROWS + thread >= rows) return;
    char* const panel = to + (int64)(blockIdx.z * gridDim.y + blockIdx.y) * Weights::offset_of(gridDim.x);
    char* const codes = panel + Weights::offset_of(step + 1) - Weights::STEP_BYTES;

    for (int tile = 0; tile < 2; ++tile) {
        uint32 words[SLICES * Codes::WORDS] = {};
#pragma unroll
        for (int element = 0; element < SLICES * 8; ++element) {
            const int slice = element / 8, index = element / 2 % 4, half = element % 2;
            const int column = step * STEP + slice * 16 + index / 2 * 8 + thread % 4 * 2 + half;
            Codes::place(words + slice * Codes::WORDS, index, half, source.code(row / 4 * 4 + 2 * tile + index % 2, column));
        }
        for (int load = 0; load < Codes::WORDS; ++load) {
            ((uint4*)codes)[(tile * Codes::WORDS + load) * PANEL_ROWS + thread] = {words[4 * load], words[4 * load + 1], words[4 * load + 2], words[4 * load + 3]};
        }
    }
    const ScaleSlot slot = {Weights::has_header(step) ? codes - Weights::HEADER_BYTES : nullptr, codes + Weights::CODE_BYTES, thread, row, step * STEP};
    store_scales((const typename Weights::Scales*)nullptr, source, slot);
}
