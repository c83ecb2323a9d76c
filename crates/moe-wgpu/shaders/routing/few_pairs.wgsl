// A plan of at most THREADS pairs, without padding or a capacity. So few need no sort: each pair counts those before
// it.

// The expert of each pair, or one past the last for none.
var<workgroup> chosen: array<u32, THREADS>;

// The pairs of lower experts, and those of this one below `end`.
fn count_before(expert: u32, end: u32) -> vec2<i32> {
    var counts = vec2<i32>();
    for (var pair = 0u; pair < arguments.pairs; pair++) { counts += vec2<i32>(vec2(chosen[pair] < expert, chosen[pair] == expert && pair < end)); }
    return counts;
}

// The first workgroup takes the pairs, and the others the experts.
fn run(item: u32) {
    if thread < arguments.pairs {
        let id = ids_integer(ids_at(thread / arguments.top_k, thread % arguments.top_k));
        chosen[thread] = select(arguments.experts, id.x, is_below(id, arguments.experts));
    }
    workgroupBarrier();
    let expert = (item - 1) * THREADS + thread;
    if item == 0 && thread < arguments.pairs {
        // Dropped pairs come last, and so stand for the unused rows.
        let counts = count_before(chosen[thread], thread);
        let is_kept = chosen[thread] < arguments.experts;
        row_of_pair_set_int(thread, select(-1, counts.x + counts.y, is_kept));
        pair_of_row_set_int(u32(counts.x + counts.y), select(-1, i32(thread), is_kept));
    } else if item > 0 && expert < arguments.experts {
        let counts = count_before(expert, arguments.pairs);
        starts_set_int(expert, counts.x);
        lengths_set_int(expert, counts.y);
        counts_set_int(expert, counts.y);
    }
}
