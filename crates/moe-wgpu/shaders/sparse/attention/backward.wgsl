// The gradients of fused attention, from probabilities that are computed again.
//
// The queries' gradient owns queries and `grad_out`, and streams keys and values. The other two, on the TRANSPOSED
// pattern, have it the other way round. So each result has one writer.

fn own_quad(side: u32, place: vec4<u32>) -> vec4<f32> {
    if side == KEY_SIDE { return own_key_side_quad(own_key_side_in(place), arguments.key_width - place.w); }
    return own_value_side_quad(own_value_side_in(place), arguments.value_width - place.w);
}

fn store_quad(side: u32, place: vec4<u32>, quad: vec4<f32>) {
    if side == KEY_SIDE { key_result_set_quad(key_result_in(place), arguments.key_width - place.w, quad); }
    if side == VALUE_SIDE { value_result_set_quad(value_result_in(place), arguments.value_width - place.w, quad); }
}

// The two numbers of statistics.wgsl.
fn statistics_of(head: u32, query: u32) -> vec2<f32> {
    let index = statistics_in(vec4(own.x, head, query, 0));
    return bitcast<vec2<f32>>(vec2(statistics_fetch(index), statistics_fetch(index + 1)));
}

// The normalizers and the means of a strip of own queries.
fn own_statistics(strip: u32) -> mat2x4<f32> {
    var each: mat4x2<f32>;
    if !TRANSPOSED {
        for (var row = 0u; row < 4; row++) { each[row] = statistics_of(own.y, rows_of(strip)[row]); }
    }
    return transpose(each);
}

fn share_weights(strip: u32, scores: vec4<f32>, grad_probabilities: vec4<f32>, numbers: mat2x4<f32>) {
    let probabilities = exponentials(scores * arguments.scale - numbers[0]);
    weights[thread][strip] = probabilities * (grad_probabilities - numbers[1]);
    if TRANSPOSED { weights[THREADS + thread][strip] = probabilities; }
}

fn run(item: u32) {
    start_item(item);
    var key_sums = Sums();
    var value_sums = Sums();
    var numbers_$strip = own_statistics($strip);
    // A head of keys serves a group of the queries' heads.
    let members = select(1, arguments.group, TRANSPOSED);
    for (var member = 0u; member < members; member++) {
        let task = task_of(own.y * members + member);
        for (var first = 0u; first < task.rows; first += THREADS) {
            let row = streamed_row(task, first);
            let scores = score(KEY_SIDE, task, row);
            let grad_probabilities = score(VALUE_SIDE, task, row);
            if TRANSPOSED {
                let streamed = statistics_of(task.head, row);
                numbers_$strip = mat2x4(vec4(streamed.x), vec4(streamed.y));
            }
            workgroupBarrier();
            share_weights($strip, scores[$strip], grad_probabilities[$strip], numbers_$strip);
            step_rows[thread] = row;
            workgroupBarrier();
            accumulate(&key_sums, KEY_SIDE, task, first);
            if TRANSPOSED { accumulate(&value_sums, VALUE_SIDE, task, first); }
        }
    }
    store_strip(KEY_SIDE, $strip, key_sums[$strip], vec4(arguments.scale));
    if TRANSPOSED { store_strip(VALUE_SIDE, $strip, value_sums[$strip], vec4(1.0)); }
}
