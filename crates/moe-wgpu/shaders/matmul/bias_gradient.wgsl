// out[g] = the sum of the rows of group g in `gradient`. With `pair_of_row`, a row is its pair's token, times the
// pair's weight if any. A workgroup takes one group, and LANES quads of columns.

fn run(item: u32) {
    let across = divide_up(arguments.columns, 4 * LANES);
    let group = item / across;
    let column = 4 * (item % across * LANES + thread % LANES);
    let loaded = clamp_quad(column, arguments.columns);
    let end = group_start(group) + group_length(group);
    var partial = vec4<f32>();
    for (var row = group_start(group) + thread / LANES; row < end; row += SLICES) {
        var pair = row;
        var weight = 1.0;
        if pair_of_row_exists() { pair = u32(pair_of_row_int(row)); }
        if weights_exists() { weight = weights_float(weights_at(pair / arguments.top_k, pair % arguments.top_k)); }
        partial = fma(vec4(weight), gradient_quad(gradient_at(pair / arguments.top_k, loaded), arguments.columns - loaded), partial);
    }
    var sums = add_slices(partial);
    if thread >= LANES || column >= arguments.columns { return; }
    if bool(arguments.add) { sums += out_quad(out_at(group, column), arguments.columns - column); }
    out_set_quad(out_at(group, column), arguments.columns - column, sums);
}
