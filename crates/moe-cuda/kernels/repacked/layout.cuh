// Where the codes and the scales of repacked weights lie.
//
// A matrix is cut into panels of 64 rows, and a panel into steps of 64 inputs. Panels and their steps follow one
// another, so one bulk copy brings any run of steps. A step is the codes of a warpgroup's 128 threads, and then the
// fields of its 64 rows. A header comes before every HEADER_STEPS steps.
//
// A thread's codes are its fragments for the tensor cores. Thread t has the rows t / 4 * 2 and the next. Its pair
// number n is in row t / 4 * 2 + n % 2, at the two inputs from n / 2 * 8 + t % 4 * 2 on.
#pragma once
#include "repacked/recipes.cuh"

constexpr int PANEL_ROWS = 64, PANEL_STEP = 64, PANEL_THREADS = 128, PANEL_PAIRS = 16;

template <class Recipe> struct PanelLayout {
    static constexpr int WORDS = Recipe::Codes::BITS, CODE_BYTES = 4 * WORDS * PANEL_THREADS;
    // Of one row in one step. A longer group counts as one.
    static constexpr int GROUPS = divide_up(PANEL_STEP, Recipe::GROUP), FIELD_BYTES = GROUPS * Recipe::FIELD_BITS / 8;
    static constexpr int STEP_BYTES = CODE_BYTES + FIELD_BYTES * PANEL_ROWS;
    static constexpr int HEADER_BYTES = Recipe::HEADER_BYTES * PANEL_ROWS, HEADER_STEPS = Recipe::HEADER_STEPS;

    static constexpr bool has_header(uint32 step) { return HEADER_BYTES > 0 && step % HEADER_STEPS == 0; }
    // The bytes of a panel's first steps, with their headers.
    static constexpr uint32 bytes_of(uint32 steps) {
        return steps * STEP_BYTES + (steps + HEADER_STEPS - 1) / HEADER_STEPS * HEADER_BYTES;
    }
    static constexpr uint32 step_offset(uint32 step) { return bytes_of(step + 1) - STEP_BYTES; }
    static constexpr uint32 header_offset(uint32 step) { return bytes_of(step - step % HEADER_STEPS); }

    // In a step. The first words of all threads come before the others, so that each part is one wide load.
    static constexpr int FIRST_WORDS = WORDS < 4 ? 2 : 4, LATER_WORDS = WORDS - FIRST_WORDS;
    static uint32 word_offset(uint32 thread, uint32 word) {
        if (word < FIRST_WORDS) return 4 * (FIRST_WORDS * thread + word);
        return 4 * (FIRST_WORDS * PANEL_THREADS + LATER_WORDS * thread + word - FIRST_WORDS);
    }

    static uint32 field_of(uint64 fields, int group) {
        return fields >> group * Recipe::FIELD_BITS & (1ull << Recipe::FIELD_BITS) - 1;
    }
};

// BYTES bytes for each row of a panel. Three are stored as two for every row, and then one for every row.
template <int BYTES> struct RowRecords {
    using Record = Conditional<BYTES == 8, uint64, Conditional<BYTES == 4, uint32, uint16>>;
    static_assert(BYTES == 0 || BYTES == 3 || BYTES == sizeof(Record));

    static uint64 load(const char* records, uint32 row) {
        if constexpr (BYTES == 0) return 0;
        else if constexpr (BYTES != 3) return ((const Record*)records)[row];
        else return ((const uint16*)records)[row] | (uint32)((const uint8*)records)[2 * PANEL_ROWS + row] << 16;
    }
    static void store(char* records, uint32 row, uint64 record) {
        if constexpr (BYTES > 0) ((Record*)records)[row] = record;
        if constexpr (BYTES == 3) records[2 * PANEL_ROWS + row] = record >> 16;
    }
};
