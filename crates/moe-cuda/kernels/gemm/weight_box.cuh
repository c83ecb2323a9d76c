// Decodes quantised weights into shared memory, for the GEMMs that are made for dense ones.
//
// A box is 64 stored rows by 64 stored columns, and takes four warps. It lands as dense weights would, so the main loop
// need not know, and transposed weights need no other decoder. Inputs and outputs are multiples of 64.
#pragma once
#include "gemm/scheduler.cuh"
#include "ptx/sm90.cuh"
#include "repacked/fragments.cuh"

constexpr int BOX_SIZE = 64, BOX_BYTES = BOX_SIZE * BOX_SIZE * 2;

inline uint32 box_thread() { return threadIdx.x % 128; }

// The stored row and column of a tile's `box` at `input`. With a gate, the second half of the BOXES are those of up. A
// box that lies outside the weights repeats the last.
template <int BOXES, class Problem> int2 box_corner(const Problem& problem, const Tile& tile, uint32 box, int input) {
    constexpr uint32 OUTPUT_BOXES = BOXES / Problem::OPERANDS;
    const int output = min(tile.column + (int)(box % OUTPUT_BOXES) * BOX_SIZE, problem.outputs - BOX_SIZE);
    const int line = box / OUTPUT_BOXES * problem.outputs + output, inside = min(input, problem.height - BOX_SIZE);
    return Problem::WEIGHTS_TRANSPOSED ? int2{inside, line} : int2{line, inside};
}

// A thread's part of a box of `Packed` weights: half of a row.
template <class Problem, DType ELEMENT, bool = (Problem::Format::INTERLEAVED_ROWS > 1)> struct WeightBox {
    // The boxes that fit twice in the registers of Hopper's producer.
    static constexpr int MOST_IN_FLIGHT = 2;
    typename Problem::Format::template Decoder<16> decoders[2];

    static void prefetch_by_warp(const Problem&, int, int, int) {}

    void load(const Problem& problem, int group, int row, int column) {
        row += box_thread() / 2, column += box_thread() % 2 * 32;
#pragma unroll
        for (int index = 0; index < 2; ++index)
            decoders[index].load(problem.weights_row(group, row), problem.scales_row(group, row), column + 16 * index);
    }

    void store(uint32 box) const {
#pragma unroll
        for (int chunk = 0; chunk < 4; ++chunk) {
            store_words(box + swizzled(box_thread() / 2, box_thread() % 2 * 4 + chunk),
                        [&](int word) { return decoders[chunk / 2].template pair<ELEMENT>(chunk % 2 * 4 + word); });
        }
    }
};

// A box of repacked weights is one step of a panel.
template <class Problem, DType ELEMENT> struct WeightBox<Problem, ELEMENT, true> {
    using Layout = typename Problem::Format::Layout;
    using Fragments = RepackedFragments<typename Problem::Format::Recipe, ELEMENT, 1>;
    static constexpr int MOST_IN_FLIGHT = Layout::WORDS <= 5 ? 4 : 2;
    Fragments fragments;

    static void prefetch_by_warp(const Problem& problem, int group, int row, int column) {
        const char* step = problem.weights_row(group, row) + Layout::step_offset(column / PANEL_STEP);
#pragma unroll
        for (int first = 0; first < Layout::STEP_BYTES; first += 32 * 128)
            prefetch(step + min(first + 128 * lane_index(), Layout::STEP_BYTES - 1));
    }

    void load(const Problem& problem, int group, int row, uint32 column) {
        const char* panel = problem.weights_row(group, row);
        fragments.load_header(panel + Layout::header_offset(column / PANEL_STEP), 0, box_thread());
        fragments.load(panel + Layout::step_offset(column / PANEL_STEP), 0, box_thread());
    }

    void store(uint32 box) {
        // A register holds every other row, and rows eight apart share banks. So the quads of the last eight rows store
        // their odd row first.
        const uint32 lane = lane_index();
        auto row_of = [](uint32 quad, uint32 index) {
            return box_thread() / 32 * 16 + quad * 2 + (index + quad / 4) % 2;
        };
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) {
            uint32 pairs[4], ordered[4];
            fragments.prepare(slice, true);
            fragments.decode_slice(pairs, 0, slice);
#pragma unroll
            for (int index = 0; index < 4; ++index) {
                ordered[index] = lane < 16 ? pairs[index] : pairs[index ^ 1];
                if constexpr (Fragments::RESTORE != 1)
                    ordered[index] = multiply_pairs(ordered[index], power_of_two_pair(Fragments::UNIT_EXPONENT));
            }
#if ARCH >= 900
            store_fragments<false>(box + swizzled(row_of(lane % 8, lane / 8), 2 * slice + lane / 16), ordered);
#else
#pragma unroll
            for (int index = 0; index < 4; ++index)
                store_word(box + swizzled(row_of(lane / 4, index), 2 * slice + index / 2) + lane % 4 * 4,
                           ordered[index]);
#endif
        }
    }
};
