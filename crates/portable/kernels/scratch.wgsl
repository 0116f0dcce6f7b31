// Floats in the scratch memory, which holds every activation.

fn load(at: u32) -> f32 { return as_float(scratch[at]); }
fn store(at: u32, value: f32) { scratch[at] = bits(value); }

// A row's token, which may be a pick of the step before.
fn token_of(row: u32) -> u32 {
    let record = row_at(row);
    if record.is_picked != 0u { return scratch[frame.earlier_tokens + record.token]; }
    return record.token;
}
