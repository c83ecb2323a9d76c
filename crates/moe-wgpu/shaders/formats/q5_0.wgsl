// GGUF's Q5_0: `d * (q - 16)`, with 5-bit codes `q` and an f16 `d` for each block.
//
// The word `qh` has each code's fifth bit. The 16 bytes `qs` after it have the rest, the first 16 in the low nibbles.

const_assert BLOCK == 32 && CODE_BYTES == 20 && SCALE_BYTES == 2;

struct Encoded {
    qh: u32,
    qs: vec4<u32>,
    d: Field,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    return Encoded(load_code_word(row, column, 0), load_code_quad(row, column, 4), load_scale_field(row, column, 0));
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let scale = field_as_f16(encoded.d);
    return Decoded(five_bit_codes(encoded.qh, encoded.qs, column), scale, -16.0 * scale);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
