//! The whole engine on each back end, and the command as users run it.
//!
//! Tests with `cuda` in their names need an NVIDIA GPU, and those with `real` download SmolLM2-135M-Instruct. Run them
//! with `--ignored cuda` and `--ignored real`. The `cuda` ones need only this binary, started in the repository's root.

mod adapters;
mod backends;
mod batches;
mod caching;
mod checkpoints;
mod commands;
mod compare;
mod draft_options;
mod drafters;
mod drafting;
mod first_use;
mod gguf;
mod goldens;
mod grammars;
#[cfg(target_os = "linux")]
mod hosts;
mod images;
mod library;
mod long_reach;
mod portable;
mod precision;
mod rank_processes;
mod ranks;
mod real;
mod receipts;
mod released;
mod replies;
mod run;
mod saved_files;
mod seam_faults;
mod serving;
mod support;
mod terminal;
mod text_settings;
mod towers;
mod trainers;
mod updates;
