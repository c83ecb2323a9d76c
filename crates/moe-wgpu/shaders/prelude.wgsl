// What every shader uses: views, element conversions, and floats told apart by their bits.
//
// A kernel defines THREADS and `run(item)`, which one workgroup runs. The host declares `given`, with a `View` for
// each operand and the kernel's numbers, and for each operand the functions of operand/*.wgsl.

// The order of `dtype_code` in operand.rs.
const F32 = 0u;
const F16 = 1u;
const BF16 = 2u;
const F8E4M3 = 3u;
const F8E5M2 = 4u;
const ABSENT = 9u;

// In elements, from the start of the first page. A view of fewer than four axes has the last ones.
struct View {
    strides: vec4<u32>,
    offset: u32,
    dtype: u32,
    size_log2: u32,
    first_page: u32,
}

// Four elements along the last axis, as they are stored.
alias Packet = vec4<u32>;
// The low and the high half of an i64.
alias Integer = vec2<u32>;

const QUAD = vec4(0u, 1u, 2u, 3u);

// This thread's index in its workgroup.
var<private> thread: u32;

fn divide_up(value: u32, divisor: u32) -> u32 { return (value + divisor - 1) / divisor; }

// The start of the quad at `column`, or of the last one. Loads use it, so that none waits behind a branch.
fn clamp_quad(column: u32, columns: u32) -> u32 { return min(column, (columns - 1) & ~3u); }

fn sum_of(values: vec4<f32>) -> f32 { return (values.x + values.y) + (values.z + values.w); }

fn is_below(value: Integer, limit: u32) -> bool { return value.y == 0 && value.x < limit; }
fn is_negative(value: Integer) -> bool { return i32(value.y) < 0; }
fn add_integers(left: Integer, right: Integer) -> Integer { return left + right + Integer(0, u32(left.x + right.x < left.x)); }
fn negate(value: Integer) -> Integer { return add_integers(~value, Integer(1, 0)); }

// WGSL lets a compiler assume that no float is infinite or NaN, so those are found by their bits.
const INFINITY_BITS = 0x7f800000u;
const MINUS_INFINITY_BITS = 0xff800000u;

fn magnitude_bits(values: vec4<f32>) -> vec4<u32> { return bitcast<vec4<u32>>(values) & vec4(0x7fffffffu); }
fn are_nan(values: vec4<f32>) -> vec4<bool> { return magnitude_bits(values) > vec4(INFINITY_BITS); }
fn is_nan(value: f32) -> bool { return are_nan(vec4(value)).x; }
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }

// Integers in the order of their floats, with -0 equal to +0 and NaN below everything but "absent", which is 0.
fn key_of(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select(select(bits | 0x80000000u, ~bits, bits > 0x80000000u), 1u, is_nan(value));
}

fn value_of(key: u32) -> f32 { return bitcast<f32>(select(~key, key & 0x7fffffffu, key >= 0x80000000u)); }

// The built-in loses two ulps for each unit of its argument, so it gets only the remainder of a power of two.
fn exponentials(values: vec4<f32>) -> vec4<f32> {
    let near = clamp(values, vec4(-88.0), vec4(88.8));
    let twos = round(near * 1.44269504);
    let remainder = fma(twos, vec4(2.12194440e-4), fma(twos, vec4(-0.693359375), near));
    return select(exp(remainder) * bitcast<vec4<f32>>((vec4<i32>(twos) + 127) << vec4(23u)), values, are_nan(values));
}

fn sigmoids(values: vec4<f32>) -> vec4<f32> { return 1.0 / (1.0 + exponentials(-values)); }
fn exponential(value: f32) -> f32 { return exponentials(vec4(value)).x; }
fn sigmoid(value: f32) -> f32 { return sigmoids(vec4(value)).x; }

