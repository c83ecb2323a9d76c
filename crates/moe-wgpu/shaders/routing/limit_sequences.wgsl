// Drops the pairs that come after an expert's first `arguments.capacity` in a sequence.

fn visit(sequence: u32, expert: u32) {
    var taken = 0u;
    for (var pair = 0u; pair < arguments.pairs; pair++) {
        if ids_fetch(ids_at(sequence, pair)) != expert { continue; }
        out_put(out_at(sequence, pair), select(~0u, expert, taken < arguments.capacity));
        taken++;
    }
}
