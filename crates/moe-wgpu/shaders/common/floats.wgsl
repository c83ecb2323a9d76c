// Infinities and NaN, the order of floats, and the exponential.

// WGSL lets a compiler assume that no float is infinite or NaN, so those are found by their bits. `min`, `max`, `clamp`
// and comparisons may all lose a NaN.
const INFINITY_BITS = 0x7f800000u;
const MINUS_INFINITY_BITS = 0xff800000u;
const NAN_BITS = 0x7fc00000u;

fn magnitude_bits(values: vec4<f32>) -> vec4<u32> { return bitcast<vec4<u32>>(values) & vec4(0x7fffffffu); }
fn are_nan(values: vec4<f32>) -> vec4<bool> { return magnitude_bits(values) > vec4(INFINITY_BITS); }
fn are_finite(values: vec4<f32>) -> vec4<bool> { return magnitude_bits(values) < vec4(INFINITY_BITS); }
fn is_nan(value: f32) -> bool { return are_nan(vec4(value)).x; }

// A constant expression may not be infinite or NaN, but the result of a call may.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn nans() -> vec4<f32> { return vec4(from_bits(NAN_BITS)); }

// Integers in the order of their floats, with -0 equal to +0 and NaN below everything but "absent", which is 0.
fn sort_key(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select(select(bits | 0x80000000u, ~bits, bits > 0x80000000u), 1u, is_nan(value));
}

fn key_value(key: u32) -> f32 { return bitcast<f32>(select(~key, key & 0x7fffffffu, key >= 0x80000000u)); }

// The built-in loses two ulps for each unit of its argument, so it gets only the remainder of a power of two.
fn exponentials(values: vec4<f32>) -> vec4<f32> {
    let clamped = clamp(values, vec4(-88.0), vec4(88.8));
    let exponent = round(clamped * 1.44269504);
    let remainder = fma(exponent, vec4(2.12194440e-4), fma(exponent, vec4(-0.693359375), clamped));
    return select(exp(remainder) * bitcast<vec4<f32>>((vec4<i32>(exponent) + 127) << vec4(23u)), values, are_nan(values));
}

fn sigmoids(values: vec4<f32>) -> vec4<f32> { return 1.0 / (1.0 + exponentials(-values)); }
fn exponential(value: f32) -> f32 { return exponentials(vec4(value)).x; }
fn sigmoid(value: f32) -> f32 { return sigmoids(vec4(value)).x; }
