//! Checks recorded replies against the model.
//!
//! [`read`] makes claims of files: some receipts, with the reply that held them. The claims of one model are checked
//! together. Each becomes a [`Case`], whose passes share the steps of one [`Prefill`], and which then gives a
//! [`Finding`] for each choice.

mod account;
mod backend;
mod case;
mod claim;
mod difference;
mod encoder;
mod finding;
mod input;
mod parse;
mod prefill;
mod reread;
mod rerun;
mod scan;
mod subject;
mod visible;

use std::collections::VecDeque;
use std::path::PathBuf;

use anyhow::Result;
use verbatim_chat::Chat;
use verbatim_core::{Load, Receipt};
use verbatim_program::{Outcome, Pick, Picked};

pub use self::account::Account;
use self::case::Case;
use self::claim::Claim;
pub use self::claim::Entry;
pub use self::finding::{Finding, Verdict};
pub use self::input::read;
use self::prefill::Prefill;
use self::subject::Subject;
use crate::adapters::ReadAdapter;
use crate::digest::IMAGE_SETTINGS;
use crate::ranks::Opened;
use crate::source::Sources;
use crate::{DeviceOptions, EngineOptions, Precision};

pub struct Options {
    /// Where the weights are, if not where the receipts say.
    pub model: Option<String>,
    /// The same for an adapter.
    pub lora: Option<PathBuf>,
    pub chat_template: Option<PathBuf>,
    pub device: DeviceOptions,
    /// Whether to send the requests again, and not check the receipts.
    pub rerun: bool,
}

/// Is given the findings of each entry, with the entry's index. An error ends the run.
pub type Report<'a> = &'a mut dyn FnMut(usize, Vec<Finding>) -> Result<()>;

/// Claims that need the same model, each with its index among the entries.
struct Batch {
    key: ModelKey,
    claims: VecDeque<(usize, Claim)>,
}

#[derive(PartialEq)]
struct ModelKey {
    /// A folder, a GGUF file or a Hugging Face id.
    place: String,
    adapter: Option<PathBuf>,
    load: Load,
    /// Empty for a rerun, which takes the device that is there.
    arithmetic: String,
    precision: Precision,
    /// Whether its server did. One that did not wrote a placeholder for an image in an earlier turn.
    takes_images: bool,
}

/// Reports on every entry, loading each model once. So the entries of one model come together, and not in order.
pub fn run(entries: Vec<Entry>, options: &Options, report: Report) -> Result<()> {
    let mut batches: Vec<Batch> = Vec::new();
    for (index, entry) in entries.into_iter().enumerate() {
        let claim = match entry {
            Entry::Claim(claim) => claim,
            Entry::Unreadable(place, problem) => {
                report(index, vec![Finding::new(place, Verdict::Error(problem))])?;
                continue;
            }
        };
        let key = match ModelKey::of(&claim.receipts[0], options) {
            Ok(key) => key,
            Err(cause) => {
                report(index, claim.findings(&Verdict::uncheckable(&cause)))?;
                continue;
            }
        };
        match batches.iter_mut().find(|batch| batch.key == key) {
            Some(batch) => batch.claims.push_back((index, claim)),
            None => batches.push(Batch { key, claims: [(index, claim)].into() }),
        }
    }
    for batch in batches {
        if options.rerun { rerun::rerun(batch, options, report)? } else { check(batch, options, report)? }
    }
    Ok(())
}

impl ModelKey {
    fn of(receipt: &Receipt, options: &Options) -> Result<Self> {
        let place = match &options.model {
            Some(model) => model.clone(),
            None => subject::locate(receipt, !options.rerun)?,
        };
        let arithmetic = if options.rerun { String::new() } else { receipt.arithmetic.clone() };
        let asked = options.device.precision.filter(|_| options.rerun);
        let precision = asked.unwrap_or_else(|| backend::precision_of(&receipt.arithmetic));
        let adapter = match (&receipt.adapter, &options.lora) {
            (Some(recorded), None) => Some(subject::locate_adapter(recorded)?),
            (recorded, given) => given.clone().filter(|_| recorded.is_some() || options.rerun),
        };
        let takes_images = receipt.setup.as_ref().is_some_and(|setup| setup.text_digests.contains_key(IMAGE_SETTINGS));
        Ok(Self { place, adapter, load: receipt.load, arithmetic, precision, takes_images })
    }
}

