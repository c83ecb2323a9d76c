// The items of work of fused attention. An item is a line of the pattern, or one part of a long line.
#pragma once
#include "sparse/attention/problem.cuh"

// A line here is a row of blocks of the own heads: own head * rows + row. It has a *copy* for each matrix of the batch,
// and if all heads share one layout, for each own head too.
struct AttentionSchedule {
    // The lines, in the order in which they start. The first `leading_lines` start in every copy before any other
    // does. Of those, the first `long_lines` are each cut into `parts`, whose results the merge kernel joins.
    const int* order;
    // Zero before and after each launch of a persistent kernel, whose blocks claim items from it.
    uint32* counter;
    uint32 lines, leading_lines, long_lines, parts, copies;
    // This many copies, a divisor of all, go through the other lines together. With few, L2 can hold what they stream.
    uint32 copies_together;

    uint32 long_items() const { return long_lines * copies * parts; }
    uint32 items() const { return long_items() + (lines - long_lines) * copies; }
};

// Which rows an item owns.
struct Place {
    int batch, head, row;
    // Where its results go among the partial ones, or -1 if it is a whole line.
    int slot;
};

// What an item streams from one head. In the transposed passes, it has a task for each head of its group.
struct __align__(16) Task {
    Place place;
    int streamed_head;
    // Entries, without those that the causal rule hides whole.
    int begin, end;
    // Whether the causal rule hides part of one. That is the last, or in the transposed passes the first.
    int has_diagonal;
};

inline int tasks_of_item(const Attention& problem) { return IS_TRANSPOSED ? problem.group : 1; }

inline Place place_of(const Attention& problem, const Index& index, const AttentionSchedule& schedule, uint32 item) {
    const bool is_long = item < schedule.long_items();
    uint32 rank, copy;
    // The item's number if no line were cut.
    const uint32 whole =
        is_long ? item / schedule.parts : item - schedule.long_items() + schedule.long_lines * schedule.copies;
    if (whole < schedule.leading_lines * schedule.copies) {
        rank = whole / schedule.copies, copy = whole % schedule.copies;
    } else {
        const uint32 rest = whole - schedule.leading_lines * schedule.copies, together = schedule.copies_together;
        const uint32 turn = rest / together, other_lines = schedule.lines - schedule.leading_lines;
        rank = schedule.leading_lines + turn % other_lines, copy = turn / other_lines * together + rest % together;
    }
    const uint32 line = schedule.order[rank], sharing_heads = index.heads == 1 ? problem.own_heads() : 1;
    return {(int)(copy / sharing_heads), (int)(copy % sharing_heads + line / index.rows), (int)(line % index.rows),
            is_long ? (int)item : -1};
}

// The first of some entries whose column is `bound` or more, or else `end`.
inline int first_entry_from(const Index& index, int begin, int end, int bound) {
    while (begin < end) {
        const int middle = begin + (end - begin) / 2;
        if (index.columns[middle] < bound) begin = middle + 1;
        else end = middle;
    }
    return begin;
}

// Leaves out the entries that the causal rule hides whole. Most causal patterns have none, and need only one load.
inline void apply_causal_rule(const Index& index, Task& task) {
    const int row = task.place.row;
    auto nearest_column = [&] { return index.columns[IS_TRANSPOSED ? task.begin : task.end - 1]; };
    int column = nearest_column();
    if (IS_TRANSPOSED ? column < row : column > row) {
        if (IS_TRANSPOSED) task.begin = first_entry_from(index, task.begin, task.end, row);
        else task.end = first_entry_from(index, task.begin, task.end, row + 1);
        if (task.begin == task.end) return;
        column = nearest_column();
    }
    task.has_diagonal = column == row;
}

// `member` counts the item's tasks.
inline Task
task_of(const Attention& problem, const Index& index, const AttentionSchedule& schedule, Place place, int member) {
    const int query_head = IS_TRANSPOSED ? place.head * problem.group + member : place.head;
    const int line = (index.heads == 1 ? 0 : query_head) * index.rows + place.row;
    Task task{place, IS_TRANSPOSED ? query_head : query_head / problem.group, index.offsets[line],
              index.offsets[line + 1], false};
    if (problem.causal && task.begin < task.end) apply_causal_rule(index, task);
    if (place.slot >= 0) {
        const uint32 length = task.end - task.begin, part = place.slot % schedule.parts;
        const uint32 share = length / schedule.parts, longer_parts = length % schedule.parts;
        const int begin = task.begin + part * share + min(part, longer_parts);
        const int end = begin + share + (part < longer_parts);
        task.has_diagonal &= begin < end && (IS_TRANSPOSED ? begin == task.begin : end == task.end);
        task.begin = begin, task.end = end;
    }
    return task;
}

// Where the forward pass leaves that of row `row` of the block.
inline float* log_sum_exp_at(const Attention& problem, const Place& place, int row) {
    if (place.slot >= 0) return problem.partial_log_sum_exp + (int64)place.slot * BLOCK + row;
    return problem.log_sum_exp + problem.query_index(place.batch, place.head, place.row * BLOCK + row);
}

inline void store_statistics(const Attention& problem, const Place& place, int row, RowStatistics statistics) {
    const int64 at = problem.query_index(place.batch, place.head, place.row * BLOCK + row);
    problem.statistics[KEY_SIDE][at] = statistics.normalizer;
    problem.statistics[VALUE_SIDE][at] = statistics.mean_gradient;
}
