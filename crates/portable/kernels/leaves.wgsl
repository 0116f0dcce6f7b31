// The parts of which `lower/formula.rs` writes the value of one column of one row. `start` and `stride` count words.

fn element(start: u32, stride: u32, row: u32, column: u32) -> f32 { return load(start + row * stride + column); }

// One of the dispatch's constants, which repeat after `length` columns.
fn listed(start: u32, length: u32, column: u32) -> f32 { return as_float(constants[start + column % length]); }

// The bias of a product that adapters may change.
fn unless_adapted(bias: f32) -> f32 { return select(bias, negative_zero(), frame.has_adapters != 0u); }

fn listed_by_row(start: u32, width: u32, row: u32, column: u32) -> f32 { return as_float(constants[start + row * width + column]); }

fn listed_column(start: u32, column: u32) -> u32 { return constants[start + column]; }

fn row_of_pick(pick: u32) -> u32 { return pick_at(pick).row; }

// The column that turns with this one, or itself if it passes through.
fn partner(head_width: u32, pairs: u32, column: u32) -> u32 {
    let place = column % head_width;
    return select(select(column, column - pairs, place < 2u * pairs), column + pairs, place < pairs);
}

// A table of angles has each row's cosines, and then its sines.
fn rotated(own: f32, other: f32, angles: u32, head_width: u32, pairs: u32, row: u32, column: u32) -> f32 {
    let place = column % head_width;
    if place >= 2u * pairs { return own; }
    let at = step_table(angles) + 2u * pairs * row + place % pairs;
    let along = mul(own, as_float(words[at]));
    let across = mul(other, as_float(words[at + pairs]));
    return select(add(along, across), sub(along, across), place < pairs);
}

// Folds the summaries of `attend.wgsl`, and divides by their mass. `sinks` lists a further score for each head.
fn merged(summaries: u32, pages: u32, heads: u32, head_width: u32, sinks: u32, row: u32, column: u32) -> f32 {
    let parts = attention_parts(pages);
    let head = column / head_width;
    var largest = lowest();
    var mass = zero();
    var sum = zero();
    for (var part = 0u; part < parts; part++) {
        let at = summaries + ((row * heads + head) * parts + part) * (SUMMARY_HEADER + head_width);
        let fresh = vec3(load(at + LARGEST), load(at + MASS), load(at + SUMMARY_HEADER + column % head_width));
        if scratch[at + SEEN] != 0u {
            let fold = fold_of(largest, fresh.x);
            largest = fold.largest;
            mass = folded(fold, mass, fresh.y);
            sum = folded(fold, sum, fresh.z);
        }
    }
    if sinks != NONE { mass = add(mass, scalar_exponential(sub(as_float(constants[sinks + head]), largest))); }
    return divide(sum, mass);
}

fn expert_of(choices: u32, choice: u32) -> u32 { return scratch[choices + choice * CHOICE_WORDS]; }

// One chain over the results of a row's experts, in ascending order. `biases` lists a row for each expert.
fn combined(choices: u32, count: u32, results: u32, stride: u32, biases: u32, width: u32, row: u32, column: u32) -> f32 {
    var sum = zero();
    for (var choice = row * count; choice < (row + 1u) * count; choice++) {
        let at = choices + choice * CHOICE_WORDS;
        var result = element(results, stride, choice, column);
        if biases != NONE { result = add(result, listed_by_row(biases, width, scratch[at], column)); }
        sum = select(sum, mad(load(at + 3u), result, sum), scratch[at + 1u] != 0u);
    }
    return sum;
}

// What the step before carried for the pick that is this row's token.
fn carried(stride: u32, row: u32, column: u32) -> f32 { return element(frame.earlier_carry, stride, row_at(row).token, column); }

// `places` lists for each token its column of the input, or NONE.
fn spread(start: u32, stride: u32, places: u32, unscored: f32, row: u32, column: u32) -> f32 {
    let place = constants[places + column];
    if place == NONE { return unscored; }
    return element(start, stride, row, place);
}

// `DraftOp::SegmentConv`, where `group` columns share each dynamic weight.
fn segment_conv(input: u32, input_stride: u32, dynamic: u32, dynamic_stride: u32, base: u32, taps: u32, width: u32, group: u32, row: u32, column: u32) -> f32 {
    let rows_before = row - segment_at(row_at(row).segment).first_row;
    var sum = zero();
    for (var tap = 0u; tap < min(taps, rows_before + 1u); tap++) {
        let weight = add(listed_by_row(base, width, tap, column), element(dynamic, dynamic_stride, row, (tap * width + column) / group));
        sum = mad(weight, element(input, input_stride, row - tap, column), sum);
    }
    return sum;
}

// The row of a node that the host has supplied in a table of the step.
fn supplied(table: u32, width: u32, row: u32, column: u32) -> f32 { return as_float(words[step_table(table) + row * width + column]); }

// The row that the step gives, if it gives this one. Its table has for each row where that starts, or NONE.
fn given(table: u32, otherwise: f32, row: u32, column: u32) -> f32 {
    let start = words[step_table(table) + row];
    if start == NONE { return otherwise; }
    return as_float(words[start + column]);
}

// From a buffer in which each row has its heads side by side, for one with a row for each head, and the reverse.
fn split_by_head(start: u32, stride: u32, heads: u32, width: u32, row: u32, column: u32) -> f32 {
    return element(start, stride, row / heads, row % heads * width + column);
}

fn joined_heads(start: u32, stride: u32, heads: u32, width: u32, row: u32, column: u32) -> f32 {
    return element(start, stride, row * heads + column / width, column % width);
}

// `verbatim_program::Mix`, for branches of `width` columns.
fn mixed(input: u32, stride: u32, weights: u32, weights_stride: u32, sources: u32, results: u32, width: u32, row: u32, column: u32) -> f32 {
    var sum = negative_zero();
    for (var source = 0u; source < sources; source++) {
        var weight = 1f;
        if weights != NONE { weight = element(weights, weights_stride, row, source * results + column / width); }
        sum = mad(weight, element(input, stride, row, source * width + column % width), sum);
    }
    return sum;
}