// Two f16. The built-in may flush subnormals, and the host finds out whether it does.
fn unpack_halves(word: u32) -> vec2<f32> {
    if HAS_EXACT_HALVES { return unpack2x16float(word); }
    let bits = vec2(word, word >> 16);
    let small = bitcast<vec2<u32>>(vec2<f32>(bits & vec2(0x3ffu)) * 0x1p-24f) | ((bits & vec2(0x8000u)) << vec2(16u));
    return select(unpack2x16float(word), bitcast<vec2<f32>>(small), (bits & vec2(0x7c00u)) == vec2(0u));
}

fn decode_f16(bits: vec4<u32>) -> vec4<f32> {
    return vec4(unpack_halves(bits.x).x, unpack_halves(bits.y).x, unpack_halves(bits.z).x, unpack_halves(bits.w).x);
}

// Each element is in the low bits of its word. The dtype may be a constant or not.
fn decode(bits: vec4<u32>, dtype: u32) -> vec4<f32> {
    if dtype == F32 || dtype == BF16 { return bitcast<vec4<f32>>(bits << vec4(select(0u, 16u, dtype == BF16))); }
    if dtype != F8E4M3 { return decode_f16(bits << vec4(select(0u, 8u, dtype == F8E5M2))); }
    // Moved under f16's exponent, the value is 2^8 too small, subnormals included.
    let magnitude = bits & vec4(0x7fu);
    let moved = ((bits & vec4(0x80u)) << vec4(8u)) | (magnitude << vec4(7u));
    return 256.0 * decode_f16(select(moved, vec4(0x7e00u), magnitude == vec4(0x7fu)));
}

// Drops the low bits, rounding to nearest even.
fn round_bits(bits: vec4<u32>, dropped: u32) -> vec4<u32> {
    return (bits + ((1u << (dropped - 1)) - 1) + ((bits >> vec4(dropped)) & vec4(1u))) >> vec4(dropped);
}

// Rounds to nearest even, which `pack2x16float` does only on some drivers. FP8 saturates.
fn encode(values: vec4<f32>, dtype: u32) -> vec4<u32> {
    let bits = bitcast<vec4<u32>>(values);
    if dtype == F32 { return bits; }
    if dtype == BF16 { return select(round_bits(bits, 16), vec4(0x7fffu), are_nan(values)); }
    if dtype == F16 && HAS_EXACT_HALVES { return spread(Packet(pack2x16float(values.xy), pack2x16float(values.zw), 0, 0), 1); }
    let mantissa = select(select(2u, 3u, dtype == F8E4M3), 10u, dtype == F16);
    let bias = select(15u, 7u, dtype == F8E4M3);
    let highest = select(select(0x7bu, 0x7eu, dtype == F8E4M3), 0x7c00u, dtype == F16);
    let sign = select(7u, 15u, dtype == F16);

    let magnitude = magnitude_bits(values);
    let normal = min(round_bits(magnitude, 23 - mantissa) - ((127 - bias) << mantissa), vec4(highest));
    // In this sum, the last bit is worth the smallest subnormal.
    let anchor = (151 - bias - mantissa) << 23;
    let subnormal = bitcast<vec4<u32>>(bitcast<vec4<f32>>(magnitude) + bitcast<f32>(anchor)) - anchor;
    let rounded = select(normal, subnormal, magnitude < vec4((128 - bias) << 23));
    return select(((bits >> vec4(31u)) << vec4(sign)) | rounded, vec4((1u << sign) - 1), are_nan(values));
}

// From elements side by side to one in each word, and back.
fn spread(packet: Packet, size_log2: u32) -> vec4<u32> {
    if size_log2 == 2 { return packet; }
    if size_log2 == 1 { return (packet.xxyy >> vec4(0u, 16u, 0u, 16u)) & vec4(0xffffu); }
    return (packet.xxxx >> (8 * QUAD)) & vec4(0xffu);
}

fn squeeze(bits: vec4<u32>, size_log2: u32) -> Packet {
    if size_log2 == 2 { return bits; }
    if size_log2 == 1 { return Packet(bits.xz | (bits.yw << vec2(16u)), 0, 0); }
    return Packet(bits.x | (bits.y << 8) | (bits.z << 16) | (bits.w << 24), 0, 0, 0);
}
