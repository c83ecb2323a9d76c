// GGUF's Q3_K: `d * (factor - 32) * (q - 4)`, with 3-bit codes `q` and a 6-bit factor for each part of 16 weights.
//
// The plane of codes has 32 bytes `hmask` with each code's third bit, and 64 bytes `qs` as in Q2_K. Then 8 bytes have
// the factors' low four bits, the first 8 in the low nibbles, and 4 bytes their high two, the first 4 in the lowest.

const_assert BLOCK == 256 && CODE_BYTES == 108 && SCALE_BYTES == 2;

struct Encoded {
    hmask: vec4<u32>,
    qs: vec4<u32>,
    factor_low: Field,
    factor_high: Field,
    d: Field,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    let part = column / 16 % 16;
    return Encoded(
        load_code_quad(row, column, column % 32),
        load_code_quad(row, column, 32 + column / 128 % 2 * 32 + column % 32),
        load_code_field(row, column, 96 + part % 8, part / 8 * 4),
        load_code_field(row, column, 104 + part % 4, part / 4 * 2),
        load_scale_field(row, column, 0),
    );
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let factor = field_bits(encoded.factor_low, 4) | (field_bits(encoded.factor_high, 2) << 4);
    let scale = field_as_f16(encoded.d) * (f32(factor) - 32.0);
    return Decoded(bit_pairs(encoded.qs, column) | (single_bits(encoded.hmask, column) << vec4(2u)), scale, -4.0 * scale);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
