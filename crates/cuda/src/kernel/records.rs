//! The structs that the host and the kernels share. A kernel that laid one out otherwise would not compile.
//!
//! A step reaches the device as one array of 32-bit *words*: a [`StepHeader`], and then the lists that it names.

use bytemuck::{Pod, Zeroable};
use verbatim_program::{MAX_CANDIDATES, MAX_LISTED_TOKENS, MAX_TOP_LOGPROBS};

use super::argument::DeviceType;

pub const MOST_PAGE_GROUPS: usize = 5;
pub const MOST_ATTENTION_KINDS: usize = 8;

/// Defines each `Name as NameInKernels { fields }` in Rust, and a function `header` that gives them in CUDA C++.
macro_rules! records {
    ($($(#[$doc:meta])* $name:ident as $device_name:ident {
        $($(#[$field_doc:meta])* $field:ident: $type:ty,)*
    })*) => {
        $(
            $(#[$doc])*
            #[derive(Debug, Clone, Copy, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name {
                $($(#[$field_doc])* pub $field: $type,)*
            }

            impl DeviceType for $name {
                const NAME: &'static str = stringify!($device_name);
            }
        )*

        /// The text of `records.cuh`.
        pub fn header() -> String {
            [$(definition::<$name>(&[$(Field::of::<$type>(stringify!($field))),*])),*].concat()
        }
    };
}

records! {
    /// `count` records, from word `first` of the step.
    List as List {
        first: u32,
        count: u32,
    }

    StepHeader as StepHeader {
        /// Of [`RowRecord`]s, [`PickRecord`]s and [`SegmentRecord`]s.
        rows: List,
        picks: List,
        segments: List,
        /// The address, in host memory, of an [`OutcomeRecord`] for each pick.
        outcomes: u64,
        /// The floats that the host supplies: for each n-gram node in turn, all its rows, padded to whole octets.
        supplied: List,
        /// For each row, the word where its given floats start, or `NONE`. Empty if no row is given.
        given: List,
        /// For each row, the three coordinates of its position, and then of as many before it as a rotation lags by.
        /// Empty if all are the position.
        places: List,
        /// The address of each adapter that the step uses, as two words.
        adapters: List,
        /// For all rows and then for the picked ones: a byte for each, which is the index of its adapter or else 255,
        /// padded to whole octets; and the [`AdapterBatch`]es.
        row_adapters: [List; 2],
        adapter_batches: [List; 2],
        /// The one word that kernels write. See `announce_input` in `kernels/adapter.cuh`.
        announced: u32,
        /// The largest rank among the step's adapters, in sixteens.
        adapter_steps: u32,
        /// For each kind of attention, its [`Piece`]s and then its [`Merge`]s.
        attention: [List; 2 * MOST_ATTENTION_KINDS],
    }

    /// Some rows that have one adapter. The places that are left hold [`NONE`](super::constants::NONE).
    AdapterBatch as AdapterBatch {
        /// Its address, with the low half first.
        adapter: [u32; 2],
        rows: [u32; 8],
    }

    /// An adapter's change to one member of a pack.
    ChangeRecord as Change {
        /// Where its two matrices lie in the adapter's memory, in units of 16 bytes. An interleaved pair has one `up`.
        down: u32,
        up: u32,
        /// Its rank in sixteens, or 0 if there is no change.
        steps: u32,
        /// The member's first tile of outputs.
        first_tile: u32,
    }

    RowRecord as Row {
        /// A token, or the complement of the index of a pick of the step before.
        token: i32,
        position: u32,
        segment: u32,
        /// The page that holds this row, in each page group.
        pages: [u32; MOST_PAGE_GROUPS],
    }

    SegmentRecord as Segment {
        first_row: u32,
        rows: u32,
        start: u32,
        slot: u32,
        /// Rows of the journal that come before the segment's own.
        kept: u32,
        /// How many of the last of all those rows are not folded into the stored state.
        tentative: u32,
        /// How many of the stream's positions were never stored in the slot's rings, before this segment and with it.
        /// A ring is indexed by position less that count, so a segment's last rows land just after the earlier rows
        /// that it reads, and never on them.
        skipped_before: u32,
        skipped: u32,
        /// For each page group, the word of the step where the stream's page 0 would be, modulo 2^32.
        page_tables: [u32; MOST_PAGE_GROUPS],
    }

    PickRecord as Pick {
        row: u32,
        /// The position that keys the noise.
        position: u32,
        temperature: f32,
        top_k: u32,
        top_p: f32,
        min_p: f32,
        /// The low half first.
        seed: [u32; 2],
        choice: u32,
        /// Of [`AdjustmentRecord`]s.
        adjustments: List,
        /// Of the mask's words. `first` is `NONE` if every token is allowed.
        allowed: List,
        top_logprobs: u32,
        /// A token to score, or `NONE`.
        score: u32,
        /// Of the tokens whose logprobs are wanted.
        listed: List,
        /// One if the logprobs are to be those of the distribution that is sampled.
        processed: u32,
    }

    AdjustmentRecord as Adjustment {
        token: u32,
        repetition: f32,
        offset: f32,
    }

    /// Some queries of one segment, and some of the keys that they see. A query is one head of one row, among the heads
    /// that share a cache head, and a tile is a page of keys.
    Piece as PieceRecord {
        first_query: u32,
        end_query: u32,
        /// A query's position is its row plus this, modulo 2^32.
        position_shift: u32,
        /// The end of the first query's sight. Where queries see later keys, they all see up to here.
        shared_end: u32,
        /// The word of the step where page 0 of the stream would be, modulo 2^32.
        pages: u32,
        first_tile: u32,
        /// Tiles from this one on are written in this step.
        fresh_tile: u32,
        end_tile: u32,
        /// Where the first span's first query goes among the partial results, which are `[span][query]`.
        /// `NONE` if the piece has all of its queries' keys, and so writes their output.
        partial: u32,
    }

    /// One query whose spans' results are at `partial`, `partial + stride`, and so on.
    Merge as Merge {
        query: u32,
        partial: u32,
        stride: u32,
        spans: u32,
    }

    /// One of a row's experts.
    Choice as Choice {
        expert: u32,
        weight: f32,
    }

    /// A tile of sorted rows that go to one expert.
    Batch as Batch {
        expert: u32,
        first_row: u32,
        rows: u32,
    }

    /// What the sampler knows of one chunk of logits.
    Summary as Summary {
        peak: f32,
        /// NaN if a logit is not finite.
        mass: f32,
        /// The largest adjusted logit and the winner of the chunk's race, each a `Ranked` of `kernels/picking.cuh`.
        best: u64,
        drawn: u64,
    }

    /// One row's candidates for the selector.
    Nominees as Nominees {
        /// Each a `Ranked`.
        entries: [u64; MAX_CANDIDATES],
        status: u32,
        /// The segment's first token, read before `walk` overwrites the picks that it may be among.
        anchor: u32,
    }

    /// What the sampler leaves for the host. The parts that a pick did not ask for are stale.
    OutcomeRecord as Outcome {
        status: u32,
        token: u32,
        logprob: f32,
        scored: f32,
        top_tokens: [u32; MAX_TOP_LOGPROBS],
        top_logprobs: [f32; MAX_TOP_LOGPROBS],
        /// The logprob of each listed token.
        listed: [f32; MAX_LISTED_TOKENS],
    }
}

/// The scale and the bias that finish one output's sum. Kernels read it as their own `float2`.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Finish {
    pub scale: f32,
    pub bias: f32,
}

impl DeviceType for Finish {
    const NAME: &'static str = "float2";
}

struct Field {
    name: &'static str,
    declaration: String,
    bytes: usize,
}

impl Field {
    fn of<T: DeviceType>(name: &'static str) -> Self {
        Self { name, declaration: T::declare(name), bytes: size_of::<T>() }
    }
}

/// A struct's definition, with assertions of its size and of each field's. `Pod` allows no padding, so those sizes fix
/// the fields' offsets.
fn definition<T: DeviceType>(fields: &[Field]) -> String {
    let (name, size) = (T::NAME, size_of::<T>());
    let members: String = fields.iter().map(|field| format!("  {};\n", field.declaration)).collect();
    let sizes: String =
        fields.iter().map(|field| format!(" && sizeof({name}::{}) == {}", field.name, field.bytes)).collect();
    format!(
        "struct {name} {{\n{members}}};\n\
         static_assert(sizeof({name}) == {size}{sizes}, \"the host lays out {name} otherwise\");\n"
    )
}
