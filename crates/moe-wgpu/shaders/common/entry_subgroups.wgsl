// The entry point of entry.wgsl, for kernels that use subgroups.

var<private> subgroup: u32;
var<private> subgroups: u32;
var<private> leads_subgroup: bool;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) place: vec3<u32>,
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_id) own: u32,
    @builtin(num_subgroups) count: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    thread = index;
    subgroup = own;
    subgroups = count;
    leads_subgroup = lane == 0;
    let item = place.y * arguments.grid_width + place.x;
    if item < arguments.items { run(item); }
}
