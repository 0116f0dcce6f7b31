//! The records that the host and the kernels share. Each is defined once, here, and its WGSL is written from that.

use std::fmt::Write;

use bytemuck::{Pod, Zeroable};
use verbatim_program::{MAX_LISTED_TOKENS, MAX_TOP_LOGPROBS};

/// A word that names nothing.
pub const NONE: u32 = u32::MAX;

pub const PICKED: u32 = 0;
pub const NON_FINITE: u32 = 1;
pub const NOTHING_ALLOWED: u32 = 2;

pub const OUTCOME_WORDS: usize = size_of::<Outcome>() / 4;
/// An [`Outcome`], and room for its reported tokens, each with its logprob.
pub const OUTCOME_STRIDE: usize = OUTCOME_WORDS + 2 * MAX_LISTED_TOKENS;
const _: () = assert!(MAX_LISTED_TOKENS >= MAX_TOP_LOGPROBS);

/// A record's name, and its fields with their types.
type Definition = (&'static str, &'static [(&'static str, &'static str)]);

macro_rules! records {
    ($($(#[$about:meta])* $name:ident { $($(#[$about_field:meta])* $field:ident: $kind:ident,)* })*) => {
        $(
            $(#[$about])*
            #[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $($(#[$about_field])* pub $field: $kind,)* }
        )*

        const DEFINITIONS: &[Definition] = &[$((stringify!($name), &[$((stringify!($field), stringify!($kind)),)*]),)*];
    };
}

records! {
    /// The start of a slice's words. Kernels see it as a uniform.
    Frame {
        /// What pins are made with.
        zero: u32,
        rows: u32,
        picks: u32,
        /// Whether any segment has an adapter, so that `adapter.wgsl` runs and adds the biases.
        has_adapters: u32,
        /// These four are places in the slice's words.
        row_records: u32,
        pick_records: u32,
        segment_records: u32,
        tables: u32,
        /// These three are the places in the scratch for the slice's first pick.
        outcomes: u32,
        tokens: u32,
        carry: u32,
        /// These two are those of the first pick of the step before.
        earlier_tokens: u32,
        earlier_carry: u32,
    }

    Row {
        /// An id, or if `is_picked` the index of a pick of the step before.
        token: u32,
        is_picked: u32,
        position: u32,
        /// The first later position that it does not see in two-way attention.
        picture_end: u32,
        segment: u32,
    }

    Segment {
        first_row: u32,
        rows: u32,
        start: u32,
        tentative: u32,
        slot: u32,
        kept: u32,
        first_pick: u32,
        picks: u32,
        /// Where its adapter starts, or [`NONE`].
        adapter: u32,
    }

    /// Lists are places in the slice's words, or [`NONE`].
    Pick {
        row: u32,
        /// Of the noise.
        position: u32,
        seed_low: u32,
        seed_high: u32,
        choice: u32,
        /// 0 is greedy.
        inverse_temperature: f32,
        top_k: u32,
        /// In units of 2^-32, or [`NONE`].
        top_p: u32,
        min_p: f32,
        mask: u32,
        mask_words: u32,
        adjustments: u32,
        adjustment_count: u32,
        score: u32,
        listed: u32,
        /// How many tokens are listed, or else how many of the likeliest are wanted.
        reported: u32,
        is_processed: u32,
    }

    Adjustment {
        token: u32,
        repetition: f32,
        offset: f32,
    }

    Outcome {
        status: u32,
        token: u32,
        logprob: f32,
        is_scored: u32,
        scored: f32,
        reported: u32,
    }
}

/// For each record, its struct, and `read_<name>(list, index)`, which reads one from the slice's words.
pub fn declarations() -> String {
    let mut text = String::new();
    for (name, fields) in DEFINITIONS {
        let members: Vec<_> = fields.iter().map(|(field, kind)| format!("{field}: {kind}")).collect();
        let read = |(index, (_, kind)): (usize, &(&str, &str))| format!("bitcast<{kind}>(words[at + {index}u])");
        let reads: Vec<_> = fields.iter().enumerate().map(read).collect();
        let (reader, words) = (name.to_lowercase(), fields.len());
        _ = writeln!(text, "struct {name} {{ {} }}", members.join(", "));
        _ = writeln!(text, "fn read_{reader}(list: u32, index: u32) -> {name} {{");
        _ = writeln!(text, "    let at = list + index * {words}u;\n    return {name}({});\n}}", reads.join(", "));
    }
    text
}

/// `write_outcome(at, outcome)`, which stores one in the scratch.
pub fn outcome_writer() -> String {
    let (_, fields) = DEFINITIONS.iter().find(|(name, _)| *name == "Outcome").expect("it is defined above");
    let write = |(index, (field, _)): (usize, &(&str, &str))| {
        format!("    scratch[at + {index}u] = bitcast<u32>(outcome.{field});\n")
    };
    format!(
        "fn write_outcome(at: u32, outcome: Outcome) {{\n{}}}\n",
        fields.iter().enumerate().map(write).collect::<String>()
    )
}
