// The entry point. Items fill a grid of two axes, since one holds only 65,535.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    thread = index;
    let item = place.y * arguments.grid_width + place.x;
    if item < arguments.items { run(item); }
}
