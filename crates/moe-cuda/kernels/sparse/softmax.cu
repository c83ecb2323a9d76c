// The softmax of each row's entries, and its gradient. A part of a line is one of its BLOCK rows of elements.
//
// A thread holds HELD runs of WIDTH elements. A row that fits its team's registers is read once, and a longer one
// again for each pass.
#include "teams.cuh"

constexpr int HELD = WIDTH == 1 ? 16 : 3, RUNS_PER_ENTRY = BLOCK / WIDTH;

using Held = float[HELD][WIDTH];

// A row as a list of runs, which the team's threads take in turn.
struct Row {
    const Team& team;
    const int runs = (team.end - team.begin) * RUNS_PER_ENTRY, threads = 32 * team.warps;

    bool fits() const { return runs <= HELD * threads; }
    int run_of(int first, int slot) const { return first + slot * threads + team.warp * 32 + lane_index(); }
    int entry_of(int run) const { return team.begin + (uint32)run / RUNS_PER_ENTRY; }
    static int column_of(int run) { return (uint32)run % RUNS_PER_ENTRY * WIDTH; }
    char* address(const Stack& values, int run) const { return values.at(team.batch, entry_of(run), BLOCK > 1 ? team.part : 0, column_of(run)); }

    // Calls `body(first run)` for each filling of the registers.
    template <class Body> void for_each_round(Body body) const {
        for (int first = 0; first < runs; first += HELD * threads) body(first);
    }

    // Calls `body(slot, run)` for this thread's runs of a round.
    template <class Body> void for_each_run(int first, Body body) const {
#pragma unroll
        for (int slot = 0; slot < HELD; ++slot) {
            if (run_of(first, slot) < runs) body(slot, run_of(first, slot));
        }
    }

    // Calls `body(slot, offset)` for their elements.
    template <class Body> void for_each_element(int first, Body body) const {
        for_each_run(first, [&](int slot, int) {
#pragma unroll
            for (int offset = 0; offset < WIDTH; ++offset) body(slot, offset);
        });
    }

    // Slots past the end repeat the last run, so that no load waits behind a branch.
    template <int DTYPE> void load(Held& held, const Stack& values, int first) const {
#pragma unroll
        for (int slot = 0; slot < HELD; ++slot) {
            const auto run = Run<DTYPE, WIDTH>::load(address(values, min(run_of(first, slot), runs - 1)));
#pragma unroll
            for (int offset = 0; offset < WIDTH; ++offset) held[slot][offset] = run[offset];
        }
    }

    void store(const Stack& out, const Held& held, int first) const {
        for_each_run(first, [&](int slot, int run) { Run<OUT, WIDTH>::store(address(out, run), held[slot]); });
    }
};

inline float add(float left, float right) { return left + right; }

// FIRST is the dtype of x.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
softmax(const Stack out, const Stack x, const Index index, const Schedule schedule, const float scale, const int causal) {
    wait_for_earlier_kernels();
    for_each_part(index, schedule, [&](const Team& team) {
        const Row row{team};
        Held held;
        auto load = [&](int first) {
            row.load<FIRST>(held, x, first);
            if (!causal) return;
            const int number = (uint32)team.line % index.rows * BLOCK + team.part;
            row.for_each_run(first, [&](int slot, int run) {
                const int visible = number + 1 - (index.columns[row.entry_of(run)] * BLOCK + row.column_of(run));
#pragma unroll
                for (int offset = 0; offset < WIDTH; ++offset) held[slot][offset] = offset < visible ? held[slot][offset] : -infinity();
            });
        };
        // Starting from a finite value makes a row of -inf come out as zeros.
        float largest = -3.40282347e38f, sum = 0;
        row.for_each_round([&](int first) {
            load(first);
            row.for_each_element(first, [&](int slot, int offset) { largest = fmaxf(largest, held[slot][offset]); });
        });
        largest = team.reduce(largest, [](float left, float right) { return fmaxf(left, right); });

        auto raise = [&](int slot, int offset) { return held[slot][offset] = fast_exp((held[slot][offset] - largest) * scale); };
        row.for_each_round([&](int first) {
            if (!row.fits()) load(first);
            row.for_each_element(first, [&](int slot, int offset) { sum += raise(slot, offset); });
        });
        sum = team.reduce(sum, add);

        const float factor = sum == 0 ? 0.0f : 1.0f / sum;
        row.for_each_round([&](int first) {
            if (!row.fits()) load(first), row.for_each_element(first, raise);
            row.for_each_element(first, [&](int slot, int offset) { held[slot][offset] *= factor; });
            row.store(out, held, first);
        });
    });
}

// FIRST is the dtype of the probabilities, and SECOND that of their gradient.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
softmax_backward(const Stack out, const Stack probabilities, const Stack gradient, const Index index, const Schedule schedule, const float scale) {
    wait_for_earlier_kernels();
    for_each_part(index, schedule, [&](const Team& team) {
        const Row row{team};
        Held shares, held;
        auto load = [&](int first) { row.load<FIRST>(shares, probabilities, first), row.load<SECOND>(held, gradient, first); };
        auto weigh = [](float share, float value) { return share == 0 ? 0.0f : share * value; };
        float mean = 0;
        row.for_each_round([&](int first) {
            load(first);
            row.for_each_element(first, [&](int slot, int offset) { mean += weigh(shares[slot][offset], held[slot][offset]); });
        });
        mean = team.reduce(mean, add);

        row.for_each_round([&](int first) {
            if (!row.fits()) load(first);
            row.for_each_element(first, [&](int slot, int offset) { held[slot][offset] = scale * weigh(shares[slot][offset], held[slot][offset] - mean); });
            row.store(out, held, first);
        });
    });
}
