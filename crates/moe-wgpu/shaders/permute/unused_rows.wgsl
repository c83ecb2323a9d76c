// Zeroing the rows of `out` for which the kernel's `is_unused(row)` holds. Each CLEAR_LANES threads look at CLEAR_ROWS
// rows.

fn clear_unused_rows(item: u32) {
    let first = (item * (THREADS / CLEAR_LANES) + thread / CLEAR_LANES) * CLEAR_ROWS;
    for (var row = first; row < min(first + CLEAR_ROWS, arguments.rows); row++) {
        if !is_unused(row) { continue; }
        for (var column = thread % CLEAR_LANES * 4; column < arguments.columns; column += CLEAR_LANES * 4) {
            out_store(out_at(row, column), arguments.columns - column, Packet());
        }
    }
}
