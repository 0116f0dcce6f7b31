//! Puts a kernel's WGSL together: shared files, constants, and declarations that are written from the host's side.
//!
//! Every kernel has `frame` and `words`, which describe the slice of a step, and `parameters`, which are its dispatch's
//! own numbers. It starts in its `run(workgroup, thread)`. Shapes and places are parameters wherever speed allows, so that
//! all layers share a few compiled kernels.

pub mod records;
mod unroll;

use std::borrow::Cow;
use std::fmt::Write;

use verbatim_program::PAGE_TOKENS;

use crate::arithmetic::{BLOCK, LANES, SPAN};

/// The words of a block of int8 inputs: its codes, and then its scale and sums.
pub const BLOCK_WORDS: usize = BLOCK / 4 + 4;
/// The words of one choice of an expert; see `route.wgsl`.
pub const CHOICE_WORDS: usize = 4;
/// The words of a summary of attention that come before its values.
pub const SUMMARY_HEADER: usize = 4;

macro_rules! files {
    ($($variant:ident $name:literal,)*) => {
        /// A file of the `kernels` folder.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum File { $($variant,)* }

        impl File {
            #[cfg(test)]
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn text(self) -> &'static str {
                match self { $(Self::$variant => include_str!(concat!("../../kernels/", $name, ".wgsl")),)* }
            }
        }
    };
}

files! {
    Activations "activations",
    Adapter "adapter",
    Attend "attend",
    Blocks "blocks",
    Cache "cache",
    Candidates "candidates",
    Ceilings "ceilings",
    Choose "choose",
    Conv "conv",
    Embed "embed",
    Floats "floats",
    Functions "functions",
    GateSums "gate_sums",
    Gates "gates",
    Gather "gather",
    Index "index",
    Integers "integers",
    Leaves "leaves",
    Noise "noise",
    Numbers "numbers",
    Outcomes "outcomes",
    Path "path",
    Pool "pool",
    Probe "probe",
    Product "product",
    ProductFloats "product_floats",
    ProductNarrow "product_narrow",
    ProductWide "product_wide",
    Ranking "ranking",
    Recur "recur",
    Registers "registers",
    Route "route",
    Rowwise "rowwise",
    Sample "sample",
    Scratch "scratch",
    Sheet "sheet",
    Step "step",
    TilesHeads "tiles_heads",
    TilesPlain "tiles_plain",
    TilesRouted "tiles_routed",
    Weights "weights",
}

/// The value of a WGSL `const`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Constant {
    Count(usize),
    Signed(i32),
    Flag(bool),
    Words([u32; 4]),
}

/// A buffer, as a kernel declares it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Declaration {
    pub name: &'static str,
    pub element: &'static str,
    pub is_writable: bool,
}

/// A change to the text of one file, which plants a fault.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Edit {
    pub file: File,
    pub from: &'static str,
    pub to: &'static str,
}

/// All that decides a kernel's source.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub threads: usize,
    /// Besides `numbers.wgsl`. The last one has `run`.
    pub files: Vec<File>,
    pub constants: Vec<(&'static str, Constant)>,
    pub parameters: Vec<Cow<'static, str>>,
    /// They follow the parameters in bind group 1.
    pub buffers: Vec<Declaration>,
    pub generated: String,
    pub edit: Option<Edit>,
}

/// The constants that every kernel has.
const SHARED_CONSTANTS: [(&str, usize); 13] = [
    ("NONE", records::NONE as usize),
    ("LANES", LANES),
    ("BLOCK", BLOCK),
    ("SPAN", SPAN),
    ("PAGE_TOKENS", PAGE_TOKENS),
    ("BLOCK_WORDS", BLOCK_WORDS),
    ("CHOICE_WORDS", CHOICE_WORDS),
    ("SUMMARY_HEADER", SUMMARY_HEADER),
    ("OUTCOME_WORDS", records::OUTCOME_WORDS),
    ("OUTCOME_STRIDE", records::OUTCOME_STRIDE),
    ("PICKED", records::PICKED as usize),
    ("NON_FINITE", records::NON_FINITE as usize),
    ("NOTHING_ALLOWED", records::NOTHING_ALLOWED as usize),
];

const ENTRY_POINT: &str = "
@group(0) @binding(0) var<uniform> frame: Frame;
@group(0) @binding(1) var<storage, read> words: array<u32>;
@group(0) @binding(2) var<storage, read> adapters: array<u32>;
@group(1) @binding(0) var<uniform> parameters: Parameters;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    opaque_zero = frame.zero;
    run(group, thread);
}
";

impl Kernel {
    pub fn new(threads: usize, files: &[File]) -> Self {
        let (constants, parameters, buffers, generated) = Default::default();
        Self { threads, files: files.to_vec(), constants, parameters, buffers, generated, edit: None }
    }

    /// The file that it starts in.
    pub fn name(&self) -> String {
        format!("{:?}", self.files.last().unwrap_or(&File::Numbers))
    }

    /// The same kernel with the edit, if that is to one of its files.
    pub fn edited(&self, edit: Option<Edit>) -> Self {
        Self { edit: edit.filter(|edit| edit.file == File::Numbers || self.files.contains(&edit.file)), ..self.clone() }
    }

    pub fn source(&self) -> String {
        let mut text = self.declarations() + ENTRY_POINT + &records::declarations() + &self.generated;
        if self.files.contains(&File::Outcomes) {
            text += &records::outcome_writer();
        }
        for &file in [File::Numbers].iter().chain(&self.files) {
            match self.edit.filter(|edit| edit.file == file) {
                Some(edit) => text += &file.text().replace(edit.from, edit.to),
                None => text += file.text(),
            }
        }
        let value_of = |name: &str| {
            self.constants.iter().find_map(|&(known, constant)| match constant {
                Constant::Count(count) if known == name => Some(count),
                _ => None,
            })
        };
        unroll::unroll(&text, &value_of)
    }

    fn declarations(&self) -> String {
        let mut text = String::new();
        let shared = SHARED_CONSTANTS.into_iter().chain([("THREADS", self.threads)]);
        for (name, constant) in shared.map(|(name, count)| (name, Constant::Count(count))).chain(self.constants.clone())
        {
            _ = match constant {
                Constant::Count(count) => writeln!(text, "const {name} = {count}u;"),
                Constant::Signed(number) => writeln!(text, "const {name} = {number}i;"),
                Constant::Flag(flag) => writeln!(text, "const {name} = {flag};"),
                Constant::Words([x, y, z, w]) => writeln!(text, "const {name} = vec4({x}u, {y}u, {z}u, {w}u);"),
            };
        }
        // A struct may not be empty.
        let parameters: String = self.parameters.iter().map(|name| format!("{name}: u32, ")).collect();
        _ = writeln!(text, "struct Parameters {{ {parameters}end: u32 }}");
        for (binding, Declaration { name, element, is_writable }) in (1..).zip(&self.buffers) {
            let access = if *is_writable { "read_write" } else { "read" };
            _ = writeln!(text, "@group(1) @binding({binding}) var<storage, {access}> {name}: array<{element}>;");
        }
        text
    }
}
