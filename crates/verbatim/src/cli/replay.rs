//! `verbatim replay`: every pick of a recorded reply, recomputed from prompt rows alone.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use verbatim_checkpoint::{Fetch, TextFile};
use verbatim_contract::Rig;
use verbatim_core::{Receipt, logprobs_digest};
use verbatim_program::{Outcome, Pick, Segment, Step};

use super::say;
use crate::device::Device;
use crate::source::Source;
use crate::{BackendChoice, DeviceOptions, digest};

/// Bounds the memory for logits: a gigabyte at the largest vocabularies.
const MOST_PICKS: usize = 1024;

#[derive(Args)]
pub struct Command {
    /// A receipt, or an API reply that holds one
    receipt: PathBuf,
    /// Where the weights are, if not where the receipt says
    #[arg(long)]
    model: Option<String>,
    #[command(flatten)]
    device: DeviceOptions,
}

/// The receipt is neither confirmed nor refuted.
#[derive(Debug)]
pub struct OtherArithmetic {
    recorded: String,
    here: String,
}

impl std::fmt::Display for OtherArithmetic {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "cannot be checked here: the receipt was made with arithmetic {:?}, and this is {:?}",
            self.recorded, self.here
        )
    }
}

impl std::error::Error for OtherArithmetic {}

impl Command {
    pub fn run(self) -> Result<()> {
        let read = || Receipt::parse(&TextFile::read(&self.receipt)?.text).map_err(anyhow::Error::msg);
        let receipt = read().with_context(|| format!("cannot read the receipt {}", self.receipt.display()))?;
        let device = self.device_for(&receipt.arithmetic)?;
        let source = open_same_weights(self.model.as_deref().unwrap_or(&receipt.model), &receipt)?;
        let vocabulary = source.model.program.vocabulary();
        let chat = receipt.rules.as_ref().map(|_| source.chat(None)).transpose()?;
        let picks = receipt.picks(vocabulary, chat.as_ref()).map_err(anyhow::Error::msg)?;

        let tokens = [&receipt.prompt_token_ids[..], &receipt.token_ids[..picks.len().saturating_sub(1)]].concat();
        let chunk = device.engine_defaults(0).prefill_chunk_solo.min(tokens.len());
        let step = [chunk, chunk.min(picks.len()).clamp(1, MOST_PICKS)];
        let mut rig = Rig::for_one_stream(device.backend(), &source.model.program, step, tokens.len())?;
        let started = Instant::now();
        let outcomes = prefill(&mut rig, &tokens, &picks, step)?;
        let seconds = started.elapsed().as_secs_f64();
        compare(&receipt, &outcomes)?;
        say!("confirmed: all {} tokens and their logprobs are what the model says ({seconds:.3} s)", outcomes.len())
    }

    /// With `auto`, a CPU's receipt is checked on the CPU even beside a GPU.
    fn device_for(&self, arithmetic: &str) -> Result<Device> {
        if self.device.backend == BackendChoice::Auto {
            let cpu = Device::cpu(&self.device)?;
            if cpu.backend().arithmetic() == arithmetic {
                return Ok(cpu);
            }
        }
        let device = Device::open(&self.device)?;
        let here = device.backend().arithmetic();
        ensure!(here == arithmetic, OtherArithmetic { recorded: arithmetic.to_owned(), here });
        Ok(device)
    }
}

/// Reads every byte: a remembered digest would trust the files' times.
fn open_same_weights(name: &str, receipt: &Receipt) -> Result<Source> {
    let source = Source::open(name, &receipt.load.into(), Fetch::Everything)?;
    // Version 1 hashed the files and not the tensors, so it is judged by its tokens and logprobs alone.
    if receipt.version == 1 {
        return Ok(source);
    }
    let (recorded, here) = (&receipt.weights_digest, digest::hex(&source.model.digest(None)?));
    ensure!(
        *recorded == here,
        "the weights differ: {name:?} with the receipt's load settings has digest {here}, and the receipt says {recorded:?}"
    );
    Ok(source)
}

/// `picks` are for the last rows of `tokens`.
fn prefill(rig: &mut Rig, tokens: &[u32], picks: &[Pick], [most_rows, most_picks]: [usize; 2]) -> Result<Vec<Outcome>> {
    let (mut stream, mut outcomes, first_picked) = (rig.open(0), Vec::new(), tokens.len() - picks.len());
    while stream.position < tokens.len() {
        let start = stream.position;
        let end = tokens.len().min(start + most_rows).min(start.max(first_picked) + most_picks);
        let picks = picks[start.saturating_sub(first_picked)..end.saturating_sub(first_picked)].to_vec();
        let segment = Segment { picks, ..rig.segment(&mut stream, &tokens[start..end], 0) };
        outcomes.extend(rig.executor.run(&Step { transfers: Vec::new(), segments: vec![segment] })?);
    }
    Ok(outcomes)
}

/// Logprobs are raw, so they depend on the tokens and not on the settings: that tells the two causes apart.
fn compare(receipt: &Receipt, outcomes: &[Outcome]) -> Result<()> {
    let scores = outcomes.iter().filter_map(|outcome| outcome.as_ref().ok()?.scored);
    let same_logprobs = logprobs_digest(scores) == receipt.logprobs_sha256;
    let cause = match same_logprobs {
        true => "The logprobs match, so the tokens are as recorded, and the seed or a sampling setting is not",
        false => "The logprobs differ too, so the prompt, the reply or the rules are not as recorded",
    };
    for (index, &recorded) in receipt.token_ids.iter().enumerate() {
        let outcome = outcomes.get(index).with_context(|| format!("token {index} follows the end of the grammar"))?;
        let picked = outcome.as_ref().map_err(|why| anyhow!("token {index} cannot have been picked: {why}"))?.token;
        ensure!(
            picked == recorded,
            "token {index} differs: the receipt has {recorded}, and the model picks {picked}. {cause}"
        );
    }
    ensure!(
        same_logprobs,
        "every pick agrees, but the logprobs differ: the prompt, the reply's length or logprobs_sha256 is not as recorded"
    );
    Ok(())
}
