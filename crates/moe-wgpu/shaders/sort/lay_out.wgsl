// The third step of the counting sort, in one workgroup: each bucket's rows, by the `PlanRule` of the core.

alias Scanned = u32;

fn merge(left: u32, right: u32) -> u32 { return left + right; }

fn run(item: u32) {
    var entries = 0u;
    var rows = 0u;
    for (var base = 0u; base < given.buckets; base += THREADS) {
        let bucket = base + thread;
        var count = 0u;
        if bucket < given.buckets { count = u32(totals_int(bucket)); }
        var start = bucket * given.capacity;
        var length = min(count, given.capacity);
        if !bool(given.has_capacity) {
            length = min(count, given.max_entries - min(scan(count, &entries), given.max_entries));
            start = scan(divide_up(length, given.multiple) * given.multiple, &rows);
        }
        if bucket < given.buckets {
            starts_set_int(bucket, i32(start));
            lengths_set_int(bucket, i32(length));
            if counts_exists() { counts_set_int(bucket, i32(count)); }
        }
    }
}
