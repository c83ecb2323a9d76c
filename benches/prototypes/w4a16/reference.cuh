// Seeded stand-ins for quantised files, and the plain kernels that results are checked against.
// Weights are dequantised by each file format's own formula, in f32. Nothing here uses the decoders.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "problem.cuh"

DEVICE uint32 hash(uint32 seed, uint32 first, uint32 second) {
    uint64 state = ((uint64)first << 32 | second) + seed * 0x9e3779b97f4a7c15;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    state = (state ^ state >> 27) * 0x94d049bb133111eb;
    return (state ^ state >> 31) >> 32;
}

DEVICE float unit_random(uint32 seed, uint32 first, uint32 second) { return hash(seed, first, second) * 0x1p-32f; }
DEVICE uint32 f16_bits(float value) { return __half_as_ushort(__float2half(value)); }
DEVICE float f16_value(uint32 bits) { return __half2float(__ushort_as_half(bits)); }
DEVICE float bf16_value(uint16 bits) { return __bfloat162float(__ushort_as_bfloat16(bits)); }

struct Mxfp4File {
    uint32 seed;

    DEVICE uint32 code(int row, int column) const { return hash(seed, row, column) % 16; }
    DEVICE uint32 exponent(int row, int column) const { return 118 + hash(seed + 1, row, column / 32) % 4; }
    DEVICE float weight(int row, int column) const {
        const float values[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
        return ldexpf(values[code(row, column)], (int)exponent(row, column) - 127);
    }
};

// GPTQ and AWQ, or if SYMMETRIC, Q4_0 and Q8_0, whose scales have either sign.
template <int LEVELS, int GROUP, bool SYMMETRIC> struct IntegerFile {
    uint32 seed;

    DEVICE uint32 code(int row, int column) const { return hash(seed, row, column) % LEVELS; }
    DEVICE uint32 scale(int row, int column) const {
        const uint32 sign = SYMMETRIC ? hash(seed + 3, row, column / GROUP) & 0x8000 : 0;
        return sign | f16_bits((0.5f + unit_random(seed + 1, row, column / GROUP)) * 0.08f / LEVELS);
    }
    DEVICE uint32 zero(int row, int column) const { return f16_bits(SYMMETRIC ? LEVELS / 2 : LEVELS / 2 - 3 + hash(seed + 2, row, column / GROUP) % 6); }
    DEVICE float weight(int row, int column) const { return (code(row, column) - f16_value(zero(row, column))) * f16_value(scale(row, column)); }
};

struct Q4KFile {
    uint32 seed;

    DEVICE uint32 code(int row, int column) const { return hash(seed, row, column) % 16; }
    DEVICE uint32 units(int row, int column) const {
        const float unit = (0.5f + unit_random(seed + 1, row, column / 256)) * 1.2e-4f;
        return f16_bits(unit * (7 + unit_random(seed + 2, row, column / 256))) << 16 | f16_bits(unit);
    }
    // The scale, and above it the minimum.
    DEVICE uint32 six_bit_fields(int row, int column) const { return hash(seed + 3, row, column / 32) % 4096; }
    DEVICE float weight(int row, int column) const {
        const uint32 both = units(row, column), fields = six_bit_fields(row, column);
        return f16_value(both) * (fields % 64) * code(row, column) - f16_value(both >> 16) * (fields / 64);
    }
};

// Roughly normal values.
__global__ void fill_random(uint16* to, int64 count, uint32 seed, float deviation) {
    for (int64 index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x) {
        const float sum = unit_random(seed, index, 0) + unit_random(seed, index, 1) + unit_random(seed, index, 2);
        to[index] = __bfloat16_as_ushort(__float2bfloat16((sum - 1.5f) * 2 * deviation));
    }
}

// Writes [experts][inputs][rows]. The grid is inputs by experts.
template <class File> __global__ void dequantize(float* to, File file, int rows) {
    for (int row = threadIdx.x; row < rows; row += blockDim.x) {
        to[(int64)(blockIdx.y * gridDim.x + blockIdx.x) * rows + row] = file.weight(blockIdx.y * rows + row, blockIdx.x);
    }
}

// A thread takes two adjacent weight rows of group blockIdx.y, for a few tokens at a time.
__global__ void project_plainly(Problem problem, bool is_first, const float* weights, float* out) {
    constexpr int AT_ONCE = 8;
    const Projection projection = problem.projections[!is_first];
    const int group = blockIdx.y, rows = projection.weight_rows, pair = blockIdx.x * blockDim.x + threadIdx.x;
    const int end = problem.starts[group] + problem.lengths[group];
    if (2 * pair >= rows) return;
    for (int first = problem.starts[group] + blockIdx.z * AT_ONCE; first < end; first += gridDim.z * AT_ONCE) {
        const uint16* x[AT_ONCE];
        float2 sums[AT_ONCE] = {};
        for (int index = 0; index < AT_ONCE; ++index) {
            const int row = min(first + index, end - 1);
            x[index] = projection.x + (int64)(is_first ? problem.token_of_row[row] : row) * projection.inputs;
            if (projection.bias) sums[index] = {bf16_value(projection.bias[group * rows + 2 * pair]), bf16_value(projection.bias[group * rows + 2 * pair + 1])};
        }
        for (int input = 0; input < projection.inputs; ++input) {
            const float2 two = ((const float2*)(weights + (int64)(group * projection.inputs + input) * rows))[pair];
            for (int index = 0; index < AT_ONCE; ++index) sums[index].x += two.x * bf16_value(x[index][input]), sums[index].y += two.y * bf16_value(x[index][input]);
        }
        for (int index = 0; index < AT_ONCE; ++index) {
            const int64 at = (int64)(first + index) * (rows / 2) + pair;
            if (first + index >= end) continue;
            if (is_first) out[at] = sums[index].x / (1 + expf(-sums[index].x)) * sums[index].y;
            else ((float2*)out)[at] = sums[index];
        }
    }
}

__global__ void round_to_bf16(uint16* to, const float* from, int64 count) {
    for (int64 index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x) {
        to[index] = __bfloat16_as_ushort(__float2bfloat16(from[index]));
    }
}

struct Comparison {
    // The largest relative L2 error of any row, as the bits of a float, so that NaN is the largest of all.
    uint32 worst_row;
    uint64 checksum;
};

// A warp takes a row.
__global__ void compare(const uint16* actual, const float* expected, int columns, Comparison* result) {
    float error = 0, norm = 0;
    uint64 checksum = 0;
    for (int column = threadIdx.x; column < columns; column += 32) {
        const int64 at = (int64)blockIdx.x * columns + column;
        const float difference = bf16_value(actual[at]) - expected[at];
        error += difference * difference, norm += expected[at] * expected[at], checksum += hash(actual[at], blockIdx.x, column);
    }
    for (int distance = 16; distance > 0; distance /= 2) {
        error += __shfl_xor_sync(ALL_LANES, error, distance), norm += __shfl_xor_sync(ALL_LANES, norm, distance);
        checksum += __shfl_xor_sync(ALL_LANES, checksum, distance);
    }
    if (threadIdx.x == 0) atomicMax(&result->worst_row, __float_as_uint(sqrtf(error / norm))), atomicAdd(&result->checksum, checksum);
}
