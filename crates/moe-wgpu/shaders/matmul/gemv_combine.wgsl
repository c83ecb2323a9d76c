// The experts' second projection and the combine in one GEMV, for tokens that seldom share an expert.
//
// A workgroup takes a quad of one token's outputs, with a team of gemv_lanes.wgsl for each of the token's choices. The
// host repeats each line that mentions a choice with a dollar sign, once for each team.

const TEAMS = THREADS / LANES;

// The expert of this thread's team.
var<private> group: u32;
var<workgroup> team_groups: array<u32, TEAMS>;
var<workgroup> weighted_results: array<vec4<f32>, TEAMS>;

// Negative for a dropped pair.
fn row_of(token: u32, choice: u32) -> i32 { return row_of_pair_int(token * TEAMS + choice); }

// A row is in the last group that starts at or before it. A thread tries each, so that no load waits for another.
fn find_groups(token: u32) {
    let row_$choice = row_of(token, $choice);
    for (var own = thread; own < arguments.groups; own += THREADS) {
        let start = starts_int(own);
        let end = select(starts_int(min(own + 1, arguments.groups - 1)), 0x7fffffff, own + 1 == arguments.groups);
        if start <= row_$choice && row_$choice < end { team_groups[$choice] = own; }
    }
    workgroupBarrier();
}

fn run(item: u32) {
    let token = item / arguments.across;
    let output = item % arguments.across * 4;
    let count = arguments.outputs - output;
    let team = thread / LANES;
    let row = row_of(token, team);
    let weight = weights_float(weights_at(token, team));
    find_groups(token);
    group = select(0u, team_groups[team], row >= 0);
    let lines = right_rows_at(min(output + QUAD, vec4(arguments.outputs - 1)));
    multiply_in_teams(lines, left_rows_at(vec4(u32(row))), 1, select(0u, arguments.inputs, row >= 0));

    if thread % LANES == 0 {
        var results = team_product(0, team);
        if bias_exists() { results += bias_quad(bias_at(group, output), count); }
        // As when they are stored for a separate combine.
        results = decode_elements(encode_elements(results, RESULT_DTYPE), RESULT_DTYPE);
        weighted_results[team] = select(vec4<f32>(), weight * results, row >= 0);
    }
    workgroupBarrier();
    if thread > 0 { return; }
    var sums = vec4<f32>();
    if bool(arguments.add) { sums = out_quad(out_at(token, output), count); }
    sums += weighted_results[$choice];
    out_set_quad(out_at(token, output), count, sums);
}
