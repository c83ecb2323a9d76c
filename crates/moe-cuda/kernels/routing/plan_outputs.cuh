// Where a kernel that chooses experts writes the plan of its choices.
#pragma once

struct PlanOutputs {
    int *row_of_pair, *pair_of_row, *starts, *lengths, *counts;
};
