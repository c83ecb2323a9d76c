// The last step of the router's losses, in one workgroup: from the totals to the balance loss and the z-loss.

const THREADS = 64u;

fn run(item: u32) {
    let tokens = max(count_of(arguments.expert_count), 1.0);
    var partial = 0.0;
    for (var expert = thread; expert < arguments.expert_count; expert += THREADS) {
        partial += count_of(expert) / tokens * (sums_float(sums_at(0, expert)) / tokens);
    }
    let balance = f32(arguments.expert_count) * workgroup_sum(partial);
    if thread < 2 { losses_set_float(losses_at(0, thread), select(sums_float(sums_at(0, arguments.expert_count)) / tokens, balance, thread == 0)); }
}
