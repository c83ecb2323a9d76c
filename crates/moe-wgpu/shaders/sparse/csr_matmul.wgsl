// out = matrix * x for CSR. A workgroup takes one line and LANES quads of columns, longest lines first.

const THREADS = 128u;

fn run(item: u32) {
    let across = divide_up(arguments.width, 4 * LANES);
    let batch = item / across / arguments.line_count;
    let line = u32(longest_first_int(item / across % arguments.line_count));
    let column = 4 * (item % across * LANES + thread % LANES);
    let loaded = clamp_quad(column, arguments.width);
    let end = u32(offsets_int(line + 1));
    var partial = vec4<f32>();
    for (var entry = u32(offsets_int(line)) + thread / LANES; entry < end; entry += SLICES) {
        var source = entry;
        if sources_exists() { source = u32(sources_int(entry)); }
        let factor = values_float(values_in(vec4(batch, source, 0, 0)));
        partial = fma(vec4(factor), dense_quad(dense_in(vec4(batch, 0, u32(columns_int(entry)), loaded)), arguments.width - loaded), partial);
    }
    let sums = add_slices(partial);
    if thread < LANES && column < arguments.width { out_set_quad(out_in(vec4(batch, 0, line, column)), arguments.width - column, sums); }
}
