// What kernels know of the slice of a step that they run. `records.rs` declares the records, and `encode.rs` fills them.

fn row_at(index: u32) -> Row { return read_row(frame.row_records, index); }
fn pick_at(index: u32) -> Pick { return read_pick(frame.pick_records, index); }
fn segment_at(index: u32) -> Segment { return read_segment(frame.segment_records, index); }

// Where the `StepTable` with this index starts in `words`.
fn step_table(index: u32) -> u32 { return words[frame.tables + index]; }

// A table of pages has the number of parts into which attention cuts each query's keys, and then for each segment
// where its page 0 would be listed.
fn attention_parts(pages: u32) -> u32 { return words[step_table(pages)]; }
fn page_list(pages: u32, segment: u32) -> u32 { return words[step_table(pages) + 1u + segment]; }
fn page_of(list: u32, position: u32) -> u32 { return words[list + position / PAGE_TOKENS]; }
