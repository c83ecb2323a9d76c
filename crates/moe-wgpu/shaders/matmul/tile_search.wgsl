// `find_tile` for kernels whose tiles are so short that the loads of a binary search would show. A thread tries each
// group, so that all those loads are in flight at once.

struct Found {
    group: u32,
    tile: Tile,
}

var<workgroup> found: Found;

fn find_tile_together(item: u32) -> Tile {
    let block = block_of(item);
    let groups = groups_around(block, THREADS);
    let own = min(groups.x + thread, groups.y - 1);
    let has_begun = first_block(own) <= block;
    let has_next_begun = first_block(min(own + 1, groups.y - 1)) <= block;
    let tile = tile_in(own, item);
    // Groups are in order, so this holds for exactly one thread.
    if own == groups.x + thread && (has_begun || thread == 0) && (!has_next_begun || own + 1 == groups.y) { found = Found(own, tile); }
    let agreed = workgroupUniformLoad(&found);
    group = agreed.group;
    return agreed.tile;
}
