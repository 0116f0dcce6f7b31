//! Each kernel in `kernels/`, and the parameters that it takes.
//!
//! A kernel's signature names a macro, such as `PRODUCT_PARAMETERS`, which is written from the struct here. So the
//! names, types and order of parameters have this one definition. The row-wise kernels write their own signatures.

use std::marker::PhantomData;

use verbatim_program::RowSet;

use super::argument::{Access, Argument, Parameter, Pointer};
use super::records::{Batch, Choice, Finish, Nominees, Summary};

/// A kernel's file and name, typed by its arguments.
pub struct KernelEntry<A> {
    pub file: &'static str,
    pub name: &'static str,
    arguments: PhantomData<A>,
}

const fn entry<A>(file: &'static str, name: &'static str) -> KernelEntry<A> {
    KernelEntry { file, name, arguments: PhantomData }
}

pub const ANGLES: KernelEntry<AnglesArguments> = entry("angles.cu", "angles");
pub const EMBED: KernelEntry<EmbedArguments> = entry("embed.cu", "embed");
pub const ROUND_INPUTS: KernelEntry<RoundInputsArguments> = entry("fp8.cu", "round_inputs");
pub const PRODUCT: KernelEntry<ProductArguments> = entry("product.cu", "product");
pub const SHRINK: KernelEntry<ShrinkArguments> = entry("shrink.cu", "shrink");
pub const ATTENTION: KernelEntry<AttentionArguments> = entry("attention.cu", "attention");
pub const MERGE: KernelEntry<MergeArguments> = entry("merge.cu", "merge");
pub const SCORE: KernelEntry<ScoreArguments> = entry("indexer.cu", "score");
pub const CHOOSE: KernelEntry<ChooseArguments> = entry("indexer.cu", "choose");
pub const HEAD_PRODUCT: KernelEntry<HeadProductArguments> = entry("heads.cu", "head_product");
pub const PROJECT: KernelEntry<ProjectArguments> = entry("gates.cu", "project");
pub const BALANCE: KernelEntry<BalanceArguments> = entry("gates.cu", "balance");
pub const NORM_FACTOR: KernelEntry<NormFactorArguments> = entry("wide_norm.cu", "norm_factor");
pub const RECUR: KernelEntry<RecurArguments> = entry("recur.cu", "recur");
pub const ROUTE: KernelEntry<RouteArguments> = entry("route.cu", "route");
pub const DISPATCH: KernelEntry<DispatchArguments> = entry("route.cu", "dispatch");
pub const SURVEY: KernelEntry<SampleArguments> = entry("sample.cu", "survey");
pub const DRAW: KernelEntry<SampleArguments> = entry("sample.cu", "draw");
pub const DECIDE: KernelEntry<SampleArguments> = entry("sample.cu", "decide");
pub const REPORT: KernelEntry<SampleArguments> = entry("report.cu", "report");
pub const NOMINATE: KernelEntry<NominateArguments> = entry("select.cu", "nominate");
pub const WALK: KernelEntry<WalkArguments> = entry("select.cu", "walk");
pub const MOVE_PANELS: KernelEntry<MovePanelsArguments> = entry("share.cu", "move_panels");
pub const READ_MEMORY: KernelEntry<ReadMemoryArguments> = entry("ceilings.cu", "read_memory");
pub const ONLY_MULTIPLY: KernelEntry<OnlyMultiplyArguments> = entry("ceilings.cu", "only_multiply");

/// A struct with a field for each of a kernel's own parameters.
pub trait Arguments {
    /// In the order of the kernel's signature.
    fn into_list(self) -> Vec<Argument>;
}

