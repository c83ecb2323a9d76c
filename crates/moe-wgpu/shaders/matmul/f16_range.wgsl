// Fitting the operands of gemm_quantized.wgsl into the range of f16, which is far narrower than that of bf16 or of a
// quantised weight.
//
// Each line of weights and each row of tokens has a slot here, and is multiplied by a power of two that the epilogue
// takes out again. Finding the best powers would take a pass over both operands. So a tile starts with powers that suit
// trained models, and notes magnitudes as it goes. If one turns out not to fit, the tile is multiplied a second time.

// Exponents of two.
struct Range {
    // Of the factor that is tried first.
    guess: i32,
    // Of the largest magnitude times the factor.
    lowest: i32,
    highest: i32,
}

// For a line, the magnitude is that of its scales. No code is above 448, so that scales below 2^6 cannot overflow.
// Codes of eight bits come with smaller scales.
const LINE_RANGE = Range(select(6, 10, CODE_BYTES >= BLOCK), -9, 5);
const ROW_RANGE = Range(4, -4, 15);

// The lines, and then the rows.
const SLOTS = TILE + TILE_ROWS;
var<workgroup> exponents: array<i32, SLOTS>;
var<workgroup> largest_bits: array<atomic<u32>, SLOTS>;
var<workgroup> has_misfit: atomic<u32>;

fn scale_magnitude(decoded: Decoded) -> f32 { return max(abs(decoded.scale), abs(decoded.offset) * 0x1p-9f); }

fn powers_of_two(powers: vec4<i32>) -> vec4<f32> { return bitcast<vec4<f32>>((powers + 127) << vec4(23u)); }
fn factor_of(slot: u32) -> f32 { return powers_of_two(vec4(exponents[slot])).x; }
fn note_magnitude(slot: u32, magnitude: f32) { atomicMax(&largest_bits[slot], bitcast<u32>(magnitude)); }

// A barrier must follow.
fn guess_factors() {
    for (var slot = thread; slot < SLOTS; slot += THREADS) {
        exponents[slot] = select(select(ROW_RANGE.guess, 0, LEFT_IS_F16), LINE_RANGE.guess, slot < TILE);
        atomicStore(&largest_bits[slot], 0);
    }
    if thread == 0 { atomicStore(&has_misfit, 0); }
}

// Replaces each factor that does not fit what was noted, and returns whether there was one. All threads call it.
fn correct_factors() -> bool {
    workgroupBarrier();
    for (var slot = thread; slot < SLOTS; slot += THREADS) {
        let bits = atomicLoad(&largest_bits[slot]);
        let exponent = i32(bits >> 23) - 127;
        let scaled = exponent + exponents[slot];
        let lowest = select(ROW_RANGE.lowest, LINE_RANGE.lowest, slot < TILE);
        let highest = select(ROW_RANGE.highest, LINE_RANGE.highest, slot < TILE);
        if bits != 0 && (scaled < lowest || scaled > highest) {
            exponents[slot] = min(highest - exponent, 126);
            atomicStore(&has_misfit, 1);
        }
    }
    workgroupBarrier();
    return atomicLoad(&has_misfit) != 0;
}

// Takes the factors out of the results of a row and of the four lines from `line`. Their product may not fit an f32, so
// that takes two steps.
fn without_factors(results: vec4<f32>, row: u32, line: u32) -> vec4<f32> {
    let powers = -(vec4(exponents[line], exponents[line + 1], exponents[line + 2], exponents[line + 3]) + exponents[TILE + row]);
    let halves = powers >> vec4(1u);
    return results * powers_of_two(halves) * powers_of_two(powers - halves);
}
