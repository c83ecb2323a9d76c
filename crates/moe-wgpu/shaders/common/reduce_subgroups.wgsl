// The functions of reduce.wgsl, on subgroups of any width.

var<workgroup> partials: array<u32, THREADS>;

fn share_partial(bits: u32) {
    workgroupBarrier();
    if leads_subgroup { partials[subgroup] = bits; }
    workgroupBarrier();
}

fn workgroup_sum(value: f32) -> f32 {
    var sum = subgroupAdd(value);
    if subgroups > 1 {
        share_partial(bitcast<u32>(sum));
        sum = 0.0;
        for (var other = 0u; other < subgroups; other++) { sum += bitcast<f32>(partials[other]); }
    }
    return sum;
}

fn workgroup_max(value: u32) -> u32 {
    var best = subgroupMax(value);
    if subgroups > 1 {
        share_partial(best);
        for (var other = 0u; other < subgroups; other++) { best = max(best, partials[other]); }
    }
    return best;
}
