// FP8 scales: the largest finite magnitude of each SCALE_BLOCK values, or of all, over the largest value of the FP8
// type.
// A workgroup takes up to BLOCKS blocks of a row. For the whole tensor, `out` must start at the smallest scale.

const THREADS = SCALE_BLOCK / 4;
const SMALLEST_SCALE = 0x00800000u;

// The bits of a quotient, rounded to nearest as the built-in division is not. Subnormal ones become the smallest scale.
fn scale_of(magnitude: u32) -> u32 {
    let largest = bitcast<u32>(arguments.largest);
    let divisor = (largest & 0x7fffff) | 0x800000;
    var remainder = (magnitude & 0x7fffff) | 0x800000;
    let is_less = u32(remainder < divisor);
    let exponent = i32(magnitude >> 23) - i32(largest >> 23) + 127 - i32(is_less);
    remainder <<= is_less;
    // One digit more than a mantissa has. No quotient lies halfway.
    var digits = 0u;
    for (var digit = 0; digit < 25; digit++) {
        let fits = u32(remainder >= divisor);
        digits = 2 * digits + fits;
        remainder = 2 * (remainder - fits * divisor);
    }
    return select((u32(exponent - 1) << 23) + (digits + 1) / 2, SMALLEST_SCALE, exponent < 1);
}

fn run(item: u32) {
    let blocks = divide_up(arguments.columns, 4 * THREADS);
    let row = item / divide_up(blocks, BLOCKS);
    let first = item % divide_up(blocks, BLOCKS) * BLOCKS;
    // For the whole tensor, this thread's share. Otherwise, the block that has its number.
    var magnitude = 0u;
    for (var block = first; block < min(first + BLOCKS, blocks); block++) {
        let column = clamp_quad(4 * (block * THREADS + thread), arguments.columns);
        let bits = magnitude_bits(x_quad(x_at(row, column), arguments.columns - column));
        let finite = select(vec4<u32>(), bits, bits < vec4(INFINITY_BITS));
        let own = max(max(finite.x, finite.y), max(finite.z, finite.w));
        if bool(arguments.whole_tensor) {
            magnitude = max(magnitude, own);
        } else {
            magnitude = select(magnitude, workgroup_max(own), block == first + thread);
        }
    }
    if bool(arguments.whole_tensor) {
        magnitude = workgroup_max(magnitude);
        if thread == 0 { out_raise(out_at(0, 0), scale_of(magnitude)); }
    } else if thread < min(BLOCKS, blocks - first) {
        out_put(out_at(row, first + thread), scale_of(magnitude));
    }
}
