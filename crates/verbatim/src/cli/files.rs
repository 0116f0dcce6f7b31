//! `verbatim pull` and `verbatim quantize`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::{Context, Result};
use clap::Args;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use verbatim_checkpoint::{Fetch, Hub, check_destination};
use verbatim_models::{LoadOptions, Model, Quantization};

use super::say;
use super::signals::ExitOnSignal;
use crate::{options, progress, source};

#[derive(Args)]
pub struct Pull {
    /// A Hugging Face id, `owner/name[:QUANT][@revision]`
    model: String,
}

impl Pull {
    pub fn run(self) -> Result<()> {
        let folder = Hub::from_env().pull(&self.model, &mut progress::downloads())?;
        say!("{}", folder.display())
    }
}

#[derive(Args)]
pub struct Quantize {
    /// A float checkpoint: a folder or a Hugging Face id
    model: String,
    /// The folder to write, which must be new or empty
    out: PathBuf,
    /// 2, 3, 4, 5, 6 or 8
    #[arg(long, value_name = "N", value_parser = options::bits)]
    bits: usize,
    /// Weights that share a scale: 32, 64 or 128
    #[arg(long, value_name = "G", value_parser = options::group_size, default_value_t = 64)]
    group_size: usize,
    /// Another width for some modules, such as `down_proj=6` or `layers.0.*=8`; 0 keeps floats. The last match wins
    #[arg(long, value_name = "MODULE=N", value_parser = module_bits)]
    module_bits: Vec<(String, usize)>,
}

fn module_bits(text: &str) -> Result<(String, usize), String> {
    let (module, bits) = text.rsplit_once('=').ok_or("expected MODULE=N")?;
    Ok((module.to_owned(), options::bits_or_zero(bits)?))
}

/// Runs `work` with a flag that a signal sets, so that it can clean up. The process then ends as the signal asked.
fn until_signalled<T>(work: impl FnOnce(&AtomicBool) -> T) -> Result<T> {
    let (stop, received) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
    // A handler would undo `nohup`, which also takes the output away from the terminal.
    let hang_up = io::stderr().is_terminal().then_some(SIGHUP);
    for signal in [SIGINT, SIGTERM].into_iter().chain(hang_up) {
        signal_hook::flag::register_usize(signal, Arc::clone(&received), signal as usize)?;
        signal_hook::flag::register(signal, Arc::clone(&stop))?;
    }
    let outcome = work(&stop);
    if stop.load(Ordering::SeqCst) {
        signal_hook::low_level::emulate_default_handler(received.load(Ordering::SeqCst) as i32)?;
    }
    Ok(outcome)
}

impl Quantize {
    pub fn run(self, until_writing: ExitOnSignal) -> Result<()> {
        check_destination(&self.out)?;
        let files = source::locate(&self.model, Fetch::Everything)?;
        let quantization = Quantization { bits: self.bits, group: self.group_size, overrides: self.module_bits };
        let options = LoadOptions { quantization: Some(quantization), random_weights: false };
        let without_head =
            |error| Model::new(&files, &options).inspect(|_| tracing::warn!("leaving out the MTP head: {error}"));
        let model = Model::with_head(&files, &options)
            .or_else(without_head)
            .with_context(|| format!("cannot load {}", self.model))?;
        drop(until_writing);
        until_signalled(|stop| {
            progress::over_bytes("quantising", model.saved_bytes(), |progress| model.save(&self.out, progress, stop))
        })??;
        let parameters: usize = model.program.matrices().iter().map(|matrix| matrix.parameters()).sum();
        let bits = 8.0 * progress::stored_bytes(&model.program) as f64 / parameters as f64;
        say!("wrote {}, at {bits:.2} bits a weight", self.out.display())
    }
}
