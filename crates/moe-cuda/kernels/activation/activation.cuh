// The activations and their derivatives. Each of the core's nonlinearities is one branch of `Activation::apply`.
#pragma once
#include "common/math.cuh"

// The part of an activation that is passed at run time. Only the clamps and the soft caps read it.
struct ActivationConstants {
    float limit, alpha;
};

// A derivative. Where a clamp or a ReLU stops the gradient, that becomes zero even if it was NaN, as in PyTorch.
struct Derivative {
    float factor;
    bool passes = true;

    float times(float gradient) const { return passes ? gradient * factor : 0; }
};

// A result, and its derivatives by the two operands.
struct Activated {
    float value;
    Derivative by_x, by_up;
};

// KIND is the function of the gate, or of the only operand if there is no gate.
template <Nonlinearity KIND, bool HAS_GATE> struct Activation {
    static constexpr bool GATED = HAS_GATE, IS_IDENTITY = KIND == Nonlinearity::Identity;
    static constexpr int OPERANDS = GATED ? 2 : 1;

    // FAST suits results that will be rounded to 16 bits. NaN and infinity must reach the same results as in the
    // reference, since a loss scaler looks for them. fminf and fmaxf drop NaN, so clamps are comparisons.
    template <bool FAST> static Activated apply(const ActivationConstants& constants, float x, float up) {
        auto share_of = [](float inner) { return FAST ? fast_sigmoid(inner) : sigmoid(inner); };
        float value = x, derivative = 1, up_derivative = 1;
        bool passes = true, up_passes = true;
        if constexpr (KIND == Nonlinearity::Silu) {
            const float share = share_of(x);
            value = x * share, derivative = share + value * (1 - share);
        } else if constexpr (KIND == Nonlinearity::ClampedSilu) {
            // As copies, these make the Hopper GEMM's epilogue spill more registers.
            const float &limit = constants.limit, &alpha = constants.alpha;
            const float gate = x > limit ? limit : x, share = share_of(alpha * gate);
            value = gate * share, derivative = share + value * (alpha * (1 - share));
            passes = x <= limit, up_passes = fabsf(up) <= limit;
            if (fabsf(up) > limit) up = copysignf(limit, up);
            up += 1;
        } else if constexpr (KIND == Nonlinearity::Gelu) {
            const float share = 0.5f * erfcf(x * -0.70710678f);
            value = x * share, derivative = share + x * expf(-0.5f * x * x) * 0.39894228f;
        } else if constexpr (KIND == Nonlinearity::GeluTanh) {
            // (1 + tanh(u)) / 2 is sigmoid(2u). Past 20 that is 0 or 1, and the square might overflow. `near` is always
            // finite, so both results take x itself as a factor, through `value`.
            constexpr float LINEAR = 1.5957691216f, CUBIC = 0.044715f * LINEAR;
            const float near = fminf(fmaxf(x, -20), 20), share = share_of(near * (LINEAR + CUBIC * near * near));
            value = x * share, derivative = share + value * (1 - share) * (LINEAR + 3 * CUBIC * near * near);
        } else if constexpr (KIND == Nonlinearity::Relu) {
            value = x < 0 ? 0 : x, passes = !(x <= 0);
        } else if constexpr (KIND == Nonlinearity::ReluSquared) {
            const float positive = x < 0 ? 0 : x;
            value = positive * positive, derivative = 2 * positive, passes = !(x <= 0);
        } else if constexpr (KIND == Nonlinearity::PreClampedSilu) {
            const float& limit = constants.limit;
            const float gate = x > limit ? limit : x, share = share_of(gate);
            value = gate * share, derivative = share + value * (1 - share);
            passes = x <= limit, up_passes = fabsf(up) <= limit;
            if (fabsf(up) > limit) up = copysignf(limit, up);
        } else if constexpr (KIND == Nonlinearity::PostClampedSilu) {
            const float& limit = constants.limit;
            const float share = share_of(x);
            value = x * share, derivative = share + value * (1 - share);
            passes = !(value > limit), up_passes = fabsf(up) <= limit;
            if (value > limit) value = limit;
            if (fabsf(up) > limit) up = copysignf(limit, up);
        } else if constexpr (KIND == Nonlinearity::SoftCappedSilu) {
            // An exact division is a subroutine call, which the Hopper GEMM's epilogue must not make.
            const float &gate_cap = constants.alpha, &up_cap = constants.limit;
            const float gate_tanh = tanhf(__fdividef(x, gate_cap)), up_tanh = tanhf(__fdividef(up, up_cap));
            const float share = share_of(x);
            value = gate_cap * gate_tanh * share;
            derivative = (1 - gate_tanh * gate_tanh) * share + value * (1 - share);
            up = up_cap * up_tanh, up_derivative = 1 - up_tanh * up_tanh;
        } else {
            static_assert(KIND == Nonlinearity::Identity, "this nonlinearity needs a branch here");
        }
        if constexpr (GATED) return {value * up, {derivative * up, passes}, {value * up_derivative, up_passes}};
        else return {value, {derivative, passes}, {0}};
    }
};
