// GGUF's IQ2_XXS: `d / 8 * (2 * factor + 1) * sign * magnitude`. An 8-bit index finds eight magnitudes in the codebook.
//
// Each 32 weights have a word of indices, and then a word of signs and a factor.

const_assert BLOCK == 256 && CODE_BYTES == 64 && SCALE_BYTES == 2;

struct Encoded {
    indices: Field,
    signs_and_factor: u32,
    d: Field,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    let part = column / 16 % 16;
    return Encoded(
        load_code_field(row, column, part / 2 * 8, part % 2 * 16),
        load_code_word(row, column, part / 2 * 8 + 4),
        load_scale_field(row, column, 0),
    );
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let magnitudes = look_up_eights(bytes_of(field_bits(encoded.indices, 16)).xy);
    return with_signs_and_factor(magnitudes, encoded.signs_and_factor, column, field_as_f16(encoded.d) * 0.125);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
