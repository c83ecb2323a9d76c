// out = matrix * x for CSR. FIRST is the dtype of the values, and SECOND that of x.
//
// A part of a line is SPAN lanes of WIDTH columns each, so a warp takes 32 / SPAN entries side by side. The warps of a
// multiprocessor move through the rows of x at about one pace, and find most of them in L1.
#include "sparse/teams.cuh"

// Rows of x whose loads are in flight together in a lane.
constexpr int BATCH = 8;
constexpr int GROUPS = 32 / SPAN, HELD = divide_up(BATCH * GROUPS, 32), WINDOW = 32 * HELD;

// Entries in a warp's registers. Those past the line's end repeat its last.
struct Window {
    int rows[HELD];
    Vector<FIRST> factors[HELD];

    void load(const Index& index, const Stack& values, const int* sources, const Team& team, int first) {
#pragma unroll
        for (int held = 0; held < HELD; ++held) {
            const int entry = min(first + held * 32 + lane_index(), team.end - 1);
            rows[held] = index.columns[entry];
            factors[held] = Vector<FIRST>::load(values.at(team.batch, sources ? sources[entry] : entry, 0, 0));
        }
    }

    // Adds the first `count` entries' terms, or all.
    void add_to(float (&accumulators)[WIDTH], const char* x, int64 stride, int count) const {
#pragma unroll
        for (int first = 0; first < WINDOW; first += BATCH * GROUPS) {
            if (first >= count) break;
            Vector<SECOND, WIDTH> vectors[BATCH];
#pragma unroll
            for (int step = 0; step < BATCH; ++step) {
                const int base = first + step * GROUPS;
                const uint32 row = __shfl_sync(ALL_LANES, rows[base / 32], base % 32 + lane_index() / SPAN);
                vectors[step] = Vector<SECOND, WIDTH>::load(x + row * stride);
            }
#pragma unroll
            for (int step = 0; step < BATCH; ++step) {
                const int base = first + step * GROUPS;
                const float factor = __shfl_sync(ALL_LANES, factors[base / 32][0], base % 32 + lane_index() / SPAN);
                const bool counts = base + lane_index() / SPAN < count;
#pragma unroll
                for (int column = 0; column < WIDTH; ++column) {
                    accumulators[column] =
                        counts ? fmaf(factor, vectors[step][column], accumulators[column]) : accumulators[column];
                }
            }
        }
    }
};

// Leaves the team's totals in the first SPAN lanes of its first warp.
inline void add_up(float (&accumulators)[WIDTH], const Team& team) {
#pragma unroll
    for (float& sum : accumulators) {
#pragma unroll
        for (int offset = SPAN; offset < 32; offset *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, offset);
    }
    if (team.warps == 1) return;
    __shared__ float partial[WARPS][WIDTH][32];
#pragma unroll
    for (int column = 0; column < WIDTH; ++column) partial[team.warp][column][lane_index()] = accumulators[column];
    __syncthreads();
    for (int other = 1; other < WARPS && team.warp == 0; ++other) {
#pragma unroll
        for (int column = 0; column < WIDTH; ++column) accumulators[column] += partial[other][column][lane_index()];
    }
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, SPAN >= 8 ? 4 : 2)
csr_matmul(const Stack out, const Stack values, const Stack x, const Index index, const Schedule schedule,
           const int* sources, const int width) {
    wait_for_earlier_kernels();
    for_each_part(index, schedule, [&](const Team& team) {
        const int column = (team.part * SPAN + lane_index() % SPAN) * WIDTH, stride = team.warps * WINDOW;
        const char* own = x.at(team.batch, 0, 0, min(column, width - WIDTH));
        float accumulators[WIDTH] = {};
        int first = team.begin + team.warp * WINDOW;
        Window next;
        if (first < team.end) next.load(index, values, sources, team, first);
        for (; first < team.end; first += stride) {
            const Window window = next;
            next.load(index, values, sources, team, first + stride);
            window.add_to(accumulators, own, x.strides[2], team.end - first);
        }
        add_up(accumulators, team);

        if (team.warp > 0 || lane_index() >= SPAN || column >= width) return;
        char* to = out.at(team.batch, 0, team.line, column);
        if (out.aligned) return Vector<OUT, WIDTH>::store(to, accumulators);
#pragma unroll
        for (int offset = 0; offset < WIDTH; ++offset) {
            Vector<OUT>::store(to + offset * out.strides[3], accumulators + offset);
        }
    });
}
