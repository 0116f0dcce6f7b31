//! Deliberate faults that the kernel contract must catch. Each is an edit to the text of a kernel, so the real kernels
//! hold no trace of them, and only [`Portable::controls`](crate::Portable::controls) can apply one.

use crate::kernel::{Edit, File};

pub struct Fault {
    pub name: &'static str,
    /// A filter for the cases that must catch it.
    pub cases: &'static str,
    pub edit: Edit,
}

const fn fault(name: &'static str, cases: &'static str, file: File, [from, to]: [&'static str; 2]) -> Fault {
    Fault { name, cases, edit: Edit { file, from, to } }
}

pub const FAULTS: [Fault; 16] = [
    fault(
        "a dropped last block",
        "linear/bf16/50x72/accuracy",
        File::ProductFloats,
        ["parameters.blocks * PIECES_IN_BLOCK", "(parameters.blocks - 1u) * PIECES_IN_BLOCK"],
    ),
    fault(
        "a half-precision sum",
        "integers/bf16/wide-sums",
        File::ProductFloats,
        ["x.x, sum)", "x.x, as_float(narrow_to_bf16(sum) << 16u))"],
    ),
    fault(
        "a product of few rows that rounds its scales otherwise",
        "linear/q4g64/64x64/width",
        File::ProductNarrow,
        ["lane], mul(scale.x, x.x), sum)", "lane], mul(scale.x, add(x.x, mul(x.x, 1e-7f))), sum)"],
    ),
    fault(
        "a round that is summed by itself",
        "linear/q4g64/33x14336/width",
        File::ProductNarrow,
        ["sum = extend_chain(sum, thread / LANES,", "sum = sum + extend_chain(zero(), thread / LANES,"],
    ),
    fault(
        "an unmasked key",
        "attend/1x1x32/full/width",
        File::Attend,
        ["< ends); }", "< min(ends + 1u, ends.wwww)); }"],
    ),
    fault(
        "a mask that multiplies by zero",
        "attend/2x3x64/full/non-finite",
        File::Attend,
        ["sums), sees(position));", "sums), true);"],
    ),
    fault(
        "a window one key too wide",
        "attend/2x2x64/window20/accuracy",
        File::Attend,
        ["vec4(parameters.window))", "vec4(parameters.window) + u32(positions.x % PAGE_TOKENS > 40u))"],
    ),
    fault(
        "spans that are merged without rescaling",
        "attend/2x3x64/full/accuracy",
        File::Leaves,
        ["sum = folded(fold, sum, fresh.z);", "sum = add(sum, fresh.z);"],
    ),
    fault(
        "a picture that sees no later key",
        "picture/two-way/window20/pictures",
        File::Attend,
        ["parameters.sees_picture != 0u", "false"],
    ),
    fault("a block's first patch recalled for all", "tower/pooled", File::Sheet, [" + parameters.first)", ")"]),
    fault("a slot that is not cleared", "recur/delta/2x32x4x16/stale", File::Recur, ["segment.start == 0u", "false"]),
    fault(
        "tentative rows folded at once",
        "recur/delta/2x32x4x16/rollback",
        File::Recur,
        ["row == firm", "row == segment.rows"],
    ),
    fault("kept rows forgotten", "conv/50x2/rollback", File::Conv, ["segment.kept + index", "index"]),
    fault(
        "routing ties to the higher expert",
        "route/2of8/accuracy",
        File::Route,
        ["& (other < expert))", "& (other > expert))"],
    ),
    fault(
        "noise keyed by the row in the step",
        "sampler/50/pick-invariance",
        File::Noise,
        ["pick.position", "pick.row"],
    ),
    fault(
        "a top-k that admits too many",
        "sampler/50/picks",
        File::Sample,
        ["vec2(pick.top_k, 0u)", "vec2(2u * pick.top_k, 0u)"],
    ),
];
