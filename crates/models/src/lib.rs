//! Model families. Each is one function that reads a config, names its weights and builds a [`Program`].
//!
//! This crate knows no devices, batches, pages or weight formats.

mod blocks;
mod digest;
mod families;
mod generation;

use std::path::Path;

use verbatim_checkpoint::{Checkpoint, Config};
use verbatim_program::{Program, Progress};

pub use generation::SamplingDefaults;
pub use verbatim_checkpoint::{Error, LoadOptions, Quantization, Result, has_weights};

use crate::blocks::Net;

/// Positions enter the rotary angle as f32, which holds integers exactly up to here.
const MAX_CONTEXT: usize = 1 << 24;

#[derive(Debug)]
pub struct Model {
    pub program: Program,
    /// The config's `model_type`, without any `_text` suffix.
    pub family: &'static str,
    /// The most tokens in one stream.
    pub context: usize,
    /// From the config and the generation config. The tokenizer may name one more.
    pub end_tokens: Vec<u32>,
    pub sampling: SamplingDefaults,
    checkpoint: Checkpoint,
}

/// Builds the model in `folder`, and checks the name, type and shape of every tensor. Matrices are read only when a
/// back end loads the program.
pub fn load(folder: &Path, options: &LoadOptions) -> Result<Model> {
    let config = Config::read(&folder.join("config.json"))?;
    let (family, build) = families::find(&config)?;
    let generation = Config::read_if_present(&folder.join("generation_config.json"))?;
    let mut checkpoint = Checkpoint::open(folder, config.clone(), options)?;
    let text = config.text()?;
    let mut net = Net::new(&mut checkpoint, &config)?;
    let logits = build(&mut net, &text)?;
    let context = net.context.min(MAX_CONTEXT);
    let program = net.ops.finish(logits)?;
    checkpoint.check_complete()?;
    Ok(Model {
        program,
        family,
        context,
        end_tokens: generation::end_tokens([&config, &text].into_iter().chain(&generation))?,
        sampling: generation.as_ref().map(SamplingDefaults::read).transpose()?.unwrap_or_default(),
        checkpoint,
    })
}

impl Model {
    /// Names everything that decides the logits, a back end's arithmetic aside: every byte of the weight files, the
    /// load options, and each op with its constants. It leaves out the end tokens and the sampling defaults.
    ///
    /// A `memo` folder remembers the hashes of unchanged files. With `None`, every byte is read.
    pub fn digest(&self, memo: Option<&Path>) -> Result<[u8; 32]> {
        Ok(digest::of(&self.program, &self.checkpoint.digest(memo)?))
    }

    /// Writes a model that was loaded with a [`Quantization`] to the new folder `out`, as an MLX checkpoint with
    /// exactly these weights. `progress` is told of the matrices' stored bytes as they are written.
    pub fn save(&self, out: &Path, progress: Progress) -> Result<()> {
        self.checkpoint.save(out, progress)
    }
}
