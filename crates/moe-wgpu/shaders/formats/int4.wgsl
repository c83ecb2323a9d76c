// 4-bit integers in groups of any multiple of 32: `(code - zero point) * scale`. Codes are in order, low nibble first.

const_assert BLOCK % 32 == 0 && CODE_BYTES == BLOCK / 2 && SCALE_BYTES == 4;

struct Encoded {
    // Those of 32 weights.
    codes: vec4<u32>,
    scale_and_zero_point: u32,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    return Encoded(load_code_quad(row, column, column % BLOCK / 32 * 16), load_scale_word(row, column, 0));
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let words = select(encoded.codes.xy, encoded.codes.zw, column % 32 != 0);
    return with_zero_point(halves_of(words), encoded.scale_and_zero_point);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_nibbles(decoded, word); }
