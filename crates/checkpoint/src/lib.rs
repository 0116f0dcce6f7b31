//! Checkpoints: fetching them, reading their settings and tensors, quantising them and naming them by a digest.
//!
//! Every file is untrusted, and every error names the file, key or tensor at fault. This crate knows no family.

mod checkpoint;
mod config;
mod digest;
mod error;
mod files;
mod gguf;
mod hub;
mod interleaved;
mod memory;
mod names;
mod packed;
mod peft;
mod quantize;
mod random;
mod regrouped;
mod safetensors;
mod save;
mod scheme;
mod setting;
mod shard;
mod shuffle;
mod staging;
mod stored;
mod table;
mod text;
mod weight_files;

pub use checkpoint::{Checkpoint, LoadOptions, Role};
pub use config::Config;
pub use error::{Error, Result};
pub use files::ModelFiles;
pub use hub::{CachedModel, Download, Fetch, Hub};
pub use memory::{HeldTensor, TensorBytes};
pub use names::{ExpertNames, Fused};
pub use peft::AdapterFiles;
pub use quantize::Quantization;
pub use setting::Setting;
pub use staging::check_destination;
pub use text::{TextFile, decode_text};
