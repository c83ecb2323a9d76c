// Wide loads, and loads from tables.
#pragma once
#include "common/prelude.cuh"

// For weights that are read once: L2 gives up their lines first, and so keeps what others will need.
inline uint4 load_streaming(const char* from) {
#if ARCH >= 800
    uint4 four;
    asm volatile("{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
                 "ld.global.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], policy;\n}"
                 : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w)
                 : "l"(from));
    return four;
#else
    return *(const uint4*)from;
#endif
}

// `from` is a multiple of BYTES, or of 16 if that is less.
template <int BYTES, bool STREAMING = false, int WORDS> void load_words(uint32 (&words)[WORDS], const char* from) {
    if constexpr (BYTES == 1) words[0] = *(const uint8*)from;
    else if constexpr (BYTES == 2) words[0] = *(const uint16*)from;
    else if constexpr (BYTES == 4) words[0] = *(const uint32*)from;
    else if constexpr (BYTES == 8) {
        const uint2 two = *(const uint2*)from;
        words[0] = two.x, words[1] = two.y;
    } else {
#pragma unroll
        for (int word = 0; word < BYTES / 4; word += 4) {
            const uint4 four = STREAMING ? load_streaming(from + 4 * word) : *(const uint4*)(from + 4 * word);
            words[word] = four.x, words[word + 1] = four.y, words[word + 2] = four.z, words[word + 3] = four.w;
        }
    }
}

// As `load_words`, in several loads if `from` is a multiple of only ALIGNMENT bytes, which is 4 or more.
template <int BYTES, int ALIGNMENT, int WORDS> void load_in_pieces(uint32 (&words)[WORDS], const char* from) {
    if constexpr (BYTES <= ALIGNMENT) load_words<BYTES>(words, from);
    else {
#pragma unroll
        for (int first = 0; first < BYTES / 4; first += ALIGNMENT / 4) {
            uint32 piece[ALIGNMENT / 4];
            load_words<ALIGNMENT>(piece, from + 4 * first);
#pragma unroll
            for (int word = 0; word < ALIGNMENT / 4; ++word) words[first + word] = piece[word];
        }
    }
}

// A word of shared memory that no longer changes. In C++, the compiler would load it again after every `asm` statement
// that may write to memory.
inline uint32 load_unchanging(uint32 address) {
    asm("ld.shared.b32 %0, [%0];" : "+r"(address));
    return address;
}
