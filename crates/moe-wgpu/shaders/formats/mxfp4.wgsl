// MXFP4: E2M1 codes in order, low nibble first, and an E8M0 scale for each block.

const_assert BLOCK == 32 && CODE_BYTES == 16 && SCALE_BYTES == 1;

struct Encoded {
    // The whole block's.
    codes: vec4<u32>,
    exponent: Field,
}

fn load_encoded(row: u32, column: u32) -> Encoded { return Encoded(load_code_quad(row, column, 0), load_scale_field(row, column, 0)); }

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let codes = halves_of(select(encoded.codes.xy, encoded.codes.zw, column % 32 != 0));
    // The exponent 0 means 2^-127, a subnormal f32.
    return Decoded(codes, bitcast<f32>(max(field_as_byte(encoded.exponent) << 23, 1u << 22)), 0.0);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_e2m1(decoded, word); }
