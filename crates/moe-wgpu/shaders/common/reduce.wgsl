// Sums and maxima over a small workgroup, in a fixed order. All its threads call them, and all get the result.

var<workgroup> partials: array<u32, THREADS>;

fn share_partial(bits: u32) {
    workgroupBarrier();
    partials[thread] = bits;
    workgroupBarrier();
}

fn workgroup_sum(value: f32) -> f32 {
    share_partial(bitcast<u32>(value));
    var sum = 0.0;
    for (var other = 0u; other < THREADS; other++) { sum += bitcast<f32>(partials[other]); }
    return sum;
}

fn workgroup_max(value: u32) -> u32 {
    share_partial(value);
    var best = 0u;
    for (var other = 0u; other < THREADS; other++) { best = max(best, partials[other]); }
    return best;
}
