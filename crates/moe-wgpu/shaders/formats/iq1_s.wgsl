// GGUF's IQ1_S: `d * (2 * factor + 1) * (value + delta)`. An 11-bit index finds eight values in the codebook.
//
// The plane of codes has the indices' low bytes. Then each 32 weights have 16 bits `qh`: the high three bits of their
// four indices, a 3-bit factor, and the sign of their delta.

const_assert BLOCK == 256 && CODE_BYTES == 48 && SCALE_BYTES == 2;

struct Encoded {
    indices_low: Field,
    qh: Field,
    d: Field,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    let part = column / 16 % 16;
    return Encoded(
        load_code_field(row, column, 0, 16 * part),
        load_code_field(row, column, 32, part / 2 * 16),
        load_scale_field(row, column, 0),
    );
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let qh = field_bits(encoded.qh, 16);
    let high = (vec2(qh >> (column / 16 % 2 * 6)) >> vec2(0u, 3u)) & vec2(7u);
    let values = look_up_eights(bytes_of(field_bits(encoded.indices_low, 16)).xy | (high << vec2(8u)));
    return with_deltas(values, vec2(qh >> 15), field_as_f16(encoded.d) * odd_factor((qh >> 12) & 7));
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
