// GGUF's Q5_1: `d * q + m`, with the codes of Q5_0, and an f16 `d` and `m` for each block.

const_assert BLOCK == 32 && CODE_BYTES == 20 && SCALE_BYTES == 4;

struct Encoded {
    qh: u32,
    qs: vec4<u32>,
    d_and_m: u32,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    return Encoded(load_code_word(row, column, 0), load_code_quad(row, column, 4), load_scale_word(row, column, 0));
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let scales = unpack_f16(encoded.d_and_m);
    return Decoded(five_bit_codes(encoded.qh, encoded.qs, column), scales.x, scales.y);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
