// How attention reads and writes runs of a row's columns in global memory.
//
// The host sets ALIGNED if every tensor is `aligned`. Otherwise any strides and widths work, an element at a time.
#pragma once
#include "sparse/attention/schedule.cuh"

// The columns in 16 bytes.
constexpr int CHUNK = 16 / size_of(ELEMENT);

// COUNT columns of a row of `width`, with zeros past its end. `column` is a multiple of COUNT, which divides CHUNK.
template <int COUNT> Vector<ELEMENT, COUNT> load_run(const Stack& stack, const char* row, int column, int width) {
    using Run = Vector<ELEMENT, COUNT>;
    if constexpr (ALIGNED) return column < width ? Run::load(row + column * size_of(ELEMENT)) : Run{};
    constexpr int IN_WORD = 4 / size_of(ELEMENT);
    Run run{};
#pragma unroll
    for (int offset = 0; offset < COUNT; ++offset) {
        if (column + offset < width) {
            const uint32 bits = Vector<ELEMENT>::load(row + (column + offset) * stack.strides[3]).words[0];
            run.words[offset / IN_WORD] |= bits << offset % IN_WORD * 16;
        }
    }
    return run;
}

// Row `row` of the block, in the results of SIDE.
template <int SIDE> struct ResultRow {
    const Attention& problem;
    const Place& place;
    int row;

    float* partial() const { return problem.partials[SIDE] + ((int64)place.slot * BLOCK + row) * WIDTH; }
    char* whole() const { return problem.results[SIDE].at(place.batch, place.head, place.row * BLOCK + row, 0); }

    // Those of COUNT values that lie within the row. `column` is as in `load_run`.
    template <int COUNT> void store_whole(int column, const float* values) const {
        if constexpr (ALIGNED) {
            if (column < problem.widths[SIDE])
                Vector<ELEMENT, COUNT>::store(whole() + column * size_of(ELEMENT), values);
        } else {
#pragma unroll
            for (int offset = 0; offset < COUNT; ++offset) {
                char* to = whole() + (column + offset) * problem.results[SIDE].strides[3];
                if (column + offset < problem.widths[SIDE]) Vector<ELEMENT>::store(to, &values[offset]);
            }
        }
    }

    template <int COUNT> void store(int column, const float* values) const {
        if (place.slot >= 0) Vector<F32, COUNT>::store((char*)(partial() + column), values);
        else store_whole<COUNT>(column, values);
    }
};
