// Long sums of rows. A workgroup is slices of LANES threads, each with a quad of columns. Slices take rows in turn.

const SLICES = THREADS / LANES;

var<workgroup> slice_sums: array<vec4<f32>, THREADS>;

// Gives the first slice the sums of all, in order.
fn add_slices(own: vec4<f32>) -> vec4<f32> {
    slice_sums[thread] = own;
    workgroupBarrier();
    var sum = own;
    for (var slice = 1u; slice < SLICES && thread < LANES; slice++) { sum += slice_sums[slice * LANES + thread]; }
    return sum;
}