impl Batch {
    fn receipts(&self) -> impl Iterator<Item = &Receipt> + Clone {
        self.claims.iter().flat_map(|(_, claim)| &claim.receipts)
    }

    fn longest_context(&self) -> Option<usize> {
        self.receipts().filter_map(|receipt| Some(receipt.setup.as_ref()?.context)).max()
    }

    /// Gives every claim that is left the same verdict.
    fn give_up(self, verdict: &Verdict, report: Report) -> Result<()> {
        self.claims.into_iter().try_for_each(|(index, claim)| report(index, claim.findings(verdict)))
    }
}

fn check(mut batch: Batch, options: &Options, report: Report) -> Result<()> {
    let open = || -> Result<_> {
        let ModelKey { place, adapter, load, arithmetic, precision, takes_images } = &batch.key;
        let chosen = backend::for_arithmetic(arithmetic, &options.device)?;
        // No engine starts here, so the context only chooses between LongRoPE's frequencies.
        let context = if load.long_reach { Some(crate::options::MAX_COUNT) } else { batch.longest_context() };
        let weights = (*load).into();
        let engine = EngineOptions { no_drafts: true, no_images: !takes_images, context, ..EngineOptions::default() };
        let sources = Sources::open(place, &weights, &engine, verbatim_checkpoint::Fetch::Everything)?;
        let device = DeviceOptions { precision: Some(*precision), ..options.device.clone() };
        let model = Opened { name: place, sources: &sources, device: &device, weights: &weights, engine: &engine };
        let (checker, source) = (chosen.ready_for(model)?, sources.target);
        let needs_digest = batch.receipts().any(|receipt| receipt.version > 1);
        let mut subject = Subject::new(place, &source, options.chat_template.as_deref(), *takes_images, needs_digest)?;
        let adapter = adapter.as_ref().map(|folder| ReadAdapter::read(folder, &source.model.program)).transpose()?;
        subject.adapter_digest = adapter.as_ref().map(|read| read.recorded.digest.clone());
        Ok((checker, source, subject, adapter.map(|read| read.adapter)))
    };
    let (checker, source, subject, adapter) = match open() {
        Ok(opened) => opened,
        Err(cause) => return batch.give_up(&Verdict::uncheckable(&cause), report),
    };
    let program = if adapter.is_some() { source.model.program.with_adapters() } else { source.model.program };
    let has_pictures = batch.receipts().any(|receipt| !receipt.prompt_pictures.is_empty());
    let tower = source.vision.as_ref().filter(|_| has_pictures).map(|vision| &vision.tower);
    let mut prefill = Prefill::new(&checker, &program, tower, adapter, batch.receipts());
    let mut waiting: VecDeque<(usize, Case)> = VecDeque::new();
    while let Some((index, claim)) = batch.claims.pop_front() {
        let mut case = Case::open(claim, &subject);
        let mut ran = case.passes(&subject).try_for_each(|pass| prefill.push(pass));
        waiting.push_back((index, case));
        if batch.claims.is_empty() {
            ran = ran.and_then(|()| prefill.flush());
        }
        while let Some((index, case)) = waiting.pop_front_if(|(_, case)| case.awaited() <= prefill.finished()) {
            let outcomes = prefill.take(case.awaited());
            report(index, case.conclude(outcomes, &subject))?;
        }
        if let Err(cause) = ran {
            batch.claims.extend(waiting.into_iter().map(|(index, case)| (index, case.into_claim())));
            return batch.give_up(&Verdict::Uncheckable(format!("the model cannot be run here: {cause}")), report);
        }
    }
    Ok(())
}

/// For the fuzzer: takes `text` through all of a replay but the model, in whose place every recorded token is picked.
pub fn fuzz_receipts(text: &str, chat: &std::sync::Arc<Chat>, vocabulary: usize) {
    let agree = |pick: Pick| -> Outcome {
        Ok(Picked { token: pick.score.unwrap_or(0), logprob: 0.0, top: Vec::new(), scored: pick.score.map(|_| 0.0) })
    };
    for entry in parse::parse("fuzz", text) {
        let Entry::Claim(claim) = entry else { continue };
        let subject = Subject::as_claimed(&claim.receipts[0], chat.clone(), vocabulary);
        let mut case = Case::open(claim, &subject);
        let outcomes = case.passes(&subject).map(|pass| pass.picks.into_iter().map(agree).collect()).collect();
        case.conclude(outcomes, &subject);
    }
}
