// The planner, as a problem of sort/tiles.wgsl: pairs by expert.
//
// With ids or a mask, entry p is pair p. With `bins`, an entry is a position in sorted indices, and `scratch` starts
// with what first_positions.wgsl left.

// The number of entries if it is out of range, or listed before.
fn pair_of(entry: u32) -> u32 {
    if !bins_exists() { return entry; }
    let pair = choices_integer(choices_at(0, entry));
    return select(arguments.entries, pair.x, is_below(pair, arguments.entries) && ~scratch_int(min(pair.x, arguments.entries - 1)) == i32(entry));
}

// How many bins end at or before the entry.
fn bin_of(entry: u32) -> u32 {
    var low = 0u;
    var high = arguments.buckets;
    while low < high {
        let middle = (low + high) / 2;
        let end = bins_integer(bins_at(0, middle));
        if is_negative(end) || is_below(end, entry + 1) { low = middle + 1; } else { high = middle; }
    }
    return low;
}

fn bucket_of(entry: u32) -> u32 {
    if bins_exists() {
        let bin = bin_of(entry);
        return select(NO_BUCKET, bin, bin < arguments.buckets && pair_of(entry) < arguments.entries);
    }
    let id = choices_integer(choices_at(entry / arguments.top_k, entry % arguments.top_k));
    if bool(arguments.is_mask) { return select(NO_BUCKET, entry % arguments.top_k, id.x != 0); }
    return select(NO_BUCKET, id.x, is_below(id, arguments.buckets));
}

// Placing overwrites the rows that have a pair, and the pairs that are listed.
fn prepare(position: u32, step: u32) {
    for (var row = position; row < arguments.rows; row += step) { pair_of_row_set_int(row, -1); }
    for (var pair = position; pair < arguments.entries && bins_exists(); pair += step) { row_of_pair_set_int(pair, -1); }
}

fn place(entry: u32, row: i32) {
    let pair = pair_of(entry);
    if pair < arguments.entries { row_of_pair_set_int(pair, row); }
    if row >= 0 { pair_of_row_set_int(u32(row), i32(pair)); }
}
