// wgmma with its left operand in registers, at every width from 8 to 160.
#pragma once
#include "ptx/wgmma.cuh"

// ptxas holds a wgmma's left operand until the wait that ends it. If that wait is in a loop's next turn, ptxas takes
// the registers for undefined in the first turn, and so for live in the whole kernel: with a loop for each width, it
// runs out and serialises every wgmma. A use after the wait, which `never` must skip, makes them ordinary values of the
// loop.
inline void mention_fragment(const uint32 (&fragment)[4], bool never) {
    asm volatile(
        "{\n.reg .pred never;\nsetp.ne.b32 never, %0, 0;\n@never st.shared.v4.b32 [%1], {%1, %2, %3, %4};\n}" ::"r"(
            (int)never),
        "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3]));
}

// Inline PTX has no loops, so each width lists its accumulators as those of the width before it and four more.
#define LIST_8 "%0, %1, %2, %3"
#define LIST_16 LIST_8 ", %4, %5, %6, %7"
#define LIST_24 LIST_16 ", %8, %9, %10, %11"
#define LIST_32 LIST_24 ", %12, %13, %14, %15"
#define LIST_40 LIST_32 ", %16, %17, %18, %19"
#define LIST_48 LIST_40 ", %20, %21, %22, %23"
#define LIST_56 LIST_48 ", %24, %25, %26, %27"
#define LIST_64 LIST_56 ", %28, %29, %30, %31"
#define LIST_72 LIST_64 ", %32, %33, %34, %35"
#define LIST_80 LIST_72 ", %36, %37, %38, %39"
#define LIST_88 LIST_80 ", %40, %41, %42, %43"
#define LIST_96 LIST_88 ", %44, %45, %46, %47"
#define LIST_104 LIST_96 ", %48, %49, %50, %51"
#define LIST_112 LIST_104 ", %52, %53, %54, %55"
#define LIST_120 LIST_112 ", %56, %57, %58, %59"
#define LIST_128 LIST_120 ", %60, %61, %62, %63"
#define LIST_136 LIST_128 ", %64, %65, %66, %67"
#define LIST_144 LIST_136 ", %68, %69, %70, %71"
#define LIST_152 LIST_144 ", %72, %73, %74, %75"
#define LIST_160 LIST_152 ", %76, %77, %78, %79"
#define VALUES_8 ACCUMULATORS_4(0)
#define VALUES_16 VALUES_8, ACCUMULATORS_4(4)
#define VALUES_24 VALUES_16, ACCUMULATORS_4(8)
#define VALUES_32 VALUES_24, ACCUMULATORS_4(12)
#define VALUES_40 VALUES_32, ACCUMULATORS_4(16)
#define VALUES_48 VALUES_40, ACCUMULATORS_4(20)
#define VALUES_56 VALUES_48, ACCUMULATORS_4(24)
#define VALUES_64 VALUES_56, ACCUMULATORS_4(28)
#define VALUES_72 VALUES_64, ACCUMULATORS_4(32)
#define VALUES_80 VALUES_72, ACCUMULATORS_4(36)
#define VALUES_88 VALUES_80, ACCUMULATORS_4(40)
#define VALUES_96 VALUES_88, ACCUMULATORS_4(44)
#define VALUES_104 VALUES_96, ACCUMULATORS_4(48)
#define VALUES_112 VALUES_104, ACCUMULATORS_4(52)
#define VALUES_120 VALUES_112, ACCUMULATORS_4(56)
#define VALUES_128 VALUES_120, ACCUMULATORS_4(60)
#define VALUES_136 VALUES_128, ACCUMULATORS_4(64)
#define VALUES_144 VALUES_136, ACCUMULATORS_4(68)
#define VALUES_152 VALUES_144, ACCUMULATORS_4(72)
#define VALUES_160 VALUES_152, ACCUMULATORS_4(76)
#define FROM_REGISTERS_OF(TYPE, N, OPERANDS)                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" LIST_##N "}, " OPERANDS  \
                                                                                               ", 1, 1, 1, 0;" \
                 : VALUES_##N                                                                                  \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right))
#define FROM_REGISTERS(N, OPERANDS)                                                            \
    do {                                                                                       \
        if constexpr (2 * COUNT == N && DTYPE == BF16) FROM_REGISTERS_OF("bf16", N, OPERANDS); \
        if constexpr (2 * COUNT == N && DTYPE == F16) FROM_REGISTERS_OF("f16", N, OPERANDS);   \
    } while (false)

// accumulators[64 x N] += left[64 x 16] * right[N x 16]^T, where N is 2 * COUNT and `right` describes a tile's
// slice.
template <DType DTYPE, int COUNT> void wgmma(float (&accumulators)[COUNT], const uint32 (&left)[4], uint64 right) {
    static_assert((DTYPE == BF16 || DTYPE == F16) && COUNT % 4 == 0 && COUNT <= 80);
    FROM_REGISTERS(8, "{%4, %5, %6, %7}, %8");
    FROM_REGISTERS(16, "{%8, %9, %10, %11}, %12");
    FROM_REGISTERS(24, "{%12, %13, %14, %15}, %16");
    FROM_REGISTERS(32, "{%16, %17, %18, %19}, %20");
    FROM_REGISTERS(40, "{%20, %21, %22, %23}, %24");
    FROM_REGISTERS(48, "{%24, %25, %26, %27}, %28");
    FROM_REGISTERS(56, "{%28, %29, %30, %31}, %32");
    FROM_REGISTERS(64, "{%32, %33, %34, %35}, %36");
    FROM_REGISTERS(72, "{%36, %37, %38, %39}, %40");
    FROM_REGISTERS(80, "{%40, %41, %42, %43}, %44");
    FROM_REGISTERS(88, "{%44, %45, %46, %47}, %48");
    FROM_REGISTERS(96, "{%48, %49, %50, %51}, %52");
    FROM_REGISTERS(104, "{%52, %53, %54, %55}, %56");
    FROM_REGISTERS(112, "{%56, %57, %58, %59}, %60");
    FROM_REGISTERS(120, "{%60, %61, %62, %63}, %64");
    FROM_REGISTERS(128, "{%64, %65, %66, %67}, %68");
    FROM_REGISTERS(136, "{%68, %69, %70, %71}, %72");
    FROM_REGISTERS(144, "{%72, %73, %74, %75}, %76");
    FROM_REGISTERS(152, "{%76, %77, %78, %79}, %80");
    FROM_REGISTERS(160, "{%80, %81, %82, %83}, %84");
}
