// What GGUF's formats of 1 to 3 bits share. Their codes are indices into a codebook whose entries have 4 or 8 bytes.
//
// The host declares the texture `codebooks`, whose texels are 8 bytes and whose rows are CODEBOOK_WIDTH texels. The
// format's codebook starts at CODEBOOK_ROW.

fn codebook_texel(index: u32) -> vec2<u32> {
    return textureLoad(codebooks, vec2(index % CODEBOOK_WIDTH, CODEBOOK_ROW + index / CODEBOOK_WIDTH), 0).xy;
}

fn codebook_word(index: u32) -> u32 {
    let texel = codebook_texel(index / 2);
    return select(texel.x, texel.y, index % 2 == 1);
}

// The 16 bytes of two entries of eight, and of four entries of four.
fn look_up_eights(indices: vec2<u32>) -> vec4<u32> { return vec4(codebook_texel(indices.x), codebook_texel(indices.y)); }

fn look_up_fours(indices: vec4<u32>) -> vec4<u32> {
    return vec4(codebook_word(indices.x), codebook_word(indices.y), codebook_word(indices.z), codebook_word(indices.w));
}

fn odd_factor(factor: u32) -> f32 { return f32(2 * factor + 1); }

// Sixteen signs from the low seven bits of two words. The eighth sign makes the number of negative weights even.
fn complete_signs(words: vec2<u32>) -> u32 {
    let sevens = words & vec2(127u);
    let eights = sevens | ((countOneBits(sevens) & vec2(1u)) << vec2(7u));
    return eights.x | (eights.y << 8);
}

// Each of the 16 `signs` that is set makes its weight negative. A code is 128 more than its value: `magnitude ^ 128`,
// or `(magnitude ^ 127) + 1`. Neither carries into the next byte.
fn with_signs(magnitudes: vec4<u32>, signs: u32, scale: f32) -> Decoded {
    let negative = spread_bits(signs, 0);
    return Decoded((magnitudes ^ (0x80808080u - negative)) + negative, scale, -128.0 * scale);
}

// `word` belongs to 32 weights. It has seven signs for each eight of them, and then their 4-bit factor.
fn with_signs_and_factor(magnitudes: vec4<u32>, word: u32, column: u32, scale: f32) -> Decoded {
    let signs = complete_signs(vec2(word >> (column / 16 % 2 * 14)) >> vec2(0u, 7u));
    return with_signs(magnitudes, signs, scale * odd_factor(word >> 28));
}

// The values are -1, 0 or 1. Each eight of them have a delta of 1/8, or of -1/8 if their sign is 1. A code counts
// eighths, from -9/8.
fn with_deltas(values: vec4<u32>, signs: vec2<u32>, scale: f32) -> Decoded {
    let from_zero = ((values & vec4(0x03030303u)) + 0x01010101u) & vec4(0x03030303u);
    let deltas = select(vec2(0x02020202u), vec2(0u), signs == vec2(1u));
    return Decoded((from_zero << vec4(3u)) | deltas.xxyy, 0.125 * scale, -1.125 * scale);
}
