// Exponentials, exact and fast.
#pragma once
#include "common/prelude.cuh"

inline float sigmoid(float value) { return 1.0f / (1.0f + expf(-value)); }

// Of `value * scale`. Good to about 2 + that many f32 ulps, which is far finer than 16-bit results need.
inline float fast_exp(float value, float scale = 1) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value * fminf(scale * 1.4426950408889634f, 3.40282347e38f)));
    return power;
}

inline float fast_sigmoid(float value) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + fast_exp(-value)));
    return result;
}
