// wgmma with its left operand in registers, at every width from 8 to 192.
#pragma once
#include "ptx.cuh"

DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wait_for_wgmmas() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// The compiler does not know that wgmma writes its registers late. This keeps their uses behind a wait.
template <int COUNT> DEVICE void pin_registers(float (&accumulators)[COUNT]) {
#pragma unroll
    for (float& accumulator : accumulators) asm volatile("" : "+f"(accumulator)::"memory");
}

// ptxas holds a wgmma's left operand until the wait that ends it. If that wait is in a loop's next turn, ptxas takes the
// registers for undefined in the first turn, and so for live in the whole kernel: with a loop for each width, it runs out
// and serialises every wgmma. A use after the wait, which `never` must skip, makes them ordinary values of the loop.
DEVICE void mention_fragment(const uint32 (&fragment)[4], bool never) {
    asm volatile("{\n.reg .pred never;\nsetp.ne.b32 never, %0, 0;\n@never st.shared.v4.b32 [%1], {%1, %2, %3, %4};\n}"
                 ::"r"((int)never), "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3]));
}

// Describes the 16 inputs at `offset` bytes into a tile that has rows of 128 bytes, in the 128-byte swizzle.
DEVICE uint64 describe_tile(const void* tile, int offset) { return (shared_address(tile) % 0x40000 / 16 + offset / 16) | 64ull << 32 | 1ull << 62; }

// Inline PTX has no loops, so each width lists its accumulators as those of the width before it and four more.
#define FOUR(at) "+f"(accumulators[at]), "+f"(accumulators[at + 1]), "+f"(accumulators[at + 2]), "+f"(accumulators[at + 3])
#define NAMES_8 "%0, %1, %2, %3"
#define NAMES_16 NAMES_8 ", %4, %5, %6, %7"
#define NAMES_24 NAMES_16 ", %8, %9, %10, %11"
#define NAMES_32 NAMES_24 ", %12, %13, %14, %15"
#define NAMES_40 NAMES_32 ", %16, %17, %18, %19"
#define NAMES_48 NAMES_40 ", %20, %21, %22, %23"
#define NAMES_56 NAMES_48 ", %24, %25, %26, %27"
#define NAMES_64 NAMES_56 ", %28, %29, %30, %31"
#define NAMES_72 NAMES_64 ", %32, %33, %34, %35"
#define NAMES_80 NAMES_72 ", %36, %37, %38, %39"
#define NAMES_88 NAMES_80 ", %40, %41, %42, %43"
#define NAMES_96 NAMES_88 ", %44, %45, %46, %47"
#define NAMES_104 NAMES_96 ", %48, %49, %50, %51"
#define NAMES_112 NAMES_104 ", %52, %53, %54, %55"
#define NAMES_120 NAMES_112 ", %56, %57, %58, %59"
#define NAMES_128 NAMES_120 ", %60, %61, %62, %63"
#define NAMES_136 NAMES_128 ", %64, %65, %66, %67"
#define NAMES_144 NAMES_136 ", %68, %69, %70, %71"
#define NAMES_152 NAMES_144 ", %72, %73, %74, %75"
#define NAMES_160 NAMES_152 ", %76, %77, %78, %79"
#define NAMES_168 NAMES_160 ", %80, %81, %82, %83"
#define NAMES_176 NAMES_168 ", %84, %85, %86, %87"
#define NAMES_184 NAMES_176 ", %88, %89, %90, %91"
#define NAMES_192 NAMES_184 ", %92, %93, %94, %95"
#define VALUES_8 FOUR(0)
#define VALUES_16 VALUES_8, FOUR(4)
#define VALUES_24 VALUES_16, FOUR(8)
#define VALUES_32 VALUES_24, FOUR(12)
#define VALUES_40 VALUES_32, FOUR(16)
#define VALUES_48 VALUES_40, FOUR(20)
#define VALUES_56 VALUES_48, FOUR(24)
#define VALUES_64 VALUES_56, FOUR(28)
#define VALUES_72 VALUES_64, FOUR(32)
#define VALUES_80 VALUES_72, FOUR(36)
#define VALUES_88 VALUES_80, FOUR(40)
#define VALUES_96 VALUES_88, FOUR(44)
#define VALUES_104 VALUES_96, FOUR(48)
#define VALUES_112 VALUES_104, FOUR(52)
#define VALUES_120 VALUES_112, FOUR(56)
#define VALUES_128 VALUES_120, FOUR(60)
#define VALUES_136 VALUES_128, FOUR(64)
#define VALUES_144 VALUES_136, FOUR(68)
#define VALUES_152 VALUES_144, FOUR(72)
#define VALUES_160 VALUES_152, FOUR(76)
#define VALUES_168 VALUES_160, FOUR(80)
#define VALUES_176 VALUES_168, FOUR(84)
#define VALUES_184 VALUES_176, FOUR(88)
#define VALUES_192 VALUES_184, FOUR(92)
#define WGMMA(N, OPERANDS)                                                                                                  \
    if constexpr (WIDTH == N)                                                                                               \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" NAMES_##N "}, " OPERANDS ", 1, 1, 1, 0;" \
                     : VALUES_##N : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right));

// accumulators[64 x WIDTH] += left[64 x 16] * right[WIDTH x 16]^T, by a whole warpgroup.
// A warp has 16 rows; accumulators[4 * j + 2 * h + i] is row 8 * h + lane / 4 and column 8 * j + 2 * (lane % 4) + i.
template <int WIDTH> DEVICE void wgmma(float (&accumulators)[WIDTH / 2], const uint32 (&left)[4], uint64 right) {
    static_assert(WIDTH % 8 == 0 && WIDTH <= 192);
    WGMMA(8, "{%4, %5, %6, %7}, %8")
    WGMMA(16, "{%8, %9, %10, %11}, %12")
    WGMMA(24, "{%12, %13, %14, %15}, %16")
    WGMMA(32, "{%16, %17, %18, %19}, %20")
    WGMMA(40, "{%20, %21, %22, %23}, %24")
    WGMMA(48, "{%24, %25, %26, %27}, %28")
    WGMMA(56, "{%28, %29, %30, %31}, %32")
    WGMMA(64, "{%32, %33, %34, %35}, %36")
    WGMMA(72, "{%36, %37, %38, %39}, %40")
    WGMMA(80, "{%40, %41, %42, %43}, %44")
    WGMMA(88, "{%44, %45, %46, %47}, %48")
    WGMMA(96, "{%48, %49, %50, %51}, %52")
    WGMMA(104, "{%52, %53, %54, %55}, %56")
    WGMMA(112, "{%56, %57, %58, %59}, %60")
    WGMMA(120, "{%60, %61, %62, %63}, %64")
    WGMMA(128, "{%64, %65, %66, %67}, %68")
    WGMMA(136, "{%68, %69, %70, %71}, %72")
    WGMMA(144, "{%72, %73, %74, %75}, %76")
    WGMMA(152, "{%76, %77, %78, %79}, %80")
    WGMMA(160, "{%80, %81, %82, %83}, %84")
    WGMMA(168, "{%84, %85, %86, %87}, %88")
    WGMMA(176, "{%88, %89, %90, %91}, %92")
    WGMMA(184, "{%92, %93, %94, %95}, %96")
    WGMMA(192, "{%96, %97, %98, %99}, %100")
}
