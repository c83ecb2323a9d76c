// The third step of the counting sort, in one workgroup: each bucket's rows, by the `PlanRule` of the core.

alias Scanned = u32;

fn merge(left: u32, right: u32) -> u32 { return left + right; }

fn run(item: u32) {
    var entries = 0u;
    var rows = 0u;
    for (var base = 0u; base < arguments.buckets; base += THREADS) {
        let bucket = base + thread;
        var count = 0u;
        if bucket < arguments.buckets { count = u32(totals_int(bucket)); }
        var start = bucket * arguments.capacity;
        var length = min(count, arguments.capacity);
        if !bool(arguments.has_capacity) {
            length = min(count, arguments.max_entries - min(scan(count, &entries), arguments.max_entries));
            start = scan(divide_up(length, arguments.multiple) * arguments.multiple, &rows);
        }
        if bucket < arguments.buckets {
            starts_set_int(bucket, i32(start));
            lengths_set_int(bucket, i32(length));
            if counts_exists() { counts_set_int(bucket, i32(count)); }
        }
    }
}
