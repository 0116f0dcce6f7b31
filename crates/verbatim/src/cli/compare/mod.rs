//! `verbatim compare`: how well a model predicts a text, and how far another's predictions are from its own.

mod scorer;
mod tally;

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use rayon::prelude::{IndexedParallelIterator, ParallelIterator, ParallelSlice};
use serde_json::json;
use verbatim_chat::Chat;
use verbatim_checkpoint::{Fetch, TextFile};

use self::scorer::Scorer;
use self::tally::{Prediction, Tally};
use super::say;
use crate::device::Device;
use crate::ranks::Opened;
use crate::source::Sources;
use crate::{DeviceOptions, EngineOptions, WeightOptions, options, progress};

const DEFAULT_WINDOW: usize = 512;

#[derive(Args)]
pub struct Command {
    /// The reference: a folder, a file or a Hugging Face id
    model: String,
    /// A model with the same tokens, such as a quantised copy. With it, the weights' flags apply to it alone
    other: Option<String>,
    /// A text file to predict
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Tokens in each window, which is scored by itself [default: 512]
    #[arg(long, visible_alias = "context", value_name = "N", value_parser = options::positive)]
    window: Option<usize>,
    /// Score only the first N windows
    #[arg(long, value_name = "N", value_parser = options::positive)]
    max_windows: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceOptions,
    #[command(flatten)]
    weights: WeightOptions,
}

/// One of the models, with the flags that apply to it.
struct Contender<'a> {
    name: &'a str,
    sources: Sources,
    device: DeviceOptions,
    weights: WeightOptions,
    engine: EngineOptions,
}

impl Contender<'_> {
    fn load(&self, context: usize) -> Result<Scorer> {
        let Self { name, sources, device, weights, engine } = self;
        let program = &sources.target.model.program;
        let opened = Device::open(device)?.at_precision(device.precision, program)?;
        Scorer::load(opened.meet_ranks(Opened { name, sources, device, weights, engine })?, program, context)
    }
}

impl Command {
    pub fn run(self) -> Result<()> {
        // How an editor saved the text does not count.
        let text = TextFile::read(&self.text)?.text.replace("\r\n", "\n");
        let contenders = self.open()?;
        let models = || contenders.iter().map(|contender| &contender.sources.target);
        let shortest = models().map(|source| source.model.context).min().unwrap_or_default();
        let window = self.window.unwrap_or(DEFAULT_WINDOW.min(shortest));
        ensure!((2..=shortest).contains(&window), "--window must be from 2 to {shortest}, the context, not {window}");
        let chats = models().map(|source| source.chat(None)).collect::<Result<Vec<_>>>()?;
        let mut windows = cut(&chats[0], &text, window)?;
        windows.truncate(self.max_windows.unwrap_or(usize::MAX));
        ensure!(!windows.is_empty(), "{} holds too little text to predict any of it", self.text.display());

        // Models pad their vocabularies in different ways, and past the last token there is only padding.
        let vocabulary = models().map(|source| source.model.program.vocabulary()).min().unwrap_or_default();
        if let [own, other] = &chats[..] {
            let differs = |&token: &u32| own.token_bytes(token) != other.token_bytes(token);
            if let Some(&token) = windows.iter().flatten().find(|&token| differs(token)) {
                let [own, other] = [own, other].map(|chat| chat.token_text(token));
                bail!("the models have different tokens, so they cannot be compared: {token} is {own:?} and {other:?}");
            }
        }
        let tally = score(&contenders, &windows, vocabulary)?;
        self.print(&contenders, &tally, windows.len(), window)
    }

