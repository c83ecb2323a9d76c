// GGUF's IQ4_XS: `d * (factor - 32) * codebook[q]`. Each sub-block of 32 has the codes of IQ4_NL and a 6-bit factor.
//
// The scales are an f16 `d`, 16 bits with the factors' high two bits, and a word with their low four.

const_assert BLOCK == 256 && CODE_BYTES == 128 && SCALE_BYTES == 8;

struct Encoded {
    qs: vec4<u32>,
    d_and_factors_high: u32,
    factors_low: u32,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    return Encoded(
        load_code_quad(row, column, column / 32 % 8 * 16),
        load_scale_word(row, column, 0),
        load_scale_word(row, column, 4),
    );
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let sub_block = column / 32 % 8;
    let low = (encoded.factors_low >> (4 * sub_block)) & 15;
    let high = (encoded.d_and_factors_high >> (16 + 2 * sub_block)) & 3;
    let scale = unpack_f16(encoded.d_and_factors_high).x * (f32(low | (high << 4)) - 32.0);
    return Decoded(nibbles(encoded.qs, column / 16 % 2), scale, 0.0);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_indices(decoded, word); }
