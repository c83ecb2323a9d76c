// A token's pairs, in order.
//
// `pairs` is the row of each pair. If `arguments.is_listed`, it holds instead the row and the choice of each kept pair,
// and then a row of -1. Without it, token t has the one row t.

struct Pair {
    // Negative if it is dropped.
    row: i32,
    choice: u32,
}

fn pair_at(token: u32, slot: u32) -> Pair {
    let position = token * arguments.top_k + slot;
    if !pairs_exists() { return Pair(i32(token), 0); }
    if bool(arguments.is_listed) { return Pair(pairs_int(2 * position), u32(pairs_int(2 * position + 1))); }
    return Pair(pairs_int(position), slot);
}

fn ends_list(pair: Pair) -> bool { return pair.row < 0 && bool(arguments.is_listed); }

fn weight_of(token: u32, pair: Pair) -> f32 {
    if weights_exists() { return weights_float(weights_at(token, pair.choice)); }
    return 1.0;
}
