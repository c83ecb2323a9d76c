// GGUF's IQ2_XS: `d / 8 * (2 * factor + 1) * sign * magnitude`. A 9-bit index finds eight magnitudes in the codebook.
//
// Each eight weights have 16 bits: their index, and then seven signs. A 4-bit factor for each part of 16 comes last.

const_assert BLOCK == 256 && CODE_BYTES == 72 && SCALE_BYTES == 2;

struct Encoded {
    indices_and_signs: u32,
    factor: Field,
    d: Field,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    let part = column / 16 % 16;
    return Encoded(
        load_code_word(row, column, 4 * part),
        load_code_field(row, column, 64, 4 * part),
        load_scale_field(row, column, 0),
    );
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let halves = vec2(encoded.indices_and_signs) >> vec2(0u, 16u);
    let scale = field_as_f16(encoded.d) * 0.125 * odd_factor(field_bits(encoded.factor, 4));
    return with_signs(look_up_eights(halves & vec2(511u)), complete_signs(halves >> vec2(9u)), scale);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
