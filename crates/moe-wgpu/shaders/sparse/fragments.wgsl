// Block products, out = left * transpose(right), with a thread for each fragment of 4 by 4 results.
//
// Operands are [batch, matrix, lines, inputs], or stored with the last two swapped if they are TRANSPOSED. Neighbouring
// threads share most of their loads, through the cache.

// A quad of lines for each of four inputs. What is past the `ends` of those two axes is zero, or for lines anything.
fn left_fragment(place: vec4<u32>, ends: vec2<u32>) -> mat4x4<f32> {
    let at = select(place, place.xywz, LEFT_TRANSPOSED);
    let counts = select(ends, ends.yx, LEFT_TRANSPOSED) - at.zw;
    var stored: mat4x4<f32>;
    for (var row = 0u; row < 4; row++) {
        stored[row] = select(vec4<f32>(), left_quad(left_in(at + vec4(0, 0, min(row, counts.x - 1), 0)), counts.y), row < counts.x);
    }
    if LEFT_TRANSPOSED { return stored; }
    return transpose(stored);
}

fn right_fragment(place: vec4<u32>, ends: vec2<u32>) -> mat4x4<f32> {
    let at = select(place, place.xywz, RIGHT_TRANSPOSED);
    let counts = select(ends, ends.yx, RIGHT_TRANSPOSED) - at.zw;
    var stored: mat4x4<f32>;
    for (var row = 0u; row < 4; row++) {
        stored[row] = select(vec4<f32>(), right_quad(right_in(at + vec4(0, 0, min(row, counts.x - 1), 0)), counts.y), row < counts.x);
    }
    if RIGHT_TRANSPOSED { return stored; }
    return transpose(stored);
}

// The accumulators have a quad of right lines for each left line.
fn add_product(accumulators: mat4x4<f32>, left: mat4x4<f32>, right: mat4x4<f32>) -> mat4x4<f32> { return accumulators + right * transpose(left); }

fn store_fragment(place: vec4<u32>, count: u32, accumulators: mat4x4<f32>) {
    for (var row = 0u; row < 4; row++) { out_set_quad(out_in(place + vec4(0, 0, row, 0)), count, accumulators[row]); }
}
