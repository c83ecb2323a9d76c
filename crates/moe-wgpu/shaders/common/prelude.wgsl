// What every shader uses: views, quads and 64-bit integers.
//
// A kernel defines `run(item)`, which one workgroup of THREADS threads runs. The host declares the uniform
// `arguments`, with a `View` for each operand and the kernel's numbers, and for each operand the functions of
// operand/*.wgsl. A constant in capitals that no shader file defines comes from the host, as do the variants of Rust
// enums, such as `DType_F32`.

// Where an operand lies, in elements from the start of its first page. A view of fewer than four axes has the last
// ones.
struct View {
    strides: vec4<u32>,
    offset: u32,
    dtype: u32,
    size_log2: u32,
    first_page: u32,
}

// A quad is four elements along the last axis. A packet is a quad as it is stored, before conversion to f32.
alias Packet = vec4<u32>;
// The low and the high half of an i64.
alias Integer = vec2<u32>;

const QUAD = vec4(0u, 1u, 2u, 3u);

// This thread's index in its workgroup.
var<private> thread: u32;

// Stands for an argument that is compiled in. As a constant, it could be an error even in a branch that is never taken.
fn known(value: u32) -> u32 { return value; }

fn divide_up(value: u32, divisor: u32) -> u32 { return (value + divisor - 1) / divisor; }

// The start of the quad at `column`, or of the last one. Loads use it, so that none waits behind a branch.
fn clamp_quad(column: u32, columns: u32) -> u32 { return min(column, (columns - 1) & ~3u); }

fn sum_of(values: vec4<f32>) -> f32 { return (values.x + values.y) + (values.z + values.w); }

fn is_below(value: Integer, limit: u32) -> bool { return value.y == 0 && value.x < limit; }
fn is_negative(value: Integer) -> bool { return i32(value.y) < 0; }
fn add_integers(left: Integer, right: Integer) -> Integer { return left + right + Integer(0, u32(left.x + right.x < left.x)); }
fn negate(value: Integer) -> Integer { return add_integers(~value, Integer(1, 0)); }
