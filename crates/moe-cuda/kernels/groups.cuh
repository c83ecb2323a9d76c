// Runs of rows, in order and without overlap.
#pragma once
#include "prelude.cuh"

// With null arrays, which only the matmuls take, one group has all the rows.
struct Groups {
    const int *starts, *lengths;
    int count, rows;
};

// How many of `count` rising ends are at most `position`: the index of the run that it is in or before.
template <class End> int count_not_above(int count, int position, End end) {
    int low = 0;
    while (count > 0) {
        const int half = count / 2;
        if (end(low + half) <= position) low += half + 1, count -= half + 1;
        else count = half;
    }
    return low;
}
