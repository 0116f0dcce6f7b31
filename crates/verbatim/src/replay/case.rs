//! The check of one claim: before the model runs, and after.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use verbatim_core::{Load, Pass, Receipt, Recomputed, RecordedFinish, Retelling, Sent, Update, logprobs_digest};
use verbatim_program::Outcome;

use super::claim::Claim;
use super::difference::{self, Blanks};
use super::reread::{Writer, reread};
use super::subject::Subject;
use super::{Account, Finding, Verdict};
use crate::digest::{self, RELEASE, ROW_CHECK_FAILED};

const NOT_IN_VERSION_1: &str = "a receipt of version 1 holds only ids and logprobs: not the request, the text, the \
                                reasoning, the calls, the finish reason, the usage, the fingerprint or other choices";

pub struct Case {
    claim: Claim,
    /// Absent for version 1, and if the claim fell before its request was read.
    retold: Option<Retold>,
    /// For each receipt, the first thing that was found against it.
    verdicts: Vec<Option<Verdict>>,
    /// The receipts whose passes were given out, in order.
    awaited: Vec<usize>,
}

/// A claim's request, read again.
struct Retold {
    retelling: Retelling,
    writer: Option<Writer>,
    /// The choice that the claim's first receipt is of. The others follow it.
    first_choice: usize,
    updates: Vec<Update>,
    /// With no `max_tokens`, all of a request's prompts share the limit on a reply's size, and a receipt alone lacks the
    /// others.
    knows_token_limit: bool,
}

impl Case {
    /// Checks all that needs no weights.
    pub fn open(claim: Claim, subject: &Subject) -> Self {
        let mut case = Self { verdicts: vec![None; claim.receipts.len()], claim, retold: None, awaited: Vec::new() };
        if let Err(cause) = subject.check_is_named_by(&case.claim.receipts[0]) {
            case.verdicts.fill(Some(Verdict::uncheckable(&cause)));
        } else if case.claim.receipts[0].version > 1 {
            match Retold::new(&case.claim, subject) {
                Ok(retold) => case.retold = Some(retold),
                Err(cause) => case.verdicts.fill(Some(Verdict::Refuted(format!("{cause:#}")))),
            }
        }
        for index in 0..case.verdicts.len() {
            let fields = ["prompt_token_ids", "prompt_pictures", "sampling", "rules", "seed"];
            case.compare_receipt(index, &fields, "its request gives");
        }
        case
    }

    pub fn into_claim(self) -> Claim {
        self.claim
    }

    /// The passes that the model must run. Each is built as it is taken, since its masks may be large.
    pub fn passes(&mut self, subject: &Subject) -> impl Iterator<Item = Pass> {
        (0..self.verdicts.len()).filter_map(move |index| self.pass(index, subject))
    }

    /// How many passes were given out.
    pub fn awaited(&self) -> usize {
        self.awaited.len()
    }

    fn pass(&mut self, index: usize, subject: &Subject) -> Option<Pass> {
        if self.verdicts[index].is_some() {
            return None;
        }
        let receipt = &self.claim.receipts[index];
        let pass = match &self.retold {
            Some(retold) => retold.retelling.pass(retold.first_choice + index, &receipt.token_ids),
            None => Pass::of_receipt(receipt, &subject.chat, subject.vocabulary),
        };
        match &pass {
            Ok(_) => self.awaited.push(index),
            Err(error) => self.refute(index, format!("no server takes this request: {error}")),
        }
        pass.ok()
    }

    /// Gives a finding for each receipt. `outcomes` are those of the passes, in order.
    pub fn conclude(mut self, outcomes: Vec<Vec<Outcome>>, subject: &Subject) -> Vec<Finding> {
        let awaited = std::mem::take(&mut self.awaited);
        for (&index, outcomes) in awaited.iter().zip(outcomes) {
            self.judge_tokens(index, &outcomes);
        }
        let stops = self.retold.as_ref().map(|retold| retold.retelling.settings().stop.clone()).unwrap_or_default();
        if self.claim.receipts[0].version == 1 {
            self.claim.not_covered = vec![NOT_IN_VERSION_1.to_owned()];
        } else if awaited.len() == self.verdicts.len() {
            self.judge_reply();
        } else {
            let doubt = Verdict::Refuted("it is in a reply whose receipts do not fit their request".to_owned());
            self.verdicts.iter_mut().for_each(|verdict| _ = verdict.get_or_insert_with(|| doubt.clone()));
        }
        let is_same_model = subject.check_is_named_by(&self.claim.receipts[0]).is_ok();
        let finding = |(index, receipt): (usize, &Receipt)| Finding {
            account: is_same_model.then(|| Account::new(&subject.place, receipt, &stops, &subject.chat)),
            ..self.claim.finding(index, self.verdict(index))
        };
        self.claim.receipts.iter().enumerate().map(finding).collect()
    }

