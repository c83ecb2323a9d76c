// Counts the rounds of a loop, to find a driver that ends long ones early.

fn visit(row: u32, column: u32) {
    for (var lap = 0u; lap < given.rounds; lap++) { out_add(out_at(0, 0), 1); }
}
