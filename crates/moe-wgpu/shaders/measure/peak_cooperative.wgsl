// Multiplies cooperative matrices with no memory traffic: CHAINS products for each subgroup and round.
// It leaves the number of subgroups in `sink`.

var<workgroup> operands: array<f16, THREADS>;
var<workgroup> results: array<f32, CHAINS * SIZE * SIZE>;

fn run(item: u32) {
    operands[thread] = f16(arguments.factor * f32(thread % 7));
    workgroupBarrier();
    let left = coopLoad<LeftMatrix>(&operands[0], SIZE);
    let right = coopLoad<RightMatrix>(&operands[0], SIZE);
    // Chains that start from unknown values cannot be merged.
    var accumulator_$chain = coopLoad<Accumulator>(&results[$chain * SIZE * SIZE], SIZE);
    for (var lap = 0u; lap < arguments.rounds; lap++) {
        accumulator_$chain = coopMultiplyAdd(left, right, accumulator_$chain);
    }
    coopStore(accumulator_$chain, &results[$chain * SIZE * SIZE], SIZE);
    workgroupBarrier();
    sink_put(sink_at(0, u32(thread > 0)), select(subgroups, bitcast<u32>(results[thread]), thread > 0));
}