    fn judge_tokens(&mut self, index: usize, outcomes: &[Outcome]) {
        let receipt = &self.claim.receipts[index];
        let Recomputed { prompt_scores, tokens, wrong_token } = Recomputed::new(receipt, outcomes);
        // Raw logprobs depend on the tokens and not on the settings, which tells the two causes apart.
        let suspects = match (receipt.version, receipt.sampling.processed_logprobs) {
            (1, _) => "the prompt, the reply or the weights",
            (_, true) => "a sampling setting, the prompt or the reply",
            (_, false) => "the prompt or the reply",
        };
        let problem = match (wrong_token, logprobs_digest(&tokens) == receipt.logprobs_sha256) {
            (None, true) => None,
            (Some(token), true) => Some(format!(
                "{token}. The logprobs match, so the tokens are as recorded, and the seed or a sampling setting is not"
            )),
            (Some(token), false) => Some(format!("{token}. The logprobs differ too, so {suspects} changed")),
            (None, false) => Some(format!(
                "every pick agrees, but the logprobs differ, so the reply's length, logprobs_sha256, {suspects} changed"
            )),
        };
        if let Some(problem) = problem {
            self.refute(index, problem);
        }
        if self.claim.receipts[index].reply.as_ref().is_some_and(|reply| reply.finish == RecordedFinish::Aborted) {
            let doubt = "its tokens are the model's, but nothing can show that the server aborted it there";
            self.verdicts[index].get_or_insert(Verdict::Uncheckable(doubt.to_owned()));
        }
        let Some(retold) = &mut self.retold else { return };
        retold.updates.extend(retold.retelling.tell(retold.first_choice + index, prompt_scores, tokens));
        let finish = RecordedFinish::of(&retold.retelling.reply().choices[retold.first_choice + index]);
        if finish == RecordedFinish::Interrupted && retold.writer.is_some() {
            self.verdicts[index].get_or_insert(if retold.knows_token_limit {
                Verdict::Refuted("it ends before an end token, a stop string or its token limit".to_owned())
            } else {
                Verdict::Uncheckable(
                    "its token limit depends on its request's other prompts; give the whole reply".into(),
                )
            });
        }
        self.compare_receipt(index, &[], "the model gives");
    }

    /// Refutes a receipt whose `fields`, or with none named whose any field, is not that of the retold choice.
    fn compare_receipt(&mut self, index: usize, fields: &[&str], source: &str) {
        let Some(retold) = self.retold.as_ref().filter(|_| self.verdicts[index].is_none()) else { return };
        let (mut expected, found) =
            (retold.retelling.receipt(retold.first_choice + index), &self.claim.receipts[index]);
        // A receipt alone is read as a request with one prompt, which says nothing of the list that it came from.
        if let (None, Some(expected), Some(found)) = (&self.claim.reply, &mut expected.request, &found.request) {
            (expected.prompt_index, expected.prompt_count) = (found.prompt_index, found.prompt_count);
        }
        let select = |receipt: &Receipt| {
            let mut json = json!(receipt);
            if !fields.is_empty() {
                json = fields.iter().map(|&name| (name, json[name].take())).collect::<Value>();
            }
            json
        };
        if let Some(difference) = difference::first(&select(&expected), &select(found), Blanks::Differ) {
            self.refute(index, difference.describe("the receipt", source));
        }
    }

    /// Writes the reply again and compares it with the saved one.
    fn judge_reply(&mut self) {
        let (Some(saved), Some(retold)) = (&self.claim.reply, self.retold.take()) else { return };
        let every_choice = 0..self.verdicts.len();
        let Some(writer) = retold.writer else {
            return every_choice.for_each(|index| self.refute(index, "the receipt is of no HTTP request".to_owned()));
        };
        let expected = writer.write(saved.form, retold.retelling.reply(), retold.updates);
        let comparison = saved.visible.compare(&expected.visible);
        if !saved.repeats_first_receipt {
            self.refute(0, "verbatim.receipt is not the first of verbatim.receipts".to_owned());
        }
        for (choice, difference) in comparison.differences {
            let problem = difference.describe("the reply", "the model gives");
            choice
                .map_or(every_choice.clone(), |index| index..index + 1)
                .for_each(|index| self.refute(index, problem.clone()));
        }
        let not_covered = &mut self.claim.not_covered;
        not_covered.extend(comparison.added.into_iter().map(|path| format!("{path}, which the server did not write")));
        if expected.is_partial {
            not_covered.push("the stream's earlier events, which were not saved".to_owned());
        }
    }

