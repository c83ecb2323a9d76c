// The router and the plan of a single token, without padding or a capacity, in one workgroup.
//
// Each expert has a thread, which counts the experts that are better. That takes one step however many are chosen.

// In fours. Zero for an expert that does not compete.
var<workgroup> competing_keys: array<array<u32, 4>, THREADS / 4>;
var<workgroup> chosen_experts: array<u32, THREADS>;
var<workgroup> chosen_logits: array<f32, THREADS>;

fn chosen_logit(place: u32) -> f32 { return chosen_logits[place]; }

fn run(item: u32) {
    token = 0;
    let exists = thread < arguments.expert_count;
    let expert = min(thread, arguments.expert_count - 1);
    let own_logit = logit(expert);
    rank_experts();
    let key = select(0u, rank_of(false, expert).x, exists);
    competing_keys[thread / 4][thread % 4] = key;
    workgroupBarrier();
    var place = 0u;
    for (var first = 0u; first < arguments.expert_count; first += 4) {
        let keys = competing_keys[first / 4];
        // A lower index wins a tie.
        let to_beat = select(vec4(key), vec4(key - 1), first + QUAD < vec4(thread));
        place += dot(vec4<u32>(vec4(keys[0], keys[1], keys[2], keys[3]) > to_beat), vec4(1u));
    }
    let is_chosen = key != 0 && place < arguments.top_k;
    if is_chosen {
        chosen_experts[place] = expert;
        chosen_logits[place] = own_logit;
    }
    workgroupBarrier();

    var row = 0u;
    for (var other = 0u; other < arguments.top_k; other++) { row += u32(chosen_experts[other] < expert); }
    if exists {
        starts_set_int(expert, i32(row));
        lengths_set_int(expert, i32(is_chosen));
        counts_set_int(expert, i32(is_chosen));
    }
    if is_chosen {
        experts_put(experts_at(0, place), expert);
        row_of_pair_set_int(place, i32(row));
        pair_of_row_set_int(row, i32(place));
    }
    write_weights();
}
