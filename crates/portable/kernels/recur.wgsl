// Linear recurrences, token by token for prompts too. The grid is [value head][segment].
//
// The columns of a head's state never mix, so a thread takes one of them through all rows, with chains along the key.
// In a slot, each head has its state as [key][column], and then a journal of tentative rows: their decays, strength, key
// and value.

var<private> column_state: array<f32, KEY_WIDTH>;

// Where a row's inputs for one head start: in the journal, or in the scratch.
struct Update { is_journalled: bool, decay: u32, strength: u32, key: u32, value: u32, query: u32 }

fn input_of(update: Update, at: u32) -> f32 {
    if update.is_journalled { return state[at]; }
    return load(at);
}

fn entry_words() -> u32 { return DECAYS + 1u + KEY_WIDTH + parameters.value_width; }

fn journalled(entry: u32) -> Update {
    let key = entry + DECAYS + 1u;
    return Update(true, entry, entry + DECAYS, key, key + KEY_WIDTH, key);
}

fn of_row(row: u32, head: u32) -> Update {
    let key_column = head / parameters.sharers * KEY_WIDTH;
    return Update(
        false,
        parameters.log_decay + row * parameters.log_decay_stride + head * DECAYS,
        parameters.strength + row * parameters.strength_stride + head,
        parameters.key + row * parameters.key_stride + key_column,
        parameters.value + row * parameters.value_stride + head * parameters.value_width,
        parameters.query + row * parameters.query_stride + key_column,
    );
}

// Folds a row into the thread's column, and returns its output.
fn fold_in(update: Update, column: u32) -> f32 {
    // One decay is applied on the way. Decays of their own for the state's rows take a pass first.
    var decay = opaque(bits(1f));
    if DECAYS == 1u {
        decay = scalar_exponential(input_of(update, update.decay));
    } else {
        for (var i = 0u; i < KEY_WIDTH; i++) { column_state[i] = mul(column_state[i], exponential(input_of(update, update.decay + i))); }
    }
    var error = input_of(update, update.value + column);
    if IS_DELTA {
        var recalled = zero();
        for (var i = 0u; i < KEY_WIDTH; i++) { recalled = mad(column_state[i], input_of(update, update.key + i), recalled); }
        error = sub(error, mul(decay, recalled));
    }
    let change = mul(input_of(update, update.strength), error);
    var sum = zero();
    for (var i = 0u; i < KEY_WIDTH; i++) {
        column_state[i] = mad(input_of(update, update.key + i), change, mul(column_state[i], decay));
        sum = mad(column_state[i], input_of(update, update.query + i), sum);
    }
    return sum;
}

fn run(group: vec3u, thread: u32) {
    let head = group.x;
    let segment = segment_at(group.y);
    let width = parameters.value_width;
    let own = segment.slot * parameters.slot_words + head * parameters.head_words;
    let journal = own + KEY_WIDTH * width;
    let firm = segment.rows - segment.tentative;
    for (var column = thread; column < width; column += THREADS) {
        for (var i = 0u; i < KEY_WIDTH; i++) { column_state[i] = select(state[own + i * width + column], zero(), segment.start == 0u); }
        for (var entry = 0u; entry < segment.kept; entry++) { fold_in(journalled(journal + entry * entry_words()), column); }
        for (var row = 0u; row <= segment.rows; row++) {
            if row == firm {
                for (var i = 0u; i < KEY_WIDTH; i++) { state[own + i * width + column] = column_state[i]; }
            }
            if row < segment.rows {
                let sum = fold_in(of_row(segment.first_row + row, head), column);
                store(parameters.output + (segment.first_row + row) * parameters.output_stride + head * width + column, sum);
            }
        }
    }
    storageBarrier();
    for (var entry = 0u; entry < segment.tentative; entry++) {
        let source = of_row(segment.first_row + firm + entry, head);
        let copy = journalled(journal + entry * entry_words());
        if thread == 0u { state[copy.strength] = load(source.strength); }
        for (var i = thread; i < DECAYS; i += THREADS) { state[copy.decay + i] = load(source.decay + i); }
        for (var i = thread; i < KEY_WIDTH; i += THREADS) { state[copy.key + i] = load(source.key + i); }
        for (var i = thread; i < width; i += THREADS) { state[copy.value + i] = load(source.value + i); }
    }
}
