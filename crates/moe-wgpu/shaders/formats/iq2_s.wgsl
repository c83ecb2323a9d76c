// GGUF's IQ2_S: `d / 8 * (2 * factor + 1) * sign * magnitude`. A 10-bit index finds eight magnitudes in the codebook.
//
// The plane of codes has the indices' low bytes, a sign for each weight, the indices' high two bits, and a 4-bit factor
// for each part of 16 weights.

const_assert BLOCK == 256 && CODE_BYTES == 80 && SCALE_BYTES == 2;

struct Encoded {
    indices_low: Field,
    signs: Field,
    indices_high: Field,
    factor: Field,
    d: Field,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    let part = column / 16 % 16;
    return Encoded(
        load_code_field(row, column, 0, 16 * part),
        load_code_field(row, column, 32, 16 * part),
        load_code_field(row, column, 64, 4 * part),
        load_code_field(row, column, 72, 4 * part),
        load_scale_field(row, column, 0),
    );
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let high = (vec2(field_bits(encoded.indices_high, 4)) >> vec2(0u, 2u)) & vec2(3u);
    let magnitudes = look_up_eights(bytes_of(field_bits(encoded.indices_low, 16)).xy | (high << vec2(8u)));
    let scale = field_as_f16(encoded.d) * 0.125 * odd_factor(field_bits(encoded.factor, 4));
    return with_signs(magnitudes, field_bits(encoded.signs, 16), scale);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
