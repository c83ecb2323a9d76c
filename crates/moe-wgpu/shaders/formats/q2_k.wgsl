// GGUF's Q2_K: `d * factor * q - dmin * minimum`, with 2-bit codes `q`.
//
// The plane of codes starts with a byte for each part of 16 weights: its factor in the low nibble, and its minimum in
// the high one. Then each 128 weights have 32 bytes of `qs`.

const_assert BLOCK == 256 && CODE_BYTES == 80 && SCALE_BYTES == 4;

struct Encoded {
    factors: vec4<u32>,
    qs: vec4<u32>,
    d_and_dmin: u32,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    return Encoded(
        load_code_quad(row, column, 0),
        load_code_quad(row, column, 16 + column / 128 % 2 * 32 + column % 32),
        load_scale_word(row, column, 0),
    );
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let part = column / 16 % 16;
    let factor_and_minimum = (vec2(word_of(encoded.factors, part / 4) >> (part % 4 * 8)) >> vec2(0u, 4u)) & vec2(15u);
    let scaled = unpack_f16(encoded.d_and_dmin) * vec2<f32>(factor_and_minimum);
    return Decoded(bit_pairs(encoded.qs, column), scaled.x, -scaled.y);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
