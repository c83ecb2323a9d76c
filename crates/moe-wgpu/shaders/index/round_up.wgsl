// Rounds integers up to a multiple, wrapping.

// Both are at most 2^63.
fn remainder_of(value: Integer, divisor: Integer) -> Integer {
    if value.y == 0 && divisor.y == 0 { return Integer(value.x % divisor.x, 0); }
    var remainder = Integer();
    for (var bit = 63; bit >= 0; bit--) {
        remainder = add_integers(remainder, remainder) | Integer((value[bit / 32] >> u32(bit % 32)) & 1, 0);
        let less = add_integers(remainder, negate(divisor));
        if !is_negative(less) { remainder = less; }
    }
    return remainder;
}

fn visit(row: u32, column: u32) {
    let value = x_integer(x_at(row, column));
    let multiple = Integer(arguments.multiple_low, arguments.multiple_high);
    var added = remainder_of(select(value, negate(value), is_negative(value)), multiple);
    if !is_negative(value) && any(added != Integer()) { added = add_integers(multiple, negate(added)); }
    out_set_integer(out_at(row, column), add_integers(value, added));
}
