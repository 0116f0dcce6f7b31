//! Every file that a kernel may include: those in `kernels/`, which are embedded in the binary, and the generated ones.

use std::fmt::Write;
use std::sync::LazyLock;

use super::{constants, entries, records};

macro_rules! embedded {
    ($($name:literal),* $(,)?) => { [$(($name, include_str!(concat!("../../kernels/", $name)).to_owned())),*] };
}

/// Each file's name and text.
pub static FILES: LazyLock<Vec<(&str, String)>> = LazyLock::new(|| {
    let written = embedded![
        "adapter.cuh",
        "angles.cu",
        "attention.cu",
        "ceilings.cu",
        "common.cuh",
        "embed.cu",
        "epilogue.cuh",
        "expand.cuh",
        "floats.cuh",
        "fp8.cu",
        "fp8.cuh",
        "grouped.cuh",
        "gates.cu",
        "gather.cuh",
        "heads.cu",
        "indexer.cu",
        "jobs.cuh",
        "maths.cuh",
        "merge.cu",
        "picking.cuh",
        "product.cu",
        "recur.cu",
        "report.cu",
        "ring.cuh",
        "route.cu",
        "rowwise.cuh",
        "sample.cu",
        "select.cu",
        "share.cu",
        "share.cuh",
        "shrink.cu",
        "spans.cuh",
        "table.cuh",
        "tensor.cuh",
        "weights.cuh",
        "wide_norm.cu",
    ];
    let generated = [
        ("constants.cuh", constants::header()),
        ("parameters.cuh", entries::header()),
        ("records.cuh", records::header()),
        ("wgmma.cuh", wgmma_header()),
    ];
    written.into_iter().chain(generated).collect()
});

/// The widths of the products that kernels ask for.
pub const PRODUCT_WIDTHS: [usize; 10] = [8, 16, 32, 64, 72, 96, 128, 176, 192, 256];

/// For each width, `wgmma` in bf16 and in FP8 with its first operand in registers; and one with it in shared memory, for
/// a tile of scores. Unless `keep` is set, the sums start from zero.
fn wgmma_header() -> String {
    let list = |count: usize, item: &dyn Fn(usize) -> String| (0..count).map(item).collect::<Vec<_>>().join(", ");
    // The operands of an `asm` are numbered in order, and the sums come first.
    let numbered = |first: usize, count: usize| list(count, &|index| format!("%{}", first + index));
    let outputs = |count: usize| list(count, &|index| format!("\"+f\"(sums[{index}])"));
    let mut text = String::new();
    for columns in PRODUCT_WIDTHS {
        let count = columns / 2;
        let operands = format!("{{{}}}, {{{}}}, %{}", numbered(0, count), numbered(count, 4), count + 4);
        let (keep, transposed, outputs) = (count + 5, count + 6, outputs(count));
        let _ = writeln!(
            text,
            r#"template <int TRANSPOSED> DEVICE void wgmma(float (&sums)[{count}], const u32 (&a)[4], u64 b, u32 keep) {{
  asm volatile("{{ .reg .pred keep; setp.ne.u32 keep, %{keep}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.bf16.bf16 {operands}, keep, 1, 1, %{transposed}; }}"
               : {outputs} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(keep), "n"(TRANSPOSED));
}}
DEVICE void wgmma_fp8(float (&sums)[{count}], const u32 (&a)[4], u64 b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k32.f32.e4m3.e4m3 {operands}, 1, 1, 1;"
               : {outputs} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}}"#
        );
    }
    let (sums, outputs) = (numbered(0, 32), outputs(32));
    let _ = writeln!(
        text,
        r#"DEVICE void wgmma(float (&sums)[32], u64 a, u64 b, u32 keep) {{
  asm volatile("{{ .reg .pred keep; setp.ne.u32 keep, %34, 0;"
               "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {{{sums}}}, %32, %33, keep, 1, 1, 0, 0; }}"
               : {outputs} : "l"(a), "l"(b), "r"(keep));
}}"#
    );
    text
}
