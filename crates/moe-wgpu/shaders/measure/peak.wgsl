// Multiplies and adds in f32 with no memory traffic: each thread does STEPS on a quad in each round.

fn run(item: u32) {
    var accumulators: array<vec4<f32>, 4>;
    for (var chain = 0u; chain < 4; chain++) { accumulators[chain] = vec4<f32>(4 * (thread + chain) + QUAD); }
    for (var lap = 0u; lap < arguments.rounds; lap++) {
        for (var step = 0u; step < STEPS; step++) { accumulators[step % 4] = fma(accumulators[step % 4], vec4(arguments.factor), vec4(0.25)); }
    }
    // Never true, but the compiler cannot know.
    if sum_of(accumulators[0] + accumulators[1] + accumulators[2] + accumulators[3]) < 0.0 { sink_put(sink_at(0, 0), 1); }
}
