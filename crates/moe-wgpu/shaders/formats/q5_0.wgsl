// GGUF's Q5_0: `d * (q - 16)`, with 5-bit codes `q` and an f16 `d` for each block.
//
// The word `qh` has each code's fifth bit. The 16 bytes `qs` after it have the rest, the first 16 in the low nibbles.

const_assert BLOCK == 32 && CODE_BYTES == 20 && SCALE_BYTES == 2;

struct Encoded {
    qh: u32,
    qs: vec4<u32>,
    d: ScaleField,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    return Encoded(load_code_word(row, column, 0), load_code_quad(row, column, 4), load_scale_field(row, column, 0));
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let fifth_bits = (vec4(encoded.qh >> (column % 32)) >> (4 * QUAD)) & vec4(15u);
    // The product has four copies, 7 bits apart, which puts bit i of one of them at bit 4 of byte i.
    let high = (fifth_bits * 0x02040810u) & vec4(0x10101010u);
    let scale = field_as_f16(encoded.d);
    return Decoded(nibbles(encoded.qs, column / 16 % 2) | high, scale, -16.0 * scale);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
