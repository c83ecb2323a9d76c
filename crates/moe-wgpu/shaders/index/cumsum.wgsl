// Running sums along rows, wrapping. A long row takes three steps, and needs no scratch: between them, each tile's
// total waits in the place of its last result. A row that is one tile takes the last step alone.

alias Scanned = Integer;

fn merge(left: Integer, right: Integer) -> Integer { return add_integers(left, right); }

// An exclusive sum is the inclusive one of the row moved right.
fn term(row: u32, column: u32, end: u32) -> Integer {
    if column < end && column + arguments.inclusive > 0 { return x_integer(x_at(row, column + arguments.inclusive - 1)); }
    return Integer();
}

// The host makes no more tiles than threads. The last one's total is not needed.
fn scan_totals(row: u32) {
    let at = out_at(row, (thread + 1) * arguments.tile - 1);
    var own = Integer();
    var carry = Integer();
    if thread + 1 < arguments.tiles { own = out_integer(at); }
    let before = scan(own, &carry);
    if thread + 1 < arguments.tiles { out_set_integer(at, merge(before, own)); }
}

fn run(item: u32) {
    let row = item / arguments.tiles;
    let first = item % arguments.tiles * arguments.tile;
    let end = min(first + arguments.tile, arguments.columns);
    var carry = Integer();
    if STEP == Step_ScanTotals {
        scan_totals(item);
    } else if STEP == Step_SumTiles {
        var partial = Integer();
        for (var column = first + thread; column < end; column += THREADS) { partial = merge(partial, term(row, column, end)); }
        scan(partial, &carry);
        if thread == 0 { out_set_integer(out_at(row, end - 1), carry); }
    } else {
        if first > 0 { carry = out_integer(out_at(row, first - 1)); }
        for (var base = first; base < end; base += THREADS) {
            let own = term(row, base + thread, end);
            let sum = merge(scan(own, &carry), own);
            // The next tile is reading this one's last result, which is already right.
            if base + thread < end - u32(end < arguments.columns) { out_set_integer(out_at(row, base + thread), sum); }
        }
    }
}
