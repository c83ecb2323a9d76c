// For each pair, the complement of the first position that lists it. `out` starts at zero.

fn visit(row: u32, position: u32) {
    let pair = indices_integer(indices_at(0, position));
    if is_below(pair, arguments.count) { out_raise(out_at(0, pair.x), ~position); }
}
