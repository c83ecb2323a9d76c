// Zeroing the rows of `out` for which the kernel's `is_unused(row)` holds. Each 32 threads look at 8 rows.

fn clear_unused_rows(item: u32) {
    let first = (item * (THREADS / 32) + thread / 32) * 8;
    for (var row = first; row < min(first + 8, given.rows); row++) {
        if !is_unused(row) { continue; }
        for (var column = thread % 32 * 4; column < given.columns; column += 32 * 4) {
            out_store(out_at(row, column), given.columns - column, Packet());
        }
    }
}
