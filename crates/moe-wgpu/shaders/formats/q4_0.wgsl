// GGUF's Q4_0: `d * (q - 8)`, with 4-bit codes `q` and an f16 `d` for each block. The first 16 are in the low nibbles.

const_assert BLOCK == 32 && CODE_BYTES == 16 && SCALE_BYTES == 2;

struct Encoded {
    qs: vec4<u32>,
    d: Field,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    return Encoded(load_code_quad(row, column, 0), load_scale_field(row, column, 0));
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let scale = field_as_f16(encoded.d);
    return Decoded(nibbles(encoded.qs, column / 16 % 2), scale, -8.0 * scale);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
