// Repacked experts on one token, or on so few that they seldom share an expert. Each pair reads its expert for itself.
//
// A warp's fragments are the same for mma.sync as for wgmma, so weights go from memory straight into registers. A block
// takes a strip, the 16 rows of a panel that are one warp's, and its warps share out the inputs.
//
// The host sets ELEMENT, WARPS, and CHUNK_STEPS, the steps that a warp has in flight at once. With COMBINES this is the
// second projection: a block adds up all of a token's pairs, in a fixed order, and the experts' results never reach
// memory.
#include "gemm/epilogue.cuh"
#include "gemm/variant.cuh"
#include "repacked/scaled_sums.cuh"

constexpr int THREADS = 32 * WARPS, STRIP_ROWS = 16, PANELS = Gemm::OPERANDS;
using Layout = WeightFormat::Layout;
using Fragments = RepackedFragments<WeightFormat::Recipe, ELEMENT, PANELS>;
constexpr int RESIDENT_WARPS = 24;

// The group that has `row`. A whole warp calls this.
inline int group_of(const GroupTable& groups, int row) {
    int owner = 0;
#pragma unroll 4
    for (int first = 0; first < groups.count; first += 32) {
        const int group = min(first + lane_index(), groups.count - 1);
        if ((uint32)(row - groups.starts[group]) < (uint32)groups.lengths[group]) owner = group;
    }
    return warp_max(owner);
}

template <class Recipe>
void add_step(float (&accumulators)[PANELS][4], RepackedFragments<Recipe, ELEMENT, PANELS>& weights,
              StepInputs (&inputs)[1]) {
    if constexpr (CAN_SCALE_SUMS<Recipe, ELEMENT>)
        ScaledSums<Recipe, PANELS>{}.add_step(accumulators, weights, true, inputs);
    else {
#pragma unroll
        for (int index = 0; index < SLICES * PANELS; ++index) {
            const int slice = index / PANELS, panel = index % PANELS;
            if (panel == 0) weights.prepare(slice, true);
            uint32 left[4];
            weights.decode_slice(left, panel, slice);
            mma<ELEMENT>(accumulators[panel], left, inputs[0].at(slice, 0), inputs[0].at(slice, 1));
        }
    }
}

// Steps past a row's end load its last one again, and are not multiplied.
struct Chunk {
    Fragments weights[CHUNK_STEPS];
    // A step's inputs, a pair in each lane.
    uint32 inputs[CHUNK_STEPS];
    int first_step, steps;

    Chunk(const Gemm& problem, int group, int strip, int index)
        : first_step(index * CHUNK_STEPS), steps((uint32)problem.inputs / PANEL_STEP) {
        const char* panel = problem.weights_row(group, strip * STRIP_ROWS);
        const int64 to_up = problem.outputs * problem.weights.row_stride;
        const uint32 thread = (uint32)strip % 4 * 32 + lane_index();
#pragma unroll
        for (int step = 0; step < CHUNK_STEPS; ++step) {
            const uint32 own = min(first_step + step, steps - 1);
            if (step % Layout::HEADER_STEPS == 0)
                weights[step].load_header(panel + Layout::header_offset(own), to_up, thread);
            weights[step].load(panel + Layout::step_offset(own), to_up, thread);
        }
    }

    void load_inputs(const char* row) {
#pragma unroll
        for (int step = 0; step < CHUNK_STEPS; ++step) {
            inputs[step] = __ldcg((const uint32*)row + min(first_step + step, steps - 1) * 32 + lane_index());
        }
    }

    // Adds `weight` times the products of the thread's two rows in each panel. Every column of an mma is the token.
    void add_to(float2 (&sums)[PANELS], float weight) {
        float accumulators[PANELS][4] = {};
#pragma unroll
        for (int step = 0; step < CHUNK_STEPS; ++step) {
            if (step > 0 && first_step + step >= steps) break;
            weights[step].header = weights[step - step % Layout::HEADER_STEPS].header;
            StepInputs right[1];
#pragma unroll
            for (int index = 0; index < 2 * SLICES; ++index)
                right[0].at(index / 2, index % 2) = __shfl_sync(ALL_LANES, inputs[step], 4 * index + lane_index() % 4);
            add_step(accumulators, weights[step], right);
        }
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
            sums[panel].x += weight * (accumulators[panel][0] * Fragments::RESTORE);
            sums[panel].y += weight * (accumulators[panel][2] * Fragments::RESTORE);
        }
    }
};

