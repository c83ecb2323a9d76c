// The activations and their slopes. The host defines CURVE and GATED.
#pragma once
#include "prelude.cuh"

// The function of a gate, or of the one operand if there is no gate. The order of `Curve` in activation.rs.
enum Curve : int { NO_CURVE, SILU, CLAMPED_SILU, GELU, GELU_TANH, RELU, RELU_SQUARED };
constexpr int OPERANDS = GATED ? 2 : 1;

// A result, and its slopes along the two operands.
struct Activated {
    float value, slope, up_slope;
};

struct Activation {
    // Of CLAMPED_SILU.
    float limit, alpha;

    // FAST suits results that will be rounded to 16 bits. Comparisons are written so that NaN stays NaN.
    template <bool FAST, int KIND = CURVE, bool HAS_GATE = GATED> Activated apply(float x, float up) const {
        auto share_of = [](float inner) { return FAST ? fast_sigmoid(inner) : sigmoid(inner); };
        float value = x, slope = 1, up_slope = 1;
        if constexpr (KIND == SILU) {
            const float share = share_of(x);
            value = x * share, slope = share + value * (1 - share);
        } else if constexpr (KIND == CLAMPED_SILU) {
            const float gate = x > limit ? limit : x, share = share_of(alpha * gate);
            value = gate * share, slope = x > limit ? 0 : share + value * (alpha * (1 - share));
            if (fabsf(up) > limit) up = copysignf(limit, up), up_slope = 0;
            up += 1;
        } else if constexpr (KIND == GELU) {
            const float share = 0.5f * erfcf(x * -0.70710678f);
            value = x * share, slope = share + x * expf(-0.5f * x * x) * 0.39894228f;
        } else if constexpr (KIND == GELU_TANH) {
            // (1 + tanh(u)) / 2 is sigmoid(2u). Past 20 that is 0 or 1, and the square might overflow.
            constexpr float LINEAR = 1.5957691216f, CUBIC = 0.044715f * LINEAR;
            const float near = fminf(fmaxf(x, -20), 20), share = share_of(near * (LINEAR + CUBIC * near * near));
            value = x * share, slope = share + near * share * (1 - share) * (LINEAR + 3 * CUBIC * near * near);
        } else if constexpr (KIND == RELU) {
            value = x < 0 ? 0 : x, slope = x > 0;
        } else if constexpr (KIND == RELU_SQUARED) {
            const float positive = x < 0 ? 0 : x;
            value = positive * positive, slope = 2 * positive;
        }
        return HAS_GATE ? Activated{value * up, slope * up, up_slope == 0 ? 0 : value} : Activated{value, slope, 0};
    }
};
