// A table in shared memory of the 256 pairs of 4-bit codes, for IQ4. A byte of its codes is a pair, which a lookup
// decodes in two instructions, where permutes take more than four. Each lane has a copy of the table in its own bank.
#pragma once
#include "repacked/step.cuh"

template <class Recipe> struct PairTable {
    using Step = RepackedStep<Recipe, 2>;
    static constexpr int ENTRY_BYTES = 32 * 4, CHUNKS = 256 * ENTRY_BYTES / 16;

    static uint4* chunks() {
        __shared__ uint4 all[CHUNKS];
        return all;
    }

    // All of a block's threads call this, and synchronise before they look anything up.
    static void prepare_block() {
        static_assert(Recipe::Codes::BITS == 4 && Recipe::SCALING == Scaling::Symmetric);
        for (uint32 chunk = threadIdx.x; chunk < CHUNKS; chunk += blockDim.x) {
            const uint32 codes = Recipe::Codes::pair(chunk * 16 / ENTRY_BYTES, 0, 0);
            const uint32 entry = Step::in_bf16(codes, 0, Step::addend_for(Recipe::ZERO));
            chunks()[chunk] = {entry, entry, entry, entry};
        }
    }

    // Pair `number` of a thread's `words`, as `in_bf16` gives it.
    static uint32 look_up(const uint32* words, int number) {
        const uint32 own_copy = __cvta_generic_to_shared(chunks()) + 4 * lane_index();
        // The dot product picks the byte, multiplies and adds at once.
        return load_unchanging(__dp4a(words[number / 4], (uint32)ENTRY_BYTES << number % 4 * 8, own_copy));
    }
};