// Adds `weight` times the bias of a thread's rows.
inline void add_bias(float2 (&sums)[PANELS], const Gemm& problem, int group, int strip, float weight) {
#pragma unroll
    for (int panel = 0; panel < PANELS && problem.bias.data; ++panel) {
        const int row = panel * problem.outputs + strip * STRIP_ROWS + lane_index() / 4 * 2;
        sums[panel].x += weight * load_wide_unconditionally(problem.bias.at(group, row), problem.bias.dtype);
        sums[panel].y += weight * load_wide_unconditionally(problem.bias.at(group, row + 1), problem.bias.dtype);
    }
}

// Adds the warps' sums in a fixed order, and stores them in `row` of the output.
inline void finish(const Gemm& problem, const float2 (&sums)[PANELS], int row, int strip) {
    __shared__ float2 partials[WARPS][PANELS][8];
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
        if (lane_index() % 4 == 0) partials[threadIdx.x / 32][panel][lane_index() / 4] = sums[panel];
    }
    __syncthreads();
    if (threadIdx.x >= 8) return;
    float2 totals[PANELS] = {};
#pragma unroll
    for (int index = 0; index < WARPS * PANELS; ++index) {
        const float2 partial = partials[index / PANELS][index % PANELS][threadIdx.x];
        totals[index % PANELS].x += partial.x, totals[index % PANELS].y += partial.y;
    }
    const int column = strip * STRIP_ROWS + 2 * threadIdx.x;
    if (COMBINES && problem.add) {
        totals[0].x += load_wide(problem.out.at(row, column), problem.out.dtype);
        totals[0].y += load_wide(problem.out.at(row, column + 1), problem.out.dtype);
    }
    Tile tile;
    tile.group = 0, tile.end = row + 1;
    store_directly<true>(problem, tile, [&](auto body) {
        body(row, column, Output{totals[0].x, totals[GATED].x}, Output{totals[0].y, totals[GATED].y});
    });
}

// There is a block for each strip of each pair, or with COMBINES of each token.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_WARPS / WARPS)
few_tokens(const Gemm problem, const int* row_of_pair, const Matrix routing_weights) {
    const int strips = (uint32)problem.outputs / STRIP_ROWS, strip = blockIdx.x % strips, owner = blockIdx.x / strips;
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0),
              chunks = divide_up(problem.inputs, CHUNK_STEPS * PANEL_STEP);
    float2 sums[PANELS] = {};
    if constexpr (COMBINES) {
        // The first projection lets this kernel start only after its own wait, when the routing is complete. So only
        // the inputs must wait for it, and the weights are on their way by then.
        for (uint32 item = warp; item < problem.top_k * chunks; item += WARPS) {
            const int choice = item % problem.top_k, index = item / problem.top_k,
                      row = row_of_pair[owner * problem.top_k + choice];
            const int group = group_of(problem.groups, row);
            if (row < 0) continue;
            Chunk chunk(problem, group, strip, index);
            const float weight = load_wide_unconditionally(routing_weights.at(owner, choice), routing_weights.dtype);
            if (index == 0) add_bias(sums, problem, group, strip, weight);
            wait_for_earlier_kernels();
            chunk.load_inputs(problem.x.at(row, 0));
            chunk.add_to(sums, weight);
        }
        wait_for_earlier_kernels();
        finish(problem, sums, owner, strip);
    } else {
        wait_for_earlier_kernels();
        const int row = row_of_pair[owner], group = group_of(problem.groups, row);
        if (row < 0) return;
        for (int index = warp; index < chunks; index += WARPS) {
            Chunk chunk(problem, group, strip, index);
            chunk.load_inputs(problem.x.at((uint32)owner / problem.top_k, 0));
            if (index == 0) add_bias(sums, problem, group, strip, 1);
            chunk.add_to(sums, 1);
        }
        finish(problem, sums, row, strip);
    }
}
