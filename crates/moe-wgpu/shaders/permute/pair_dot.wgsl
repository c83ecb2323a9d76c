// dots[t, k] = dot(y[row of (t, k)], x[t]), and zero for a dropped pair, though not for one that a list leaves out.
// If there is an `out`, the same pass writes the weighted gather of x to it: together, the gradients of a combine.
//
// A workgroup takes whole rows. A token has several workgroups in a row, so the cache serves all but the first.

const DEPTH = 4u;

fn is_unused(row: u32) -> bool { return pair_of_row_int(row) < 0; }

fn partial_dot(token: u32, row: u32, weight: f32) -> f32 {
    var sums = vec4<f32>();
    for (var first = 4 * thread; first < arguments.columns; first += 4 * THREADS * DEPTH) {
        var packets: array<array<Packet, 2>, DEPTH>;
        for (var slot = 0u; slot < DEPTH; slot++) {
            let column = clamp_quad(first + 4 * THREADS * slot, arguments.columns);
            packets[slot] = array(x_load(x_at(token, column), arguments.columns - column), y_load(y_at(row, column), arguments.columns - column));
        }
        for (var slot = 0u; slot < DEPTH; slot++) {
            let column = first + 4 * THREADS * slot;
            if column >= arguments.columns { continue; }
            var values = x_decode(packets[slot][0]);
            var factors = y_decode(packets[slot][1]);
            if SCALED && x_scales_exists() { values *= bitcast<f32>(x_scales_fetch(x_scales_at(token, column / SCALE_BLOCK))); }
            if SCALED && y_scales_exists() { factors *= bitcast<f32>(y_scales_fetch(y_scales_at(row, column / SCALE_BLOCK))); }
            sums = fma(values, factors, sums);
            if out_exists() { out_set_quad(out_at(row, column), arguments.columns - column, weight * values); }
        }
    }
    return sum_of(sums);
}

fn dot_pairs(token: u32, own_workgroup: u32) {
    // What follows the end of a list is stale, so there each workgroup looks at every place.
    let is_listed = bool(arguments.is_listed);
    for (var place = select(own_workgroup, 0u, is_listed); place < arguments.top_k; place += select(arguments.workgroups_per_token, 1u, is_listed)) {
        let pair = pair_at(token, place);
        if ends_list(pair) { break; }
        if place % arguments.workgroups_per_token != own_workgroup { continue; }
        var partial = 0.0;
        if pair.row >= 0 { partial = partial_dot(token, u32(pair.row), weight_of(token, pair)); }
        let sum = workgroup_sum(partial);
        if thread == 0 { dots_set_float(dots_at(token, pair.choice), sum); }
    }
}

fn run(item: u32) {
    if item < arguments.clearing_items {
        clear_unused_rows(item);
    } else {
        dot_pairs((item - arguments.clearing_items) / arguments.workgroups_per_token, (item - arguments.clearing_items) % arguments.workgroups_per_token);
    }
}