/// Defines each `Name as MACRO { fields }` in Rust, and a function `header` that gives the macros. A `usize` is a `u32`
/// in the kernel, and a pointer is `const` there unless it is marked `as Written`.
macro_rules! parameters {
    ($($(#[$doc:meta])* $name:ident as $macro:ident {
        $($(#[$field_doc:meta])* $field:ident: $type:ty $(as $access:ident)?,)*
    })*) => {
        $(
            $(#[$doc])*
            pub struct $name {
                $($(#[$field_doc])* pub $field: $type,)*
            }

            impl Arguments for $name {
                fn into_list(self) -> Vec<Argument> {
                    vec![$(self.$field.into_argument()),*]
                }
            }
        )*

        /// The text of `parameters.cuh`.
        pub fn header() -> String {
            let mut text = String::new();
            $(
                let list = [$(format!("{} {}", <$type>::device_type(access!($($access)?)), stringify!($field))),*];
                text += &format!("#define {} {}\n", stringify!($macro), list.join(", "));
            )*
            text
        }
    };
}

macro_rules! access {
    () => {
        Access::Read
    };
    ($access:ident) => {
        Access::$access
    };
}

parameters! {
    AnglesArguments as ANGLES_PARAMETERS {
        frequencies: Pointer<f32>,
        output: Pointer<f32> as Written,
        pairs: usize,
        magnitude: f32,
        /// A further factor for each `period` positions. That at index `last_period` holds from there on.
        growth: Option<Pointer<f32>>,
        period: usize,
        last_period: usize,
        lag: usize,
        /// For each pair, the coordinate that it turns by.
        axes: Option<Pointer<f32>>,
    }

    EmbedArguments as EMBED_PARAMETERS {
        codes: Pointer<u8>,
        finishes: Pointer<Finish>,
        previous_picks: Pointer<u32>,
        output: Pointer<f32> as Written,
        /// Blocks of 64 columns in a row of the table.
        blocks: usize,
        /// The tokens that the table has. The rows of other tokens are not written.
        first_token: usize,
        tokens: usize,
    }

    RoundInputsArguments as ROUND_INPUTS_PARAMETERS {
        picked: RowSet,
        /// Panels of `panel_rows` rows: of bf16, and of FP8.
        input: Pointer<u8>,
        output: Pointer<u8> as Written,
        scales: Pointer<f32> as Written,
        panel_rows: usize,
    }

    ProductArguments as PRODUCT_PARAMETERS {
        weights: Pointer<u8>,
        finishes: Pointer<Finish>,
        /// Panels, and a scale for each row if they are FP8.
        input: Pointer<u8>,
        input_scales: Option<Pointer<f32>>,
        /// Rows of f32, or panels if the kernel applies an activation.
        output: Pointer<u8> as Written,
        /// A mixture's batches, and the most that there can be.
        batches: Option<Pointer<Batch>>,
        most_batches: usize,
        /// Tiles of 64 outputs (for each expert), and blocks of 64 inputs.
        tiles: usize,
        blocks: usize,
        /// The groups that the tiles are dealt into. A job computes one group.
        groups: usize,
        picked: RowSet,
        panel_rows: usize,
        /// Cycles between the first requests for blocks of weights, or 0 to ask at once.
        pace: usize,
        /// The next product's weights, of which the first `upcoming_bytes` of each run are fetched into L2.
        upcoming: Pointer<u8>,
        upcoming_runs: usize,
        upcoming_stride: usize,
        upcoming_bytes: usize,
        /// In a step with adapters: what `shrink` wrote, and the pack's members among the adapters' changes.
        shrunk: Option<Pointer<u8>>,
        first_change: usize,
        members: usize,
    }

    ShrinkArguments as SHRINK_PARAMETERS {
        picked: RowSet,
        /// That many `panels` of bf16, of `panel_rows` rows.
        input: Pointer<u8>,
        panels: usize,
        panel_rows: usize,
        shrunk: Pointer<u8> as Written,
        first_change: usize,
        members: usize,
    }

    AttentionArguments as ATTENTION_PARAMETERS {
        /// Which of the step's lists of pieces to work through.
        kind: usize,
        /// Panels of `query_rows` queries.
        queries: Pointer<u8>,
        query_rows: usize,
        /// The cache's part of page 0.
        cache: Pointer<u8>,
        page_bytes: u64,
        /// Of the scores, times log2(e).
        scale: f32,
        window: usize,
        /// For each query head, times log2(e).
        sinks: Option<Pointer<f32>>,
        /// Each row's blocks of keys, if an indexer chose them.
        chosen: Option<Pointer<f32>>,
        chosen_stride: usize,
        partials: Pointer<f32> as Written,
        /// Panels of `output_panel_rows` rows, or rows of f32 if that is 0.
        output: Pointer<u8> as Written,
        output_panel_rows: usize,
    }

    /// As for attention.
    MergeArguments as MERGE_PARAMETERS {
        kind: usize,
        sinks: Option<Pointer<f32>>,
        partials: Pointer<f32>,
        output: Pointer<u8> as Written,
        output_panel_rows: usize,
    }

    ScoreArguments as SCORE_PARAMETERS {
        first_row: usize,
        queries: Pointer<f32>,
        query_stride: usize,
        weights: Option<Pointer<f32>>,
        weight_stride: usize,
        /// The cache's part of page 0.
        cache: Pointer<u8>,
        page_bytes: u64,
        ranks: Pointer<u32> as Written,
        rank_stride: usize,
    }

    ChooseArguments as CHOOSE_PARAMETERS {
        first_row: usize,
        ranks: Pointer<u32>,
        rank_stride: usize,
        chosen: Pointer<f32> as Written,
        chosen_stride: usize,
    }

    HeadProductArguments as HEAD_PRODUCT_PARAMETERS {
        picked: RowSet,
        weights: Pointer<u8>,
        finishes: Pointer<Finish>,
        input: Pointer<f32>,
        stride: usize,
        output: Pointer<f32> as Written,
        output_stride: usize,
    }

    ProjectArguments as PROJECT_PARAMETERS {
        picked: RowSet,
        input: Pointer<f32>,
        stride: usize,
        weights: Pointer<f32>,
        sums: Pointer<f32> as Written,
    }

    BalanceArguments as BALANCE_PARAMETERS {
        picked: RowSet,
        sums: Pointer<f32>,
        constants: Pointer<f32>,
        norm_epsilon: f32,
        epsilon: f32,
        output: Pointer<f32> as Written,
        output_stride: usize,
    }

    NormFactorArguments as NORM_FACTOR_PARAMETERS {
        picked: RowSet,
        input: Pointer<f32>,
        stride: usize,
        epsilon: f32,
        factors: Pointer<f32> as Written,
        factor_stride: usize,
    }

    /// Each stride is the floats from one row to the next.
    RecurArguments as RECUR_PARAMETERS {
        queries: Pointer<f32>,
        query_stride: usize,
        keys: Pointer<f32>,
        key_stride: usize,
        values: Pointer<f32>,
        value_stride: usize,
        log_decays: Pointer<f32>,
        decay_stride: usize,
        strengths: Pointer<f32>,
        strength_stride: usize,
        /// The recurrence's part of slot 0.
        slots: Pointer<f32> as Written,
        slot_floats: u64,
        output: Pointer<f32> as Written,
        output_stride: usize,
    }

    RouteArguments as ROUTE_PARAMETERS {
        picked: RowSet,
        logits: Pointer<f32>,
        stride: usize,
        /// Floats from one part of the logits to the next, or 0 if they are whole.
        plane: usize,
        biases: Pointer<f32>,
        scale: f32,
        /// One for each expert, in place of `scale`.
        scales: Option<Pointer<f32>>,
        weights: Pointer<f32> as Written,
        weight_stride: usize,
        choices: Pointer<Choice> as Written,
        /// These are written only if the rows are too few to need `dispatch`.
        places: Pointer<u32> as Written,
        batches: Pointer<Batch> as Written,
        most_batches: usize,
    }

    DispatchArguments as DISPATCH_PARAMETERS {
        picked: RowSet,
        choices: Pointer<Choice>,
        /// `panels` panels of `input_rows` rows.
        input: Pointer<u8>,
        input_rows: usize,
        panels: usize,
        /// The most rows in a batch.
        tile_rows: usize,
        places: Pointer<u32> as Written,
        batches: Pointer<Batch> as Written,
        most_batches: usize,
        /// The sorted rows, as panels of `output_rows` rows.
        output: Pointer<u8> as Written,
        output_rows: usize,
    }

    SampleArguments as SAMPLE_PARAMETERS {
        logits: Pointer<f32>,
        /// The logits after penalties and masks, for the picks that have any.
        adjusted: Pointer<f32> as Written,
        summaries: Pointer<Summary> as Written,
        stride: usize,
        vocabulary: usize,
        picked_tokens: Pointer<u32> as Written,
    }

    NominateArguments as NOMINATE_PARAMETERS {
        logits: Pointer<f32>,
        summaries: Pointer<Summary>,
        stride: usize,
        vocabulary: usize,
        previous_picks: Pointer<u32>,
        nominees: Pointer<Nominees> as Written,
    }

    WalkArguments as WALK_PARAMETERS {
        nominees: Pointer<Nominees>,
        gates: Pointer<f32>,
        gate_stride: usize,
        predecessor_codes: Pointer<u8>,
        predecessor_finishes: Pointer<Finish>,
        successor_codes: Pointer<u8>,
        successor_finishes: Pointer<Finish>,
        picked_tokens: Pointer<u32> as Written,
    }

    MovePanelsArguments as MOVE_PANELS_PARAMETERS {
        picked: RowSet,
        /// Each rank's columns as panels of `from_rows` rows, `parcel_bytes` apart.
        from: Pointer<u8>,
        from_rows: usize,
        parcel_bytes: u64,
        /// Where each row lies, if not at its own index.
        from_places: Option<Pointer<u32>>,
        to: Pointer<u8> as Written,
        to_rows: usize,
        to_places: Option<Pointer<u32>>,
    }

    ReadMemoryArguments as READ_MEMORY_PARAMETERS {
        from: Pointer<u8>,
        /// Loads of 16 bytes.
        count: u64,
        /// Seldom written. It keeps the compiler from dropping the work.
        sink: Pointer<u32> as Written,
    }

    OnlyMultiplyArguments as ONLY_MULTIPLY_PARAMETERS {
        rounds: usize,
        sink: Pointer<f32> as Written,
    }
}
