// The adapter's cooperative matrices, where they are 8 by 8.

const SIZE = 8u;
alias LeftMatrix = coop_mat8x8<f16, A>;
alias RightMatrix = coop_mat8x8<f16, B>;
alias Accumulator = coop_mat8x8<f32, C>;

// Metal loads a matrix from scalars alone.
const UNIT = 1u;
alias Unit = f16;
fn unit_of(quad: vec4<f16>, index: u32) -> Unit { return quad[index]; }
alias AccumulatorUnit = f32;
fn quad_of(units: array<AccumulatorUnit, 4 / UNIT>) -> vec4<f32> { return vec4(units[0], units[1], units[2], units[3]); }
