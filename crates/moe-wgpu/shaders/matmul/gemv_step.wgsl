// The GEMV's step over 16 weights: `gemv_prepare` runs once, and then `gemv_dot` for each row of the tile.
//
// A format with a faster way defines these three names in its own file, and the host then leaves this file out.

alias GemvWeights = mat4x4<f32>;

fn gemv_prepare(sixteen: Sixteen) -> GemvWeights { return sixteen_values(sixteen); }

// `inputs` has the 16 inputs as four quads.
fn gemv_dot(weights: GemvWeights, inputs: mat4x4<f32>) -> f32 {
    return sum_of(fma(weights[3], inputs[3], fma(weights[2], inputs[2], fma(weights[1], inputs[1], weights[0] * inputs[0]))));
}
