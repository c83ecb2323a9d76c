// out = left * transpose(right) at the blocks of a pattern.

fn visit(strip: u32, quad: u32) {
    let whole = strip / (arguments.block / 4);
    let row = strip % (arguments.block / 4) * 4;
    let batch = whole / arguments.entries;
    let entry = whole % arguments.entries;
    let line = u32(lines_int(entry));
    let head = line / arguments.head_rows;
    let left_line = line % arguments.head_rows * arguments.block + row;
    let right_line = u32(columns_int(entry)) * arguments.block + 4 * quad;
    var accumulators = mat4x4<f32>();
    for (var input = 0u; input < arguments.inputs; input += 4) {
        let left = left_fragment(vec4(batch, head, left_line, input), vec2(left_line + 4, arguments.inputs));
        accumulators = add_product(accumulators, left, right_fragment(vec4(batch, head, right_line, input), vec2(right_line + 4, arguments.inputs)));
    }
    store_fragment(vec4(batch, entry, row, 4 * quad), 4, accumulators);
}
