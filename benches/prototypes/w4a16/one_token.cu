// A whole layer on one token in three kernels, which read the same layouts as matmul.cu.
//
// There is no kernel for top-k, the plan or the combine. Every warp chooses the experts for itself from the logits,
// and a block of the second projection adds up all the chosen experts for its outputs, in a fixed order.
// A warp's fragments are the same for mma.sync as for wgmma, so weights go from memory straight into registers.
//
// The host defines FORMAT, EXPERTS and TOP_K, and the warps in a block: FIRST_WARPS and SECOND_WARPS.
#include "formats.cuh"
#include "problem.cuh"

using Weights = FORMAT;
static_assert(TOP_K <= 32);

// A warp has a chunk of steps in flight at once. A strip is the 32 rows of a panel that one warp of a warpgroup takes.
constexpr int CHUNK_STEPS = 4, STRIP_ROWS = 32, ROUTER_THREADS = 256;
static_assert(CHUNK_STEPS % Weights::HEADER_STEPS == 0);

template <int LANES = 32> DEVICE float sum_of_lanes(float value) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// Lane k has the expert with the k-th largest logit. The lower index wins a tie.
struct Choice {
    int expert = 0;
    float logit = 0;

    DEVICE Choice(const float* logits) {
        // Keys are ordered as the logits are, and 0 is below them all.
        uint32 keys[divide_up(EXPERTS, 32)];
#pragma unroll
        for (int index = 0; index < divide_up(EXPERTS, 32); ++index) {
            const int bits = __float_as_int(__ldcg(logits + min(32 * index + lane_index(), EXPERTS - 1)));
            keys[index] = 32 * index + lane_index() < EXPERTS ? bits ^ (bits >> 31 | 0x80000000) : 0;
        }
#pragma unroll
        for (int rank = 0; rank < TOP_K; ++rank) {
            uint32 own = 0, own_expert = 0;
#pragma unroll
            for (int index = 0; index < divide_up(EXPERTS, 32); ++index) {
                if (keys[index] > own) own = keys[index], own_expert = 32 * index + lane_index();
            }
            const uint32 best = __reduce_max_sync(ALL_LANES, own), winner = __reduce_min_sync(ALL_LANES, own == best ? own_expert : EXPERTS);
#pragma unroll
            for (int index = 0; index < divide_up(EXPERTS, 32); ++index) keys[index] = 32 * index + lane_index() == winner ? 0 : keys[index];
            if (lane_index() == rank) expert = winner, logit = __uint_as_float(best ^ ((int)~best >> 31 | 0x80000000));
        }
    }

    DEVICE float weight() const {
        const float largest = __shfl_sync(ALL_LANES, logit, 0), power = lane_index() < TOP_K ? __expf(logit - largest) : 0;
        return power / sum_of_lanes(power);
    }
};

// One expert's weights for one projection.
struct Matrix {
    const char* data;
    int steps;

    DEVICE Matrix(const char* all, int expert, int rows, int inputs) : steps((uint32)inputs / STEP) {
        data = all + (int64)expert * divide_up(rows, PANEL_ROWS) * Weights::offset_of(steps);
    }
};

// Steps past the matrix's end repeat the chunk's first, with inputs of zero.
struct Chunk {
    Weights weights[CHUNK_STEPS];
    // A step's inputs, a pair in each lane.
    uint32 inputs[CHUNK_STEPS];

    DEVICE void load_weights(const Matrix& matrix, uint32 strip, int chunk) {
        const char* start = matrix.data + strip / 4 * Weights::offset_of(matrix.steps) + chunk * Weights::offset_of(CHUNK_STEPS);
#pragma unroll
        for (int step = 0; step < CHUNK_STEPS; ++step) {
            const bool inside = chunk * CHUNK_STEPS + step < matrix.steps;
            const int header = Weights::offset_of(step - step % Weights::HEADER_STEPS), codes = Weights::offset_of(step + 1) - Weights::STEP_BYTES;
            weights[step].load(start + (inside ? header : 0), start + (inside ? codes : Weights::HEADER_BYTES), strip % 4 * 32 + lane_index(), true);
        }
    }

    DEVICE void load_inputs(const uint16* from, int steps, int chunk) {
#pragma unroll
        for (int step = 0; step < CHUNK_STEPS; ++step) {
            inputs[step] = chunk * CHUNK_STEPS + step < steps ? __ldcg((const uint32*)from + (chunk * CHUNK_STEPS + step) * 32 + lane_index()) : 0;
        }
    }

    // Adds to the sums of the thread's rows in COUNT tiles from FIRST_TILE on. Every column of the product is the token.
    template <int FIRST_TILE, int COUNT> DEVICE void multiply(float* sums) {
        float accumulators[COUNT][4] = {};
#pragma unroll
        for (int index = 0; index < CHUNK_STEPS * SLICES; ++index) {
            const int step = index / SLICES, slice = index % SLICES;
            if (slice == 0) weights[step].scales.prepare(true);
            const uint32 low = __shfl_sync(ALL_LANES, inputs[step], 8 * slice + lane_index() % 4);
            const uint32 high = __shfl_sync(ALL_LANES, inputs[step], 8 * slice + 4 + lane_index() % 4);
#pragma unroll
            for (int tile = 0; tile < COUNT; ++tile) {
                uint32 left[4];
                weights[step].decode(left, FIRST_TILE + tile, slice);
                float(&to)[4] = accumulators[tile];
                asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                    : "+f"(to[0]), "+f"(to[1]), "+f"(to[2]), "+f"(to[3]) : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(low), "r"(high));
            }
        }
#pragma unroll
        for (int row = 0; row < 2 * COUNT; ++row) sums[row] += accumulators[row / 2][row % 2 * 2];
    }
};

