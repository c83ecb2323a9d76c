// Sets each element of `out`, which has 32 bits or fewer.

fn visit(row: u32, column: u32) { out_set_bits(out_at(row, column), arguments.bits); }
