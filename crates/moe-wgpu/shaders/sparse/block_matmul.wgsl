// out = matrix * x for blocks: `left` is the values, and `right` the transpose of x. Longest lines go first.

fn visit(strip: u32, quad: u32) {
    let whole = strip / (arguments.block / 4);
    let row = strip % (arguments.block / 4) * 4;
    let batch = whole / arguments.line_count;
    let line = u32(longest_first_int(whole % arguments.line_count));
    let head = line / arguments.head_rows;
    var accumulators = mat4x4<f32>();
    for (var entry = u32(offsets_int(line)); entry < u32(offsets_int(line + 1)); entry++) {
        var source = entry;
        if sources_exists() { source = u32(sources_int(entry)); }
        let first = u32(columns_int(entry)) * arguments.block;
        for (var input = 0u; input < arguments.block; input += 4) {
            let left = left_fragment(vec4(batch, source, row, input), vec2(arguments.block));
            accumulators = add_product(accumulators, left, right_fragment(vec4(batch, head, 4 * quad, first + input), vec2(arguments.width, first + arguments.block)));
        }
    }
    store_fragment(vec4(batch, head, line % arguments.head_rows * arguments.block + row, 4 * quad), arguments.width - 4 * quad, accumulators);
}
