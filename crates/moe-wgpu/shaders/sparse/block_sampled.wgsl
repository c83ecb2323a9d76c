// out = left * transpose(right) at the blocks of a pattern.

fn visit(strip: u32, quad: u32) {
    let whole = strip / (given.block / 4);
    let row = strip % (given.block / 4) * 4;
    let batch = whole / given.entries;
    let entry = whole % given.entries;
    let line = u32(lines_int(entry));
    let head = line / given.head_rows;
    let left_line = line % given.head_rows * given.block + row;
    let right_line = u32(columns_int(entry)) * given.block + 4 * quad;
    var sums = mat4x4<f32>();
    for (var input = 0u; input < given.inputs; input += 4) {
        let left = left_square(vec4(batch, head, left_line, input), vec2(left_line + 4, given.inputs));
        sums = add_product(sums, left, right_square(vec4(batch, head, right_line, input), vec2(right_line + 4, given.inputs)));
    }
    store_square(vec4(batch, entry, row, 4 * quad), 4, sums);
}
