//! `replay --rerun`: sends each recorded request again, to the model that is there now.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use verbatim_core::{
    Pending, Profile, Receipt, RecordedFinish, RecordedPicture, RecordedReply, Reply, Sent, Service, logprobs_digest,
};

use super::account::prompt_text;
use super::claim::Claim;
use super::difference::{self, Blanks};
use super::reread::reread;
use super::{Account, Batch, Finding, Options, Report, Verdict};
use crate::{AdapterOptions, ChatOptions, DeviceOptions, EngineOptions, Lora, Model};

/// The requests of a batch, of which a few are in flight at a time.
struct Reruns<'a> {
    service: &'a Service,
    place: &'a str,
    /// Oldest first.
    sent: VecDeque<Result<Pending>>,
}

pub fn rerun(batch: Batch, options: &Options, report: Report) -> Result<()> {
    // Only a context past the model's own takes its long frequencies again.
    let context = batch.longest_context().filter(|_| batch.key.load.long_reach);
    let loading = crate::Options {
        engine: EngineOptions { context, no_images: !batch.key.takes_images, ..EngineOptions::default() },
        device: DeviceOptions { precision: Some(batch.key.precision), ..options.device.clone() },
        weights: batch.key.load.into(),
        adapters: AdapterOptions {
            lora: Vec::from_iter(batch.key.adapter.clone().map(|folder| Lora { name: None, folder })),
        },
        chat: ChatOptions { chat_template: options.chat_template.clone() },
    };
    let model = match Model::load(&batch.key.place, &loading) {
        Ok(model) => model,
        Err(error) => return batch.give_up(&Verdict::Uncheckable(error.to_string()), report),
    };
    let mut reruns = Reruns { service: &model.service, place: &batch.key.place, sent: VecDeque::new() };
    let mut unsent = batch.receipts().peekable();
    for (index, claim) in &batch.claims {
        let mut findings = Vec::new();
        for choice in 0..claim.receipts.len() {
            while unsent.peek().is_some_and(|receipt| reruns.try_send(receipt)) {
                unsent.next();
            }
            findings.push(reruns.receive(claim, choice));
        }
        report(*index, findings)?;
    }
    Ok(())
}

impl Reruns<'_> {
    /// False if there is no room for it until an earlier one has been received.
    fn try_send(&mut self, receipt: &Receipt) -> bool {
        if self.sent.len() >= 2 * self.service.engine().facts().plan.parallel {
            return false;
        }
        let pending = self.send(receipt);
        let is_busy = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(verbatim_core::Error::Busy(_)));
        if pending.as_ref().is_err_and(is_busy) && !self.sent.is_empty() {
            return false;
        }
        self.sent.push_back(pending);
        true
    }

    /// Asks for the receipt's choice alone, with the recorded seed, and with its server's defaults, context and time.
    fn send(&self, receipt: &Receipt) -> Result<Pending> {
        let (setup, request) = receipt.setup.as_ref().zip(receipt.request.as_ref()).context("it holds no request")?;
        let admission = self.service.admit_blocking()?;
        let now = admission.profile();
        let context = setup.context.min(now.context);
        let profile =
            Profile { sampling: setup.sampling_defaults, context, clock: request.clock, ..Profile::clone(now) };
        let (mut job, _) = reread(&profile, Sent::new(&request.route, request.body.as_bytes())?)?;
        job.first_choice = receipt.sampling.choice;
        (job.settings.choices, job.settings.seed, job.settings.receipt) = (None, Some(receipt.seed), false);
        // The limit on a reply's size, which may have ended this one, is shared with the request's other choices.
        if matches!(
            finish(receipt),
            Some(RecordedFinish::Interrupted | RecordedFinish::Aborted | RecordedFinish::Limit)
        ) {
            job.settings.max_tokens = Some(receipt.token_ids.len());
        }
        Ok(admission.with_profile(profile).submit(job)?)
    }

    fn receive(&mut self, claim: &Claim, index: usize) -> Finding {
        let (receipt, pending) = (&claim.receipts[index], self.sent.pop_front().expect("receipts are sent in order"));
        let Some(before) = &receipt.reply else {
            return claim
                .finding(index, Verdict::Uncheckable("a receipt of version 1 holds no request to send".into()));
        };
        let reply = match pending.and_then(|pending| Ok(pending.start_blocking()?.finish_blocking()?)) {
            Ok(reply) => reply,
            Err(cause) => return claim.finding(index, Verdict::Changed(format!("it now fails: {cause:#}"))),
        };
        let mut now = RecordedReply::of(&reply.choices[0]);
        if matches!(before.finish, RecordedFinish::Interrupted | RecordedFinish::Aborted)
            && now.finish == RecordedFinish::Limit
        {
            now.finish = before.finish;
        }
        let verdict = compare(receipt, before, &reply, &now);
        let chat = &self.service.profile().chat;
        Finding {
            now: matches!(verdict, Verdict::Changed(_)).then_some(now),
            account: Some(Account {
                prompt: prompt_text(&reply.prompts[0].tokens, &pictures(&reply), chat),
                ..Account::new(self.place, receipt, &[], chat)
            }),
            ..claim.finding(index, verdict)
        }
    }
}

fn pictures(reply: &Reply) -> Vec<RecordedPicture> {
    reply.prompts[0].pictures.iter().map(RecordedPicture::of).collect()
}

fn finish(receipt: &Receipt) -> Option<RecordedFinish> {
    receipt.reply.as_ref().map(|reply| reply.finish)
}

/// A reply has changed if it reads otherwise, or has other tokens, or if the prompt's scores were asked for and differ.
fn compare(receipt: &Receipt, before: &RecordedReply, reply: &Reply, now: &RecordedReply) -> Verdict {
    let (prompt, tokens) = (&reply.prompts[0], &reply.choices[0].tokens);
    // A call's id is made from the prompt and the choice's index, and says nothing of what the model wrote.
    let said = |reply: &RecordedReply, token_ids: Value, scores: Option<String>| {
        let calls: Value =
            reply.calls.iter().map(|call| json!({"name": call.name, "arguments": call.arguments})).collect();
        let RecordedReply { text, reasoning, finish, .. } = reply;
        json!({"text": text, "calls": calls, "reasoning": reasoning, "finish": finish, "token_ids": token_ids, "scores": scores})
    };
    let scores = receipt.prompt_logprobs_sha256.clone();
    let new_scores = scores.as_ref().map(|_| logprobs_digest(&prompt.scores));
    let new = said(now, tokens.iter().map(|scored| scored.token).collect(), new_scores);
    let cause = if prompt.tokens != receipt.prompt_token_ids {
        "; the prompt's tokens are not the same"
    } else if pictures(reply) != receipt.prompt_pictures {
        "; the prompt's pictures are not the same"
    } else {
        ""
    };
    match difference::first(&new, &said(before, json!(receipt.token_ids), scores), Blanks::Differ) {
        Some(difference) => Verdict::Changed(difference.describe("the receipt", "the model now gives") + cause),
        None if logprobs_digest(tokens) == receipt.logprobs_sha256 => {
            Verdict::Unchanged(format!("the same tokens and logprobs{cause}"))
        }
        None => Verdict::Unchanged(format!("the same tokens, with other logprobs{cause}")),
    }
}
