// out[i] = x[indices[i]], or zero for -1, with both matrices in row-major order.

fn visit(row: u32, column: u32) {
    let index = indices_int(row * arguments.across + column);
    var value = Integer();
    if index >= 0 { value = x_integer(x_at(u32(index) / arguments.x_columns, u32(index) % arguments.x_columns)); }
    out_set_integer(out_at(row, column), value);
}
