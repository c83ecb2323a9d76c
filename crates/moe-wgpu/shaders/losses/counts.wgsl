// The times that an expert was chosen. After the last expert comes the number of tokens.
fn count_of(index: u32) -> f32 { return dot(vec2<f32>(counts_integer(counts_at(0, index))), vec2(1.0, 4294967296.0)); }
