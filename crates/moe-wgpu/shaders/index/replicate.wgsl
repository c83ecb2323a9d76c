// Repeats each value of `x` over its group's columns. Those in no group are zero.

fn visit(row: u32, column: u32) {
    let group = group_of(column);
    var value = Integer();
    if group < arguments.groups { value = x_integer(x_at(row, group)); }
    out_set_integer(out_at(row, column), value);
}
