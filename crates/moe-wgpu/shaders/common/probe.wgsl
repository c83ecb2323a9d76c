// Finds a driver that ends long loops early, or whose f16 built-ins are not exact: each of `x` is packed and unpacked.

fn visit(row: u32, column: u32) {
    for (var lap = 0u; lap < arguments.rounds && column == 0; lap++) { out_add(out_at(0, 0), 1); }
    let word = pack2x16float(vec2(x_float(x_at(0, column))));
    // Through a value that the compiler cannot know, so that it leaves both steps in.
    out_put(out_at(0, 1 + column), bitcast<u32>(unpack2x16float(word ^ arguments.zero).x));
}
