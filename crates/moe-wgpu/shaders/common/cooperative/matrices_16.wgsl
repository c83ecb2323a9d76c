// The adapter's cooperative matrices, where they are 16 by 16.

const SIZE = 16u;
alias LeftMatrix = coop_mat16x16<f16, A>;
alias RightMatrix = coop_mat16x16<f16, B>;
alias Accumulator = coop_mat16x16<f32, C>;

// Only Vulkan has this size, and there a matrix may lie in an array of vectors, which threads move whole.
const UNIT = 4u;
alias Unit = vec4<f16>;
fn unit_of(quad: vec4<f16>, index: u32) -> Unit { return quad; }
alias AccumulatorUnit = vec4<f32>;
fn quad_of(units: array<AccumulatorUnit, 4 / UNIT>) -> vec4<f32> { return units[0]; }