    /// The flags that change results apply to the last model.
    fn open(&self) -> Result<Vec<Contender<'_>>> {
        let context = Some(self.window.unwrap_or(DEFAULT_WINDOW));
        let open = |name, device, weights| {
            let engine = EngineOptions { no_drafts: true, context, ..EngineOptions::default() };
            let sources = Sources::open(name, &weights, &engine, Fetch::Everything)?;
            Ok(Contender { name, sources, device, weights, engine })
        };
        let reference = self.other.as_ref().map(|_| {
            let as_stored = WeightOptions { random_weights: self.weights.random_weights, ..WeightOptions::default() };
            open(self.model.as_str(), DeviceOptions { precision: None, ..self.device.clone() }, as_stored)
        });
        let last = open(self.other.as_ref().unwrap_or(&self.model), self.device.clone(), self.weights.clone());
        reference.into_iter().chain([last]).collect()
    }

    fn print(&self, contenders: &[Contender], tally: &Tally, windows: usize, window: usize) -> Result<()> {
        let ([perplexity, other_perplexity], tokens) = (tally.perplexities(), tally.tokens());
        if self.json {
            let mut report = json!({"model": self.model, "perplexity": perplexity});
            if let Some(other) = &self.other {
                report["other"] = json!({"model": other, "perplexity": other_perplexity});
                (report["kl"], report["top1_agreement"]) = (tally.kl().into(), tally.top1_agreement().into());
            }
            (report["tokens"], report["windows"], report["window"]) = (tokens.into(), windows.into(), window.into());
            return say!("{report}");
        }
        say!("{tokens} tokens predicted, in {windows} windows of up to {window}")?;
        for (Contender { name, weights, .. }, perplexity) in contenders.iter().zip([perplexity, other_perplexity]) {
            let bits = weights.bits.map(|bits| format!(" at {bits} bits")).unwrap_or_default();
            say!("perplexity      {perplexity:<9.4} {name}{bits}")?;
        }
        if self.other.is_some() {
            say!("kl              {:.6} nats a token", tally.kl())?;
            say!("top1_agreement  {:.2}%", 100.0 * tally.top1_agreement())?;
        }
        Ok(())
    }
}

/// The models go through the text in step, so that no logits are kept.
fn score(contenders: &[Contender], windows: &[Vec<u32>], vocabulary: usize) -> Result<Tally> {
    ensure!(
        windows.iter().flatten().all(|&token| (token as usize) < vocabulary),
        "the text has a token that a model lacks"
    );
    let longest = windows.iter().map(Vec::len).max().unwrap_or_default();
    let load =
        |contender: &Contender| contender.load(longest).with_context(|| format!("cannot load {}", contender.name));
    let mut scorers = contenders.iter().map(load).collect::<Result<Vec<_>>>()?;
    let bar = progress::items("scoring", windows.iter().map(|window| window.len() - 1).sum());
    let mut tally = Tally::default();
    for window in windows {
        for rows in steps(window.len() - 1, scorers[0].step_rows()) {
            let mut logits = Vec::new();
            for (Contender { name, .. }, scorer) in contenders.iter().zip(&mut scorers) {
                let own = scorer.logits(window, rows.clone()).with_context(|| format!("cannot run {name}"))?;
                ensure!(own.iter().all(|logit| logit.is_finite()), "{name} gives a logit that is not finite");
                logits.push(own);
            }
            tally.add(&predict(&logits, &window[rows.start + 1..=rows.end]));
            bar.inc(rows.len() as u64);
        }
    }
    Ok(tally)
}

/// The text's tokens in windows that do not overlap. Each begins with the tokenizer's start token, if it has one, which
/// some models cannot do without. A window's first token is not predicted.
fn cut(chat: &Chat, text: &str, window: usize) -> Result<Vec<Vec<u32>>> {
    let mut start = chat.encode("")?;
    start.truncate(1);
    let tokens = chat.encode_with(text, false)?;
    let runs = tokens.strip_prefix(&start[..]).unwrap_or(&tokens).chunks(window - start.len());
    Ok(runs.map(|run| [&start, run].concat()).filter(|window| window.len() > 1).collect())
}

fn steps(rows: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(most).map(move |start| start..rows.min(start + most))
}

/// `logits` has each model's, with a row for each of the `next` tokens.
fn predict(logits: &[Vec<f32>], next: &[u32]) -> Vec<Prediction> {
    let width = |logits: &[f32]| logits.len() / next.len();
    let of_row = |(row, own): (usize, &[f32])| {
        let other = logits.get(1).map(|other| &other[row * width(other)..][..width(other)]);
        Prediction::new(own, other, next[row])
    };
    logits[0].par_chunks(width(&logits[0])).enumerate().map(of_row).collect()
}
