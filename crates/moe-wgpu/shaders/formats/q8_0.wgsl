// GGUF's Q8_0: `d * q`, with a signed byte `q` for each weight and an f16 `d` for each block.

const_assert BLOCK == 32 && CODE_BYTES == 32 && SCALE_BYTES == 2;

struct Encoded {
    qs: vec4<u32>,
    d: Field,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    return Encoded(load_code_quad(row, column, column % 32), load_scale_field(row, column, 0));
}

// Flipping the sign bit adds 128, which the offset takes away again.
fn decode(encoded: Encoded, column: u32) -> Decoded {
    let scale = field_as_f16(encoded.d);
    return Decoded(encoded.qs ^ vec4(0x80808080u), scale, -128.0 * scale);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
