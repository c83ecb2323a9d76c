// Groups of adjacent rows, in order and without overlap.
#pragma once
#include "common/matrix.cuh"

// With null arrays, which only the ops on `Runs` take, the rows are cut evenly.
struct GroupTable {
    const int *starts, *lengths;
    int count, rows;

    int even_start(int group) const { return min((uint32)rows, group * (((uint32)rows + count - 1) / count)); }
    int start(int group) const { return starts ? starts[group] : even_start(group); }
    int length(int group) const { return starts ? lengths[group] : even_start(group + 1) - even_start(group); }
};

// How many of `count` rising ends are at most `position`: the index of the range that it is in or before.
template <class End> int count_not_above(int count, int position, End end) {
    int low = 0;
    while (count > 0) {
        const int half = count / 2;
        if (end(low + half) <= position) low += half + 1, count -= half + 1;
        else count = half;
    }
    return low;
}
