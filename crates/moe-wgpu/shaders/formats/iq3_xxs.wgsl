// GGUF's IQ3_XXS: `d / 4 * (2 * factor + 1) * sign * magnitude`. An 8-bit index finds four magnitudes in the codebook.
//
// The plane of codes has the indices, and then a word of signs and a factor for each 32 weights.

const_assert BLOCK == 256 && CODE_BYTES == 96 && SCALE_BYTES == 2;

struct Encoded {
    indices: u32,
    signs_and_factor: u32,
    d: Field,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    let part = column / 16 % 16;
    return Encoded(
        load_code_word(row, column, 4 * part),
        load_code_word(row, column, 64 + part / 2 * 4),
        load_scale_field(row, column, 0),
    );
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let magnitudes = look_up_fours(bytes_of(encoded.indices));
    return with_signs_and_factor(magnitudes, encoded.signs_and_factor, column, field_as_f16(encoded.d) * 0.25);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
