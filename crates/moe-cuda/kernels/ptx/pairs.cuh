// Arithmetic on pairs of bf16 values in a word, the first in its low half. Each result is rounded once.
#pragma once
#include "common/prelude.cuh"

inline uint32 multiply_pairs(uint32 left, uint32 right) {
    // Before sm_90 there is only the multiply-add. Adding -0 changes no value.
    if constexpr (ARCH >= 900) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(left) : "r"(right));
    else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(left) : "r"(right), "r"(0x80008000));
    return left;
}

inline uint32 multiply_add_pairs(uint32 left, uint32 right, uint32 addend) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(left) : "r"(right), "r"(addend));
    return left;
}

// One half of a pair, twice. This is free: ptxas makes it an operand modifier of the instruction that uses it.
inline uint32 broadcast(uint32 pair, int half) {
    if (half == 0) asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %0;\nmov.b32 %0, {low, low};\n}" : "+r"(pair));
    else asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %0;\nmov.b32 %0, {high, high};\n}" : "+r"(pair));
    return pair;
}

constexpr uint32 power_of_two_pair(int exponent) { return (127 + exponent) * 0x00800080; }
