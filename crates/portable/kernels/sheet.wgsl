// Copies rows to a tower's sheet, or from it. The grid is [run of columns][row], and a thread has one column.
//
// It is no stage of `rowwise.wgsl`, where one workgroup could overwrite a row that another has yet to sum for a norm.

fn run(group: vec3u, thread: u32) {
    let column = group.x * THREADS + thread;
    if column >= parameters.width { return; }
    let own = parameters.rows + group.y * parameters.rows_stride + column;
    let on_sheet = (row_at(group.y).position * parameters.every + parameters.first) * parameters.sheet_width + column;
    if parameters.is_stashed != 0u { sheet[on_sheet] = scratch[own]; } else { scratch[own] = sheet[on_sheet]; }
}
