// Fused attention on plain cores, a row at a time: for CSR, and for blocks whose tiles do not fit in shared memory.
//
// A warp takes one row of an item. Its lanes form teams, each of which takes streamed rows of its own, and the teams'
// sums are joined at the end. The warps of a block have adjacent rows, so with blocks they share their loads through
// L1.
#include "sparse/attention/rows.cuh"

constexpr int THREADS = 128;
constexpr int TEAM_LANES = WIDTH == 64 ? 8 : WIDTH == 256 ? 32 : WIDTH == 128 || ELEMENT == F32 || !ALIGNED ? 16 : 8;
constexpr int TEAMS = 32 / TEAM_LANES, LANE_COLUMNS = WIDTH / TEAM_LANES;
// A team loads this many streamed rows before it uses the first.
constexpr int ROWS_IN_FLIGHT = LANE_COLUMNS > 12 ? 1 : IS_FORWARD ? 4 : 2;

// A lane's columns of a row, with zeros past its end.
struct Row {
    static constexpr int RUN = ALIGNED ? CHUNK : 1;
    static_assert(LANE_COLUMNS % RUN == 0);
    float values[LANE_COLUMNS] = {};

    static int column_of(int index) { return (index / RUN * TEAM_LANES + lane_index() % TEAM_LANES) * RUN; }

    static Row load(const Stack& stack, int batch, int head, int row, int width) {
        const char* from = stack.at(batch, head, row, 0);
        Row loaded;
#pragma unroll
        for (int first = 0; first < LANE_COLUMNS; first += RUN) {
            const auto run = load_run<RUN>(stack, from, column_of(first), width);
#pragma unroll
            for (int offset = 0; offset < RUN; ++offset) loaded.values[first + offset] = run[offset];
        }
        return loaded;
    }

    float dot(const Row& other) const {
        float sum = 0;
#pragma unroll
        for (int index = 0; index < LANE_COLUMNS; ++index) sum = fmaf(values[index], other.values[index], sum);
        return warp_sum<TEAM_LANES>(sum);
    }

    void add(float weight, const Row& other) {
#pragma unroll
        for (int index = 0; index < LANE_COLUMNS; ++index) values[index] += weight * other.values[index];
    }

    void scale(float factor) {
#pragma unroll
        for (float& value : values) value *= factor;
    }
};

inline float sum_over_teams(float value) {
    for (int offset = TEAM_LANES; offset < 32; offset *= 2) value += __shfl_xor_sync(ALL_LANES, value, offset);
    return value;
}

// Stores the teams' total, times `factor`, as row `row` of the block.
template <int SIDE> void store_total(const Attention& problem, const Place& place, int row, Row sums, float factor) {
#pragma unroll
    for (float& value : sums.values) value = sum_over_teams(value) * factor;
    if (lane_index() >= TEAM_LANES) return;
    const ResultRow<SIDE> result{problem, place, row};
#pragma unroll
    for (int first = 0; first < LANE_COLUMNS; first += Row::RUN) {
        result.template store<Row::RUN>(Row::column_of(first), &sums.values[first]);
    }
}

// A streamed row. Past the task's end a team repeats the last one, which is then not `is_real`.
struct Streamed {
    Row sides[2];
    int row;
    bool is_real;
};
using Batch = Streamed[ROWS_IN_FLIGHT];

// Calls `body` with batches of the rows that row `row` of the block sees. It never loads any other.
template <class Body> void stream(const Attention& problem, const Index& index, const Task& task, int row, Body body) {
    // These count the rows of the task's entries.
    const int first = IS_TRANSPOSED && task.has_diagonal ? row : 0;
    const int end = (task.end - task.begin) * BLOCK - (!IS_TRANSPOSED && task.has_diagonal ? BLOCK - 1 - row : 0);
    for (int start = first; start < end; start += 32) {
        const int own = min(start + lane_index(), end - 1);
        const int own_row = index.columns[task.begin + own / BLOCK] * BLOCK + own % BLOCK;
#pragma unroll 1
        for (int taken = 0; taken < min(end - start, 32); taken += TEAMS * ROWS_IN_FLIGHT) {
            Batch batch;
#pragma unroll
            for (int turn = 0; turn < ROWS_IN_FLIGHT; ++turn) {
                const int lane = taken + turn * TEAMS + lane_index() / TEAM_LANES;
                batch[turn].row = __shfl_sync(ALL_LANES, own_row, lane);
                batch[turn].is_real = start + lane < end;
#pragma unroll
                for (int side = 0; side < 2; ++side) {
                    batch[turn].sides[side] = Row::load(problem.streamed[side], task.place.batch, task.streamed_head,
                                                        batch[turn].row, problem.widths[side]);
                }
            }
            body(batch);
        }
    }
}

