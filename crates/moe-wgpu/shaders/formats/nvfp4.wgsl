// NVFP4: E2M1 codes in order, low nibble first, an E4M3 scale for each block, and an f32 factor for each row.

const_assert BLOCK == 16 && CODE_BYTES == 8 && SCALE_BYTES == 1 && SCALE_HEADER_BYTES == 4;

struct Encoded {
    codes: vec2<u32>,
    scale: Field,
    row_factor: u32,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    return Encoded(
        vec2(load_code_word(row, column, 0), load_code_word(row, column, 4)),
        load_scale_field(row, column, 0),
        load_scale_header(row),
    );
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let scale = decode_elements(vec4(field_as_byte(encoded.scale)), DType_F8E4M3).x;
    return Decoded(halves_of(encoded.codes), scale * bitcast<f32>(encoded.row_factor), 0.0);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_e2m1(decoded, word); }
