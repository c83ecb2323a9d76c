// out[g] = the sum of the rows of group g in `gradient`. With `pair_of_row`, a row is its pair's token, times the
// pair's weight if any. A workgroup takes one group, and LANES quads of columns.

const THREADS = 256u;

fn run(item: u32) {
    let across = divide_up(given.columns, 4 * LANES);
    let group = item / across;
    let column = 4 * (item % across * LANES + thread % LANES);
    let loaded = clamp_quad(column, given.columns);
    let end = group_start(group) + group_length(group);
    var partial = vec4<f32>();
    for (var row = group_start(group) + thread / LANES; row < end; row += SLICES) {
        var pair = row;
        var weight = 1.0;
        if pair_of_row_exists() { pair = u32(pair_of_row_int(row)); }
        if weights_exists() { weight = weights_float(weights_at(pair / given.top_k, pair % given.top_k)); }
        partial = fma(vec4(weight), gradient_quad(gradient_at(pair / given.top_k, loaded), given.columns - loaded), partial);
    }
    var sums = add_slices(partial);
    if thread >= LANES || column >= given.columns { return; }
    if bool(given.add) { sums += out_quad(out_at(group, column), given.columns - column); }
    out_set_quad(out_at(group, column), given.columns - column, sums);
}