    fn refute(&mut self, index: usize, problem: String) {
        if let Some(verdict) = self.verdicts.get_mut(index) {
            verdict.get_or_insert(Verdict::Refuted(problem));
        }
    }

    fn verdict(&self, index: usize) -> Verdict {
        let receipt = &self.claim.receipts[index];
        match (self.verdicts[index].clone(), excuse(&self.claim.receipts[0])) {
            (Some(Verdict::Refuted(problem)), Some(excuse)) => Verdict::Uncheckable(format!("{excuse}, and {problem}")),
            (Some(verdict), _) => verdict,
            (None, _) => confirmation(receipt, self.claim.reply.is_some()),
        }
    }
}

impl Retold {
    /// Fails if no server would have written the claim's receipts for its request.
    fn new(claim: &Claim, subject: &Subject) -> Result<Self> {
        let first = &claim.receipts[0];
        let mut profile = first.profile(subject.chat.clone(), subject.vocabulary).context("it has no setup")?;
        profile.fingerprint =
            digest::fingerprint(&profile, subject.context, profile.fingerprint.ends_with(ROW_CHECK_FAILED));

        let requests = claim.receipts.iter().filter_map(|receipt| Some((receipt.request.as_ref()?, receipt.seed)));
        let mut each_prompt: Vec<_> = requests.collect();
        each_prompt.dedup_by_key(|(request, _)| request.prompt_index);
        let (bodies, seeds): (Vec<&str>, Vec<u64>) =
            each_prompt.iter().map(|(request, seed)| (&*request.body, *seed)).unzip();
        let route = &each_prompt[0].0.route;
        let read = || -> Result<_> {
            let sent =
                if let [body] = bodies[..] { Sent::new(route, body.as_bytes()) } else { Sent::join(route, &bodies) };
            let (job, writer) = reread(&profile, sent?)?;
            ensure!(job.settings.receipt, "it asks for no receipt");
            Ok((Retelling::new(Arc::new(profile.clone()), job, &seeds)?, writer))
        };
        let (retelling, writer) = read().context("the recorded request cannot have been answered")?;

        let (choices, receipts) = (retelling.reply().choices.len(), claim.receipts.len());
        let first_choice = if claim.reply.is_some() { 0 } else { first.sampling.choice as usize };
        ensure!(first_choice < choices, "it is of choice {first_choice}, and its request has only {choices}");
        ensure!(
            claim.reply.is_none() || receipts == choices,
            "the request has {choices} choices, and the reply has receipts for {receipts}"
        );
        let has_every_prompt = claim.reply.is_some() || each_prompt[0].0.prompt_count == 1;
        let knows_token_limit = has_every_prompt || retelling.settings().max_tokens.is_some();
        Ok(Self { retelling, writer, first_choice, updates: Vec::new(), knows_token_limit })
    }
}

/// Why an honest receipt might differ from what is computed here.
fn excuse(receipt: &Receipt) -> Option<String> {
    let setup = receipt.setup.as_ref()?;
    if setup.release != RELEASE {
        return Some(format!("it was made by release {:?}, which may read and write otherwise", setup.release));
    }
    setup.fingerprint.ends_with(ROW_CHECK_FAILED).then(|| "its server had failed the row check".to_owned())
}

/// The verdict on a receipt against which nothing was found.
fn confirmation(receipt: &Receipt, has_reply: bool) -> Verdict {
    let has_scores = receipt.prompt_logprobs_sha256.is_some() && receipt.prompt_token_ids.len() > 1;
    let checked = match (receipt.token_ids.len(), has_scores) {
        (0, false) => {
            return Verdict::Uncheckable("it has no tokens and no scores, so the model has said nothing".into());
        }
        (0, true) => "the prompt's scores".to_owned(),
        (1, false) => "the one token and its logprob".to_owned(),
        (1, true) => "the one token, its logprob and the prompt's scores".to_owned(),
        (tokens, false) => format!("all {tokens} tokens and their logprobs"),
        (tokens, true) => format!("all {tokens} tokens, their logprobs and the prompt's scores"),
    };
    let scope = match (receipt.version, has_reply) {
        (1, _) => "; version 1 does not cover the text",
        (_, true) => ", and the reply shows just that",
        (_, false) => ", and the receipt's text is theirs",
    };
    // A receipt may name a well-known model, and load other weights than those that its reader thinks of.
    let weights = match receipt.load {
        Load { random_weights: true, .. } => " with random weights".to_owned(),
        Load { bits: Some(bits), .. } => format!(" at {bits} bits"),
        Load { bits: None, .. } => String::new(),
    };
    let adapter =
        receipt.adapter.as_ref().map(|adapter| format!(" with the adapter {:?}", adapter.name)).unwrap_or_default();
    Verdict::Confirmed(format!("{checked} are what the model says{weights}{adapter}{scope}"))
}
