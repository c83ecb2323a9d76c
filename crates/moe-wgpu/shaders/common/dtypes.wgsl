// Conversions between f32 and the floats that tensors store. Any other dtype converts to NaN, in both directions.

// Two f16. The built-in may flush subnormals, and the host finds out whether it does.
fn unpack_f16(word: u32) -> vec2<f32> {
    if HAS_EXACT_F16 { return unpack2x16float(word); }
    let bits = vec2(word, word >> 16);
    let small = bitcast<vec2<u32>>(vec2<f32>(bits & vec2(0x3ffu)) * 0x1p-24f) | ((bits & vec2(0x8000u)) << vec2(16u));
    return select(unpack2x16float(word), bitcast<vec2<f32>>(small), (bits & vec2(0x7c00u)) == vec2(0u));
}

fn decode_f16(bits: vec4<u32>) -> vec4<f32> {
    return vec4(unpack_f16(bits.x).x, unpack_f16(bits.y).x, unpack_f16(bits.z).x, unpack_f16(bits.w).x);
}

// Each element is in the low bits of its word. The dtype may be a constant or not.
fn decode_elements(bits: vec4<u32>, dtype: u32) -> vec4<f32> {
    if dtype == DType_F32 || dtype == DType_BF16 { return bitcast<vec4<f32>>(bits << vec4(select(0u, 16u, dtype == DType_BF16))); }
    if dtype == DType_F16 || dtype == DType_F8E5M2 { return decode_f16(bits << vec4(select(0u, 8u, dtype == DType_F8E5M2))); }
    if dtype != DType_F8E4M3 { return nans(); }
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
fn encode_elements(values: vec4<f32>, dtype: u32) -> vec4<u32> {
    let bits = bitcast<vec4<u32>>(values);
    if dtype == DType_F32 { return bits; }
    if dtype == DType_BF16 { return select(round_bits(bits, 16), vec4(0x7fffu), are_nan(values)); }
    if dtype == DType_F16 && HAS_EXACT_F16 { return split_elements(Packet(pack2x16float(values.xy), pack2x16float(values.zw), 0, 0), 1); }
    if dtype != DType_F16 && dtype != DType_F8E4M3 && dtype != DType_F8E5M2 { return vec4(~0u); }
    let mantissa = select(select(2u, 3u, dtype == DType_F8E4M3), 10u, dtype == DType_F16);
    let bias = select(15u, 7u, dtype == DType_F8E4M3);
    let largest = select(select(0x7bu, 0x7eu, dtype == DType_F8E4M3), 0x7c00u, dtype == DType_F16);
    let sign = select(7u, 15u, dtype == DType_F16);

    let magnitude = magnitude_bits(values);
    let normal = min(round_bits(magnitude, 23 - mantissa) - ((127 - bias) << mantissa), vec4(largest));
    // In this sum, the last bit is worth the smallest subnormal.
    let anchor = (151 - bias - mantissa) << 23;
    let subnormal = bitcast<vec4<u32>>(bitcast<vec4<f32>>(magnitude) + bitcast<f32>(anchor)) - anchor;
    let rounded = select(normal, subnormal, magnitude < vec4((128 - bias) << 23));
    return select(((bits >> vec4(31u)) << vec4(sign)) | rounded, vec4((1u << sign) - 1), are_nan(values));
}

// Four f16, side by side.
fn pack_f16(values: vec4<f32>) -> vec2<u32> {
    if HAS_EXACT_F16 { return vec2(pack2x16float(values.xy), pack2x16float(values.zw)); }
    return join_elements(encode_elements(values, DType_F16), 1).xy;
}

// From elements side by side to one in each word, and back.
fn split_elements(packet: Packet, size_log2: u32) -> vec4<u32> {
    if size_log2 == 2 { return packet; }
    if size_log2 == 1 { return (packet.xxyy >> vec4(0u, 16u, 0u, 16u)) & vec4(0xffffu); }
    return (packet.xxxx >> (8 * QUAD)) & vec4(0xffu);
}

fn join_elements(bits: vec4<u32>, size_log2: u32) -> Packet {
    if size_log2 == 2 { return bits; }
    if size_log2 == 1 { return Packet(bits.xz | (bits.yw << vec2(16u)), 0, 0); }
    return Packet(bits.x | (bits.y << 8) | (bits.z << 16) | (bits.w << 24), 0, 0, 0);
}
