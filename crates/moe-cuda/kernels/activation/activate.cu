// Activations and their gradients as passes of their own, a warp for each row. All rows are IN.
//
// The host sets NONLINEARITY, GATED and QUANTIZES, whether the gradient also leaves as E4M3. Packets then have eight
// values, and the width is a multiple of 128.
#include "activation/activation.cuh"
#include "fp8/scale.cuh"
#include "permute/rows.cuh"

using Function = Activation<NONLINEARITY, GATED>;
constexpr int OPERANDS = Function::OPERANDS;
constexpr bool FAST = size_of(IN) == 2;

// One packet of each operand of a row of pre-activations.
struct Operands {
    Packet<IN> halves[OPERANDS];

    Operands(const Matrix& x, int row, int column, int width) {
#pragma unroll
        for (int half = 0; half < OPERANDS; ++half) halves[half].load(x, row, half * width + column);
    }
    Activated apply(const ActivationConstants& constants, int index) const {
        return Function::apply<FAST>(constants, halves[0].get(index), halves[OPERANDS - 1].get(index));
    }
};

// Returns the values as they were rounded.
inline Packet<IN> store(const Matrix& out, int row, int column, const float (&values)[WIDTH]) {
    Packet<IN> packet;
    packet.set(values);
    packet.store(out, row, column);
    return packet;
}

// Half a warp calls this together, for one block of a row.
inline void store_quantized(const ScaledMatrix& out, int row, int column, const Packet<IN>& packet) {
    static_assert(!QUANTIZES || 16 * WIDTH == FP8_BLOCK);
    float values[8], largest = 0;
#pragma unroll
    for (int index = 0; index < 8; ++index) {
        values[index] = packet.get(index), largest = fmaxf(largest, finite_magnitude(values[index]));
    }
#pragma unroll
    for (int offset = 8; offset > 0; offset /= 2) {
        largest = fmaxf(largest, __shfl_xor_sync(0xffffu << (threadIdx.x & 16), largest, offset));
    }
    const ExactScale scale(largest);
    *(uint2*)(out.values.at(row, 0) + column) = {four_codes(scale, values), four_codes(scale, values + 4)};
    if (column % FP8_BLOCK == 0) *(float*)out.scales.at(row, column / FP8_BLOCK) = scale.value;
}

extern "C" __global__ void __launch_bounds__(THREADS)
activate(const Matrix out, const Matrix x, const ActivationConstants constants, const int rows, const int width) {
    wait_for_earlier_kernels();
    for (int64 row = warp_in_grid(); row < rows; row += warps_in_grid()) {
        for (int column = lane_index() * WIDTH; column < width; column += 32 * WIDTH) {
            const Operands operands(x, row, column, width);
            float values[WIDTH];
#pragma unroll
            for (int index = 0; index < WIDTH; ++index) values[index] = operands.apply(constants, index).value;
            store(out, row, column, values);
        }
    }
}

// See `RoutedRows` in the core. With null maps, every row is used and has a weight of one.
struct Routed {
    Plan plan;
    Matrix weights, weighted, dots, offsets;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
activate_backward(const Matrix out, const Matrix gradient, const Matrix x, const Routed routed,
                  const ScaledMatrix quantized, const ActivationConstants constants, const int rows, const int width) {
    const auto& [plan, weights, weighted, dots, offsets] = routed;
    wait_for_earlier_kernels();
    for (int64 pair = thread_in_grid(); dots.data && pair < plan.tokens * plan.top_k; pair += threads_in_grid()) {
        if (plan.row_of_pair[pair] < 0) {
            store_float(dots.at((int)pair / plan.top_k, (int)pair % plan.top_k), dots.dtype, 0);
        }
    }

    for (int64 row = warp_in_grid(); row < rows; row += warps_in_grid()) {
        const int pair = plan.pair_of_row ? plan.pair_of_row[row] : 0;
        if (pair < 0) continue;
        const int token = (uint32)pair / plan.top_k, choice = pair - token * plan.top_k;
        float weight = 1, dot = 0;
        if (weights.data && weights.dtype == F32) weight = *(const float*)weights.at(token, choice);
        else if (weights.data) weight = load_16_bits(weights.at(token, choice), weights.dtype);

        for (int column = lane_index() * WIDTH; column < width; column += 32 * WIDTH) {
            const Operands operands(x, row, column, width);
            Packet<IN> gradients;
            gradients.load(gradient, row, column);
            float values[WIDTH], grad_x[2][WIDTH];
#pragma unroll
            for (int index = 0; index < WIDTH; ++index) {
                const Activated activated = operands.apply(constants, index);
                const float factor = weight * gradients.get(index);
                dot = fmaf(activated.value, gradients.get(index), dot);
                values[index] = weight * activated.value;
                grad_x[0][index] = activated.by_x.times(factor), grad_x[1][index] = activated.by_up.times(factor);
            }
#pragma unroll
            for (int half = 0; half < OPERANDS; ++half) {
                const Packet<IN> rounded = store(out, row, half * width + column, grad_x[half]);
                if constexpr (QUANTIZES) store_quantized(quantized, row, half * width + column, rounded);
            }
            if (weighted.data) store(weighted, row, column, values);
        }
        if (!dots.data) continue;
        dot = warp_sum(dot) + (offsets.data ? *(const float*)offsets.at(row, 0) : 0);
        if (lane_index() == 0) store_float(dots.at(token, choice), dots.dtype, dot);
    }
}
