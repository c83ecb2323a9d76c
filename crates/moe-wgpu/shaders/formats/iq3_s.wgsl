// GGUF's IQ3_S: `d * (2 * factor + 1) * sign * magnitude`. A 9-bit index finds four magnitudes in the codebook.
//
// The plane of codes has the indices' low bytes, their ninth bits, a sign for each weight, and a 4-bit factor for each
// 32 weights.

const_assert BLOCK == 256 && CODE_BYTES == 108 && SCALE_BYTES == 2;

struct Encoded {
    indices_low: u32,
    indices_high: Field,
    signs: Field,
    factor: Field,
    d: Field,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    let part = column / 16 % 16;
    return Encoded(
        load_code_word(row, column, 4 * part),
        load_code_field(row, column, 64, 4 * part),
        load_code_field(row, column, 72, 16 * part),
        load_code_field(row, column, 104, part / 2 * 4),
        load_scale_field(row, column, 0),
    );
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let high = (vec4(field_bits(encoded.indices_high, 4)) >> QUAD) & vec4(1u);
    let magnitudes = look_up_fours(bytes_of(encoded.indices_low) | (high << vec4(8u)));
    return with_signs(magnitudes, field_bits(encoded.signs, 16), field_as_f16(encoded.d) * odd_factor(field_bits(encoded.factor, 4)));
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