inline void run_forward(const Attention& problem, const Index& index, const Task& task, int row, const Row& query) {
    float maximum = LOWEST, total = 0;
    Row sums;
    auto move_maximum = [&](float larger) {
        const float correction = power_of_two(maximum - larger);
        sums.scale(correction), total *= correction, maximum = larger;
    };
    stream(problem, index, task, row, [&](const Batch& batch) {
        float scores[ROWS_IN_FLIGHT], largest = maximum;
#pragma unroll
        for (int turn = 0; turn < ROWS_IN_FLIGHT; ++turn) {
            scores[turn] = __fmul_rn(query.dot(batch[turn].sides[KEY_SIDE]), problem.scale * LOG2_E);
            largest = fmaxf(largest, scores[turn]);
        }
        move_maximum(largest);
#pragma unroll
        for (int turn = 0; turn < ROWS_IN_FLIGHT; ++turn) {
            const float weight = power_of_two(scores[turn] - maximum);
            if (batch[turn].is_real) total += weight, sums.add(weight, batch[turn].sides[VALUE_SIDE]);
        }
    });
    float largest = maximum;
    for (int offset = TEAM_LANES; offset < 32; offset *= 2) {
        largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, offset));
    }
    move_maximum(largest);
    total = sum_over_teams(total);
    if (lane_index() == 0) *log_sum_exp_at(problem, task.place, row) = log_sum_exp_of(maximum, total);
    store_total<VALUE_SIDE>(problem, task.place, row, sums, reciprocal_of_sum(total));
}

// Adds a task's share to the sums of each side. `statistics_of` gives those of the query of a streamed row's pair.
template <class Statistics>
void add_gradients(const Attention& problem, const Index& index, const Task& task, int row, const Row (&own)[2],
                   Row (&sums)[2], Statistics statistics_of) {
    stream(problem, index, task, row, [&](const Batch& batch) {
#pragma unroll
        for (const Streamed& other : batch) {
            const RowStatistics query = statistics_of(other.row);
            const float score = __fmul_rn(own[KEY_SIDE].dot(other.sides[KEY_SIDE]), problem.scale * LOG2_E);
            const float probability = power_of_two(score - query.normalizer);
            const float gradient = probability * (own[VALUE_SIDE].dot(other.sides[VALUE_SIDE]) - query.mean_gradient);
            if (other.is_real && has_result(KEY_SIDE)) sums[KEY_SIDE].add(gradient, other.sides[KEY_SIDE]);
            if (other.is_real && has_result(VALUE_SIDE)) sums[VALUE_SIDE].add(probability, other.sides[VALUE_SIDE]);
        }
    });
}

extern "C" __global__ void __launch_bounds__(THREADS)
attention_simt_rows(const __grid_constant__ Attention problem, const __grid_constant__ Index index,
                    const __grid_constant__ AttentionSchedule schedule) {
    wait_for_earlier_kernels();
    if (warp_in_grid() / BLOCK >= schedule.items()) return;
    const Place place = place_of(problem, index, schedule, warp_in_grid() / BLOCK);
    const int row = warp_in_grid() % BLOCK, token = place.row * BLOCK + row;
    auto load_own = [&](const Stack& stack, int side) {
        return Row::load(stack, place.batch, place.head, token, problem.widths[side]);
    };
    Row own[2], sums[2];
#pragma unroll
    for (int side = 0; side < OWN_SIDES; ++side) own[side] = load_own(problem.own[side], side);

    if constexpr (IS_FORWARD) {
        run_forward(problem, index, task_of(problem, index, schedule, place, 0), row, own[KEY_SIDE]);
        return;
    } else if constexpr (IS_TRANSPOSED) {
        for (int member = 0; member < problem.group; ++member) {
            const Task task = task_of(problem, index, schedule, place, member);
            add_gradients(problem, index, task, row, own, sums, [&](int query) {
                const int64 at = problem.query_index(place.batch, task.streamed_head, query);
                return RowStatistics{problem.statistics[KEY_SIDE][at], problem.statistics[VALUE_SIDE][at]};
            });
        }
    } else {
        const float log_sum_exp = problem.log_sum_exp[problem.query_index(place.batch, place.head, token)];
        const RowStatistics statistics{RowStatistics::normalizer_of(log_sum_exp),
                                       own[VALUE_SIDE].dot(load_own(problem.out, VALUE_SIDE))};
        if (lane_index() == 0) store_statistics(problem, place, row, statistics);
        const Task task = task_of(problem, index, schedule, place, 0);
        add_gradients(problem, index, task, row, own, sums, [&](int) { return statistics; });
    }
    if (has_result(KEY_SIDE)) store_total<KEY_SIDE>(problem, place, row, sums[KEY_SIDE], problem.scale);
    if (has_result(VALUE_SIDE)) store_total<VALUE_SIDE>(problem, place, row, sums[VALUE_SIDE], 1);
}
