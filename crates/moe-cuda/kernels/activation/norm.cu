// The RMS norm and its gradients, a block for each row. See `RmsNorm` in the core.
#include "common/matrix.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;

inline float element(const Matrix& matrix, int64 row, int column) {
    return load_wide(matrix.at(row, column), matrix.dtype);
}

// The mean of `term(column)` over a row. The whole block calls it, and every thread gets the same bits.
template <class Term> float row_mean(int columns, Term term) {
    __shared__ float warp_sums[WARPS];
    float sum = 0;
    for (int column = threadIdx.x; column < columns; column += THREADS) sum += term(column);
    sum = warp_sum(sum);
    // The first barrier waits for those that still read the sums of the last call.
    __syncthreads();
    if (lane_index() == 0) warp_sums[threadIdx.x / 32] = sum;
    __syncthreads();
    float total = 0;
    for (int warp = 0; warp < WARPS; ++warp) total += warp_sums[warp];
    return total / columns;
}

struct Norm {
    Matrix x, weight;
    int64 rows;
    int columns;
    float epsilon;
};

// What normalises a row.
inline float row_factor(const Norm& norm, int64 row) {
    auto square = [&](int column) { return element(norm.x, row, column) * element(norm.x, row, column); };
    return 1 / sqrtf(row_mean(norm.columns, square) + norm.epsilon);
}

extern "C" __global__ void __launch_bounds__(THREADS) rms_norm(const Matrix out, const Norm norm) {
    wait_for_earlier_kernels();
    for (int64 row = blockIdx.x; row < norm.rows; row += gridDim.x) {
        const float factor = row_factor(norm, row);
        for (int column = threadIdx.x; column < norm.columns; column += THREADS) {
            store_float(out.at(row, column), out.dtype,
                        element(norm.x, row, column) * factor * element(norm.weight, 0, column));
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
rms_norm_backward(const Matrix out, const Matrix weight_terms, const Matrix gradient, const Norm norm, const int add) {
    wait_for_earlier_kernels();
    for (int64 row = blockIdx.x; row < norm.rows; row += gridDim.x) {
        const float factor = row_factor(norm, row);
        auto normalized = [&](int column) { return element(norm.x, row, column) * factor; };
        auto weighted = [&](int column) { return element(gradient, row, column) * element(norm.weight, 0, column); };
        const float mean = row_mean(norm.columns, [&](int column) { return weighted(column) * normalized(column); });
        for (int column = threadIdx.x; column < norm.columns; column += THREADS) {
            if (out.data) {
                const float result = (weighted(column) - normalized(column) * mean) * factor;
                store_float(out.at(row, column), out.dtype, add ? result + element(out, row, column) : result);
            }
            if (weight_terms.data) {
                store_float(weight_terms.at(row, column), weight_terms.dtype,
                            element(gradient, row, column) * normalized(column));
            }
        }
    }
}
