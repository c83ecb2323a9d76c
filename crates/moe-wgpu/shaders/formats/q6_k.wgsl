// GGUF's Q6_K: `d * factor * (q - 32)`, with 6-bit codes `q` and a signed byte `factor` for each 16 weights.
//
// The plane of codes has `ql`, `qh` and the factors. Each 128 weights have 64 bytes of `ql`, the first 64 in the low
// nibbles, and 32 bytes of `qh`, the first 32 in the lowest two bits.

const_assert BLOCK == 256 && CODE_BYTES == 208 && SCALE_BYTES == 2;

struct Encoded {
    ql: vec4<u32>,
    qh: vec4<u32>,
    factors: vec4<u32>,
    d: Field,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    let half = column / 128 % 2;
    return Encoded(
        load_code_quad(row, column, half * 64 + column % 64),
        load_code_quad(row, column, 128 + half * 32 + column % 32),
        load_code_quad(row, column, 192),
        load_scale_field(row, column, 0),
    );
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let low = nibbles(encoded.ql, column / 64 % 2);
    let high = bit_pairs(encoded.qh, column);
    let factor = i32(word_of(encoded.factors, column / 64 % 4) << (24 - column / 16 % 4 * 8)) >> 24;
    let scale = field_as_f16(encoded.d) * f32(factor);
    return Decoded(low | (high << vec4(4u)), scale, -32.0 * scale);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
