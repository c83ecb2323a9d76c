// out[r, j] = x[r, order[g, j]] for each row r of each group g. With `pair_of_row`, a row of x is its pair's token. A
// thread writes a quad.

fn visit(row: u32, quad: u32) {
    let group = group_of(row);
    if group == arguments.groups { return; }
    var source = row;
    if pair_of_row_exists() { source = u32(pair_of_row_int(row)) / arguments.top_k; }
    let count = arguments.columns - 4 * quad;
    let at = x_at(source, 0) + order_load(order_at(group, 4 * quad), count) * x_step();
    var values = x_decode(Packet(x_bits(at.x), x_bits(at.y), x_bits(at.z), x_bits(at.w)));
    if bool(arguments.add) { values += out_quad(out_at(row, 4 * quad), count); }
    out_set_quad(out_at(row, 4 * quad), count, values);
}