// One tile of a strip, for all the chosen experts.
template <int TILE> DEVICE void second_projection_of(const OneToken& layer, int strip) {
    __shared__ float2 partials[SECOND_WARPS][8];
    const Choice choice(layer.logits);
    const int warp = uniform(threadIdx.x / 32), chunks = divide_up(layer.width, CHUNK_STEPS * STEP);
    const float weights = choice.weight() * RESTORE;
    float2 total = {0, 0};
    for (uint32 item = warp; item < TOP_K * chunks; item += SECOND_WARPS) {
        const int rank = item % TOP_K;
        const Matrix matrix(layer.down, __shfl_sync(ALL_LANES, choice.expert, rank), layer.hidden, layer.width);
        Chunk chunk;
        chunk.load_weights(matrix, strip, item / TOP_K);
        wait_for_earlier_kernels();
        chunk.load_inputs(layer.activations + rank * layer.width, matrix.steps, item / TOP_K);
        float sums[2] = {};
        chunk.multiply<TILE, 1>(sums);
        const float weight = __shfl_sync(ALL_LANES, weights, rank);
        total.x += weight * sums[0], total.y += weight * sums[1];
    }
    if (lane_index() % 4 == 0) partials[warp][lane_index() / 4] = total;
    __syncthreads();
    if (threadIdx.x >= 8) return;
    total = {0, 0};
#pragma unroll
    for (int other = 0; other < SECOND_WARPS; ++other) total.x += partials[other][threadIdx.x].x, total.y += partials[other][threadIdx.x].y;
    *(uint32*)(layer.out + strip * STRIP_ROWS + 4 * threadIdx.x + 2 * TILE) = to_pair(total.x, total.y);
}

extern "C" {
// A block for each expert.
__global__ void __launch_bounds__(ROUTER_THREADS) router(const OneToken layer) {
    __shared__ float partials[ROUTER_THREADS / 32];
    let_next_kernel_start();
    wait_for_earlier_kernels();
    float sum = 0;
#pragma unroll 2
    for (int column = threadIdx.x * 8; column < layer.hidden; column += ROUTER_THREADS * 8) {
        const uint4 weights = *(const uint4*)(layer.router + blockIdx.x * layer.hidden + column), inputs = *(const uint4*)(layer.x + column);
        auto add = [&](uint32 left, uint32 right) { sum += from_bf16(left) * from_bf16(right) + from_bf16(left >> 16) * from_bf16(right >> 16); };
        add(weights.x, inputs.x), add(weights.y, inputs.y), add(weights.z, inputs.z), add(weights.w, inputs.w);
    }
    partials[threadIdx.x / 32] = sum_of_lanes(sum);
    __syncthreads();
    sum = sum_of_lanes<ROUTER_THREADS / 32>(partials[threadIdx.x % (ROUTER_THREADS / 32)]);
    if (threadIdx.x == 0) layer.logits[blockIdx.x] = sum;
}

// The grid is the strips by the chosen experts.
__global__ void __launch_bounds__(32 * FIRST_WARPS, 24 / FIRST_WARPS) first_projection(const OneToken layer) {
    __shared__ float4 partials[FIRST_WARPS][8];
    wait_for_earlier_kernels();
    // Only now, so that the second projection may read the logits without waiting.
    let_next_kernel_start();
    const int warp = uniform(threadIdx.x / 32), expert = __shfl_sync(ALL_LANES, Choice(layer.logits).expert, blockIdx.y);
    const Matrix matrix(layer.gate_up, expert, 2 * layer.width, layer.hidden);
    float sums[4] = {};
    for (int index = warp; index * CHUNK_STEPS < matrix.steps; index += FIRST_WARPS) {
        Chunk chunk;
        chunk.load_weights(matrix, blockIdx.x, index);
        chunk.load_inputs(layer.x, matrix.steps, index);
        chunk.multiply<0, 2>(sums);
    }
    if (lane_index() % 4 == 0) partials[warp][lane_index() / 4] = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    if (threadIdx.x >= 8) return;
    float4 total = {0, 0, 0, 0};
#pragma unroll
    for (int other = 0; other < FIRST_WARPS; ++other) {
        const float4 partial = partials[other][threadIdx.x];
        total.x += partial.x, total.y += partial.y, total.z += partial.z, total.w += partial.w;
    }
    uint16* out = layer.activations + blockIdx.y * layer.width + blockIdx.x * (STRIP_ROWS / 2) + 2 * threadIdx.x;
    *(uint32*)out = to_pair(swiglu(total.x * RESTORE, total.y * RESTORE), swiglu(total.z * RESTORE, total.w * RESTORE));
}

// Two blocks for each strip, since strips alone are too few to fill the device.
__global__ void __launch_bounds__(32 * SECOND_WARPS) second_projection(const OneToken layer) {
    let_next_kernel_start();
    if (blockIdx.x % 2 == 0) second_projection_of<0>(layer, blockIdx.x / 2);
    else second_projection_of<1>(layer, blockIdx.x / 2);
}
}
