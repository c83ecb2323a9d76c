// Codes that are 4-bit indices into CODEBOOK, a `vec4<u32>` of 16 signed bytes that the host defines.
//
// WGSL cannot shuffle bytes, and indexing a constant would copy it to each thread's memory. So four codes are looked up
// at once by a tree of bitwise choices, with a level for each bit of an index.

// The bits of `if_set` where `mask` has ones, and those of `if_clear` elsewhere.
fn choose_bits(if_clear: vec4<u32>, if_set: vec4<u32>, mask: u32) -> vec4<u32> { return if_clear ^ ((if_clear ^ if_set) & vec4(mask)); }

// The entries `first`, `first + 4`, `first + 8` and `first + 12`, plus 128, each in all four bytes of a word.
fn every_fourth_entry(first: u32) -> vec4<u32> { return (((CODEBOOK >> vec4(8 * first)) & vec4(255u)) ^ vec4(128u)) * 0x01010101u; }

// Each byte of `word` is an index. There is no offset.
fn dequantize_indices(decoded: Decoded, word: u32) -> vec4<f32> {
    let masks = ((vec4(word) >> QUAD) & vec4(0x01010101u)) * 255u;
    let four = choose_bits(
        choose_bits(every_fourth_entry(0), every_fourth_entry(1), masks.x),
        choose_bits(every_fourth_entry(2), every_fourth_entry(3), masks.x),
        masks.y,
    );
    let two = choose_bits(four.xzxz, four.ywyw, masks.z);
    let entries = choose_bits(two.xxxx, two.yyyy, masks.w).x;
    return dequantize_bytes(Decoded(decoded.codes, decoded.scale, -128.0 * decoded.scale), entries);
}
