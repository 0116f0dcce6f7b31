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
        "angles.cu",
        "attention.cu",
        "ceilings.cu",
        "common.cuh",
        "embed.cu",
        "floats.cuh",
        "recur.cu",
        "route.cu",
        "maths.cuh",
        "merge.cu",
        "picking.cuh",
        "product.cu",
        "ring.cuh",
        "rowwise.cuh",
        "sample.cu",
        "select.cu",
        "spans.cuh",
        "table.cuh",
        "tensor.cuh",
        "weights.cuh",
    ];
    let generated = [
        ("constants.cuh", constants::header()),
        ("parameters.cuh", entries::header()),
        ("records.cuh", records::header()),
        ("wgmma.cuh", wgmma_header()),
    ];
    written.into_iter().chain(generated).collect()
});

/// `wgmma` with its first operand in registers for each tile width, and in shared memory for a tile of scores.
fn wgmma_header() -> String {
    let list = |count: usize, item: &dyn Fn(usize) -> String| (0..count).map(item).collect::<Vec<_>>().join(", ");
    let parts = |columns: usize| {
        let count = columns / 2;
        let sums = list(count, &|index| format!("%{index}"));
        let instruction = format!("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.bf16.bf16 {{{sums}}}");
        (count, instruction, list(count, &|index| format!("\"+f\"(sums[{index}])")))
    };
    let mut text = String::new();
    for columns in [8, 16, 32, 64, 96, 128, 176, 192, 256] {
        let (count, instruction, sums) = parts(columns);
        let (a, b, transposed) = (list(4, &|index| format!("%{}", count + index)), count + 4, count + 5);
        let _ = writeln!(
            text,
            r#"template <int TRANSPOSED> DEVICE void wgmma(float (&sums)[{count}], const u32 (&a)[4], u64 b) {{
  asm volatile("{instruction}, {{{a}}}, %{b}, 1, 1, 1, %{transposed};"
               : {sums} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(TRANSPOSED));
}}"#
        );
    }
    let (_, instruction, sums) = parts(64);
    let _ = writeln!(
        text,
        r#"DEVICE void wgmma(float (&sums)[32], u64 a, u64 b, u32 keep) {{
  asm volatile("{{ .reg .pred keep; setp.ne.u32 keep, %34, 0; {instruction}, %32, %33, keep, 1, 1, 0, 0; }}"
               : {sums} : "l"(a), "l"(b), "r"(keep));
}}"#
    );
    text
}
