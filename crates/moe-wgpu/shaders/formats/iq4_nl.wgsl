// GGUF's IQ4_NL: `d * codebook[q]`, in the layout of Q4_0.

const_assert BLOCK == 32 && CODE_BYTES == 16 && SCALE_BYTES == 2;

struct Encoded {
    qs: vec4<u32>,
    d: Field,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    return Encoded(load_code_quad(row, column, 0), load_scale_field(row, column, 0));
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    return Decoded(nibbles(encoded.qs, column / 16 % 2), field_as_f16(encoded.d), 0.0);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_indices(decoded, word); }
