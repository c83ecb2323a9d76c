// Finds a driver that ends long loops early, or that flushes the subnormals of f16.

fn visit(row: u32, column: u32) {
    for (var lap = 0u; lap < given.rounds; lap++) { out_add(out_at(0, 0), 1); }
    out_put(out_at(0, 1), bitcast<u32>(unpack2x16float(given.smallest).x));
}
