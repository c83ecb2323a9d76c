// out = matrix * x for blocks: `left` is the values, and `right` the transpose of x. Longest lines go first.

fn visit(strip: u32, quad: u32) {
    let whole = strip / (given.block / 4);
    let row = strip % (given.block / 4) * 4;
    let batch = whole / given.line_count;
    let line = u32(longest_first_int(whole % given.line_count));
    let head = line / given.head_rows;
    var sums = mat4x4<f32>();
    for (var entry = u32(offsets_int(line)); entry < u32(offsets_int(line + 1)); entry++) {
        var source = entry;
        if sources_exists() { source = u32(sources_int(entry)); }
        let first = u32(columns_int(entry)) * given.block;
        for (var input = 0u; input < given.block; input += 4) {
            let left = left_square(vec4(batch, source, row, input), vec2(given.block));
            sums = add_product(sums, left, right_square(vec4(batch, head, 4 * quad, first + input), vec2(given.width, first + given.block)));
        }
    }
    store_square(vec4(batch, head, line % given.head_rows * given.block + row, 4 * quad), given.width - 4 * quad, sums);
}
