// The arithmetic of quantising to FP8.

const SMALLEST_SCALE = 0x00800000u;
const LARGEST_E4M3 = 448.0f;

// The bits of the largest finite magnitude.
fn largest_finite(values: vec4<f32>) -> u32 {
    let finite = select(vec4<u32>(), magnitude_bits(values), are_finite(values));
    return max(max(finite.x, finite.y), max(finite.z, finite.w));
}

// The bits of a quotient, rounded to nearest as the built-in division is not. Subnormal ones become the smallest scale.
fn scale_of(magnitude: u32, largest_code: f32) -> u32 {
    let largest = bitcast<u32>(largest_code);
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

// The built-in division may be off by more than two ulps, so it is corrected once.
fn quotients(values: vec4<f32>, divisor: f32) -> vec4<f32> {
    let rough = values / divisor;
    let corrected = rough + fma(-rough, vec4(divisor), values) / divisor;
    return select(corrected, rough, are_nan(corrected));
}

// The E4M3 codes of FP8 activations and weights. Infinity does not saturate, so that it reaches the token's output.
fn e4m3_codes(values: vec4<f32>, scale: f32) -> vec4<u32> {
    return select(vec4(0x7fu), encode_elements(quotients(values, scale), DType_F8E4M3), are_finite(values));
}
