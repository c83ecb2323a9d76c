// Unsigned 8-bit integers in groups of any multiple of 16: `(code - zero point) * scale`.

const_assert CODE_BYTES == BLOCK && SCALE_BYTES == 4;

struct Encoded {
    codes: vec4<u32>,
    scale_and_zero_point: u32,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    return Encoded(load_code_quad(row, column, column % BLOCK), load_scale_word(row, column, 0));
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    return with_zero_point(encoded.codes, encoded.scale_and_zero_point);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
