// Multiplies and adds in f32 with no memory traffic: 256 of each, for each thread and round.

const THREADS = 256u;

fn run(item: u32) {
    var sums: array<vec4<f32>, 4>;
    for (var chain = 0u; chain < 4; chain++) { sums[chain] = vec4<f32>(4 * (thread + chain) + QUAD); }
    for (var lap = 0u; lap < given.rounds; lap++) {
        for (var step = 0u; step < 64; step++) { sums[step % 4] = fma(sums[step % 4], vec4(given.factor), vec4(0.25)); }
    }
    // Never true, but the compiler cannot know.
    if sum_of(sums[0] + sums[1] + sums[2] + sums[3]) < 0.0 { sink_put(sink_at(0, 0), 1); }
}
