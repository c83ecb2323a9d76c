// Int8 activations: `out` gets the values that the codes of `x` stand for. A thread takes one INT8_BLOCK of a row.

fn run(item: u32) {
    let blocks = divide_up(arguments.columns, INT8_BLOCK);
    let own = item * THREADS + thread;
    let row = own / blocks;
    if row >= arguments.rows { return; }
    let first = own % blocks * INT8_BLOCK;
    let end = min(first + INT8_BLOCK, arguments.columns);
    // Magnitudes have the order of their bits, with NaN last.
    var largest = 0u;
    for (var column = first; column < end; column += 4) {
        let bits = magnitude_bits(x_quad(x_at(row, column), end - column));
        largest = max(largest, max(max(bits.x, bits.y), max(bits.z, bits.w)));
    }
    let scale = bitcast<f32>(scale_of(largest, 127.0f));
    for (var column = first; column < end; column += 4) {
        let codes = round(quotients(x_quad(x_at(row, column), end - column), scale));
        out_set_quad(out_at(row, column), end - column, select(nans(), codes * scale, largest < INFINITY_BITS));
    }
}
