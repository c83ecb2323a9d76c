// Fused attention with an online softmax: the sums are rescaled whenever a row's maximum grows.

const GROUPS = 8u;

var<workgroup> thread_values: array<vec4<f32>, THREADS>;
var<workgroup> group_values: array<vec4<f32>, GROUPS>;

fn own_quad(side: u32, place: vec4<u32>) -> vec4<f32> { return own_key_side_quad(own_key_side_in(place), arguments.key_width - place.w); }
fn store_quad(side: u32, place: vec4<u32>, quad: vec4<f32>) { value_result_set_quad(value_result_in(place), arguments.value_width - place.w, quad); }

fn join(left: vec4<f32>, right: vec4<f32>, is_sum: bool) -> vec4<f32> { return select(max(left, right), left + right, is_sum); }

// The sums or the maxima over the workgroup, in a fixed order.
fn reduce(values: vec4<f32>, is_sum: bool) -> vec4<f32> {
    thread_values[thread] = values;
    workgroupBarrier();
    if thread < GROUPS {
        var joined = values;
        for (var other = thread + GROUPS; other < THREADS; other += GROUPS) { joined = join(joined, thread_values[other], is_sum); }
        group_values[thread] = joined;
    }
    workgroupBarrier();
    var result = group_values[0];
    for (var group = 1u; group < GROUPS; group++) { result = join(result, group_values[group], is_sum); }
    return result;
}

// Of a strip. Each thread has the total of the rows that it scored.
struct Softmax {
    maximum: vec4<f32>,
    total: vec4<f32>,
}

// Takes in a step's scores, and shares their weights. Returns the strip's `sums` for its new maximum.
fn advance(softmax: ptr<function, Softmax>, strip: u32, scores: vec4<f32>, shown: vec4<bool>, sums: mat4x4<f32>) -> mat4x4<f32> {
    let logits = select(vec4(from_bits(MINUS_INFINITY_BITS)), scores * arguments.scale, shown);
    let maximum = max((*softmax).maximum, reduce(logits, false));
    let correction = exponentials((*softmax).maximum - maximum);
    let weight = exponentials(logits - maximum);
    weights[thread][strip] = weight;
    *softmax = Softmax(maximum, (*softmax).total * correction + weight);
    return mat4x4(sums[0] * correction.x, sums[1] * correction.y, sums[2] * correction.z, sums[3] * correction.w);
}

fn finish(softmax: Softmax, strip: u32, sums: mat4x4<f32>) {
    let total = reduce(softmax.total, true);
    let is_empty = magnitude_bits(total) == vec4(0);
    store_strip(VALUE_SIDE, strip, sums, select(1.0 / total, vec4<f32>(), is_empty));
    let results = select(select(softmax.maximum + log(total), total, are_nan(total)), vec4(from_bits(MINUS_INFINITY_BITS)), is_empty);
    if thread < min(4, arguments.block) {
        log_sum_exp_set_float(log_sum_exp_in(vec4(own.xy, own.z + 4 * strip + thread, 0)), results[thread]);
    }
}

fn run(item: u32) {
    start_item(item);
    let task = task_of(own.y);
    var sums = Sums();
    // Starting from a finite maximum makes a row of -inf come out as zeros.
    var softmax_$strip = Softmax(vec4(-3.4028234e38), vec4<f32>());
    for (var first = 0u; first < task.rows; first += THREADS) {
        let row = streamed_row(task, first);
        let scores = score(KEY_SIDE, task, row);
        let is_real = vec4(first + thread < task.rows);
        // The barriers in here also end the last step's reads.
        sums[$strip] = advance(&softmax_$strip, $strip, scores[$strip], visible($strip, row) & is_real, sums[$strip]);
        step_rows[thread] = row;
        workgroupBarrier();
        accumulate(&sums, VALUE_SIDE, task, first);
    }
    finish(softmax_$strip, $strip, sums[$strip]);
}
