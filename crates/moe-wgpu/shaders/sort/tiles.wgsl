// The first and the last step of a stable counting sort, a workgroup for each tile of entries. The planner and the
// radix sort are both this sort.
//
// From `arguments.histograms` on, `scratch` has a row of buckets for each tile. The first step counts into it,
// scan_tiles.wgsl turns the counts into ranks, lay_out.wgsl writes `starts` and `lengths`, and the last step PLACES.
//
// The problem defines `bucket_of(entry)`, which may be NO_BUCKET; `prepare(position, step)`, for the whole grid; and
// `place(entry, row)`, with a row of -1 for an entry that has no bucket or finds no room.

const NO_BUCKET = 0xffffffffu;

var<workgroup> round_buckets: array<u32, THREADS>;

fn counter(tile: u32, bucket: u32) -> u32 { return scratch_at(0, arguments.histograms + tile * arguments.buckets + bucket); }

fn count_entries(tile: u32, first: u32, end: u32) {
    prepare(tile * THREADS + thread, arguments.items * THREADS);
    for (var bucket = thread; bucket < arguments.buckets; bucket += THREADS) { scratch_put(counter(tile, bucket), 0); }
    storageBarrier();
    for (var entry = first + thread; entry < end; entry += THREADS) {
        let bucket = bucket_of(entry);
        if bucket != NO_BUCKET { scratch_add(counter(tile, bucket), 1); }
    }
}

fn place_entries(tile: u32, first: u32, end: u32) {
    for (var base = first; base < end; base += THREADS) {
        let entry = base + thread;
        var bucket = NO_BUCKET;
        var rank = 0u;
        if entry < end { bucket = bucket_of(entry); }
        if bucket != NO_BUCKET { rank = scratch_fetch(counter(tile, bucket)); }
        round_buckets[thread] = bucket;
        workgroupBarrier();
        storageBarrier();
        var row = -1;
        if bucket != NO_BUCKET {
            for (var other = 0u; other < thread; other++) { rank += u32(round_buckets[other] == bucket); }
            scratch_add(counter(tile, bucket), 1);
            if i32(rank) < lengths_int(bucket) { row = starts_int(bucket) + i32(rank); }
        }
        if entry < end { place(entry, row); }
        workgroupBarrier();
        storageBarrier();
    }
}

fn run(tile: u32) {
    let first = tile * arguments.tile_entries;
    let end = min(first + arguments.tile_entries, arguments.entries);
    if PLACES { place_entries(tile, first, end); } else { count_entries(tile, first, end); }
}
