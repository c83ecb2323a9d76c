// With a mask, a token has many pairs and keeps few. So that no kernel has to search for them, the planner lists
// each token's kept pairs as (row, choice), in order, at the start of its own `top_k` slots. Rows of -1 fill the
// window in which a list ends.
#pragma once

constexpr int LIST_WINDOW = 16;
