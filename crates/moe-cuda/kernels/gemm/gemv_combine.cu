// The second projection and the combine in one launch, for a few tokens.
//
// A block takes 16 outputs of one token. Each of the token's pairs has one or more warps, which take turns along its
// expert's weights. Their sums are added in a fixed order, and then rounded and weighed as the two kernels would.
//
// This kernel must directly follow the first projection, which lets it start only after its own wait. The plan is then
// complete, so each warp can find its expert while the first projection still runs. Those early reads bypass L1, which
// only the wait refreshes.
//
// The host sets X_DTYPE, a 16-bit one; ON_TENSOR_CORES; and RESIDENT_BLOCKS, which share a multiprocessor. The operands
// are as aligned as gemv.cu needs them.
#include "gemm/gemv_step.cuh"
#include "ptx/sm80.cuh"

static_assert(ON_TENSOR_CORES && !GATHERED && Gemm::Activation::IS_IDENTITY);

constexpr int WARPS = 16, THREADS = 32 * WARPS, LINES = 16;
// The steps whose loads are in flight together, which is as many as the registers hold.
constexpr int BATCH = RESIDENT_BLOCKS > 1 ? 2 / SEGMENTS : WeightFormat::FITS_TWICE ? 3 : 2;

// Lane 4 * g has the sums of the lines g and g + 8. Every column of the product is the same row of x.
inline void
multiply(const Gemm& problem, int group, int row, int column, int first_step, int sharers, float (&sums)[4]) {
    const char *rows[2], *scales[2], *source = problem.x.at(row, 0);
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
        const int line = min(column + 8 * slot + lane_index() / 4, problem.outputs - 1);
        rows[slot] = problem.weights_row(group, line), scales[slot] = problem.scales_row(group, line);
    }
#pragma unroll 1
    for (int first = first_step * STEP; first < problem.inputs; first += BATCH * sharers * STEP) {
        Weights weights[BATCH][2];
        Inputs inputs[BATCH][SEGMENTS];
        auto is_inside = [&](int step) { return step == 0 || first + step * sharers * STEP < problem.inputs; };
        // A step past the row's end repeats the first, because a conditional load would wait for the one before it.
        auto base_of = [&](int step) { return first + (is_inside(step) ? step * sharers * STEP : 0); };
#pragma unroll
        for (int step = 0; step < BATCH; ++step) {
#pragma unroll
            for (int slot = 0; slot < 2; ++slot)
                weights[step][slot].load(rows[slot], scales[slot], weights_column(problem, base_of(step)));
#pragma unroll
            for (int segment = 0; segment < SEGMENTS; ++segment)
                inputs[step][segment] = load_inputs(problem, source, base_of(step), segment);
        }
#pragma unroll
        for (int step = 0; step < BATCH; ++step) {
            float own[4] = {};
#pragma unroll
            for (int slice = 0; slice < 4 * SEGMENTS; ++slice) {
                uint32 left[4];
#pragma unroll
                for (int index = 0; index < 4; ++index)
                    left[index] = weights[step][index % 2].pair<X_DTYPE>(2 * slice + index / 2);
                const auto& right = inputs[step][slice / 4].words;
                mma<X_DTYPE>(own, left, right[slice % 4 * 2], right[slice % 4 * 2 + 1]);
            }
            if (is_inside(step)) sums[0] += own[0], sums[2] += own[2];
        }
    }
}

// The group that has `row`, or -1. The whole warp calls this together.
inline int group_of(const GroupTable& groups, int row) {
    uint32 found = 0;
#pragma unroll 4
    for (int group = lane_index(); group < groups.count; group += 32) {
        if ((uint32)(row - __ldcg(groups.starts + group)) < __ldcg(groups.lengths + group)) found = group + 1;
    }
    return (int)warp_max(found) - 1;
}

// `problem.out` is [T, H], and `weights` are the routing's. A token has at most WARPS pairs.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
gemv_combine(const Gemm problem, const Matrix weights, const int* row_of_pair) {
    __shared__ float partials[WARPS][LINES], biases[WARPS][LINES], pair_weights[WARPS];
    __shared__ bool is_kept[WARPS];
    const int lane = lane_index(), warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const uint32 across = divide_up(problem.outputs, LINES), sharers = (uint32)WARPS / problem.top_k;
    const int token = blockIdx.x / across, column = blockIdx.x % across * LINES;
    const int choice = warp / sharers, sharer = warp % sharers,
              output = min(column + lane % LINES, problem.outputs - 1);
    const int row = choice < problem.top_k ? __ldcg(row_of_pair + token * problem.top_k + choice) : -1;
    const int group = group_of(problem.groups, row);
    const bool has_bias = EXTRAS && problem.bias.data && group >= 0;
    if (has_bias) prefetch(problem.bias.at(group, output));
    wait_for_earlier_kernels();

    const float weight = group >= 0 ? load_wide(weights.at(token, choice), weights.dtype) : 0;
    float sums[4] = {};
    if (group >= 0) multiply(problem, group, row, column, sharer, sharers, sums);
    if (sharer == 0 && lane < LINES)
        biases[choice][lane] = has_bias ? load_wide(problem.bias.at(group, output), problem.bias.dtype) : 0;
    if (sharer == 0 && lane == 0) is_kept[choice] = group >= 0, pair_weights[choice] = weight;
    if (lane % 4 == 0) partials[warp][lane / 4] = sums[0], partials[warp][8 + lane / 4] = sums[2];
    __syncthreads();

    if (threadIdx.x >= LINES || column + lane >= problem.outputs) return;
    char* const out = problem.out.at(token, output);
    float total = EXTRAS && problem.add ? load_wide(out, problem.out.dtype) : 0;
#pragma unroll 4
    for (int pair = 0; pair < problem.top_k; ++pair) {
        float result = 0;
#pragma unroll 1
        for (int other = 0; other < sharers; ++other) result += partials[pair * sharers + other][lane];
        result = decode<X_DTYPE>(encode_pair<X_DTYPE>(result + biases[pair][lane], 0));
        if (is_kept[pair]) total = fmaf(pair_weights[pair], result, total);
    }
    store_float(out, problem.out.dtype, total);
}
