// FP8: E4M3 codes, and an f32 scale for each block.

const_assert CODE_BYTES == BLOCK && SCALE_BYTES == 4;

struct Encoded {
    codes: vec4<u32>,
    scale: u32,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    return Encoded(load_code_quad(row, column, column % BLOCK), load_scale_word(row, column, 0));
}

fn decode(encoded: Encoded, column: u32) -> Decoded { return Decoded(encoded.codes, bitcast<f32>(encoded.scale), 0.0); }

// Moved under f16's exponent, a code is 2^8 too small. Only in NaN does a carry reach the exponent's top bit.
fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> {
    let bytes = vec2(word << 8, word);
    let magnitudes = (bytes >> vec2(1u)) & vec2(0x3f803f80u);
    let moved = (bytes & vec2(0x80008000u)) | magnitudes | ((magnitudes + 0x00800080) & vec2(0x40004000u));
    return unpack_interleaved_f16(moved) * (0x1p8f * decoded.scale);
}
