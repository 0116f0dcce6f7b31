// Causal depthwise convolutions. The grid is [run of channels][segment], and a thread takes one channel through all rows.
//
// A slot holds a history of inputs: the last `taps - 1` firm rows, and then the tentative rows. Keeping `k` of those just
// moves the window on by `k`.

var<private> segment: Segment;
var<private> channel: u32;

fn history(row: u32) -> u32 { return segment.slot * parameters.slot_words + row * parameters.channels + channel; }

// The window, and then the segment's rows.
fn source(index: u32) -> f32 {
    let past = parameters.taps - 1u;
    if index >= past { return load(parameters.input + (segment.first_row + index - past) * parameters.input_stride + channel); }
    return select(state[history(segment.kept + index)], zero(), segment.start == 0u);
}

fn run(group: vec3u, thread: u32) {
    channel = group.x * THREADS + thread;
    if channel >= parameters.channels { return; }
    segment = segment_at(group.y);
    var bias = zero();
    if parameters.bias != NONE { bias = as_float(constants[parameters.bias + channel]); }
    for (var row = 0u; row < segment.rows; row++) {
        var sum = bias;
        for (var tap = 0u; tap < parameters.taps; tap++) {
            sum = mad(as_float(constants[parameters.weight + channel * parameters.taps + tap]), source(row + tap), sum);
        }
        store(parameters.output + (segment.first_row + row) * parameters.output_stride + channel, sum);
    }
    // Each row of the history comes from itself or a later one, so it can be moved in place.
    let firm = segment.rows - segment.tentative;
    for (var row = 0u; row < parameters.taps - 1u + segment.tentative; row++) { state[history(row)] = source(firm + row); }
}
