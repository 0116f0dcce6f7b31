//! Makes a recorded reply again, from one pass of the model over its tokens and with no engine.
//!
//! Prompt rows have the same bits as decode rows, and sampling noise depends only on the seed and the position. So a
//! [`Pass`] over prompt and reply together gives every pick. A [`Retelling`] then reads the tokens with the code that
//! serves, so whatever a served reply shows can be written again and compared.

use std::sync::Arc;

use verbatim_chat::Chat;
use verbatim_engine::{Constraint, DraftCounts, Event, Finish, PromptPicture, Request, Scored, picks_along};
use verbatim_program::{Outcome, Pick};

use crate::grammar::constraint;
use crate::pictures::PictureCache;
use crate::plan::JobPlan;
use crate::reading::Readers;
use crate::transcript::Transcript;
use crate::{Error, Job, Profile, Receipt, Reply, Result, Settings, Update};

/// The rows that recompute one choice.
pub struct Pass {
    pub tokens: Vec<u32>,
    pub pictures: Arc<[PromptPicture]>,
    /// For the last rows of `tokens`: first one for each scored token of the prompt, then one for each of the reply's.
    /// They end early at a token that cannot have been picked.
    pub picks: Vec<Pick>,
}

impl Pass {
    /// By the receipt's own ids and settings, which is all that version 1 has. Only rules need `chat`.
    pub fn of_receipt(receipt: &Receipt, chat: &Chat, vocabulary: usize) -> Result<Self> {
        let mut request = receipt.engine_request();
        if let Some(rules) = &receipt.rules {
            request.constraint = constraint(chat, rules).map_err(|error| Error::invalid("rules", error))?;
        }
        Self::along(request, &receipt.prompt_token_ids, &receipt.token_ids, vocabulary)
    }

    fn along(request: Request, prompt: &[u32], reply: &[u32], vocabulary: usize) -> Result<Self> {
        let (mut picks, pictures) = (Vec::new(), request.prompt.pictures.clone());
        if let Some(top_logprobs) = request.prompt_logprobs {
            let scored = prompt.iter().skip(1);
            picks.extend(scored.map(|&token| Pick { top_logprobs, score: Some(token), ..Pick::default() }));
        }
        let reply_picks = picks_along(request, reply, vocabulary)?;
        // A row gives the token after its own, so the last token needs none.
        let mut tokens = [prompt, &reply[..reply_picks.len()]].concat();
        tokens.pop();
        let scoring =
            |(pick, &token)| Pick { score: Some(token).filter(|&token| (token as usize) < vocabulary), ..pick };
        picks.extend(reply_picks.into_iter().zip(reply).map(scoring));
        Ok(Self { tokens, pictures, picks })
    }
}

/// What the model makes of a receipt's tokens.
pub struct Recomputed {
    pub prompt_scores: Vec<Scored>,
    /// The recorded tokens with the model's logprobs, as far as they could be scored.
    pub tokens: Vec<Scored>,
    /// Describes the first token that is not the model's pick.
    pub wrong_token: Option<String>,
}

impl Recomputed {
    /// `outcomes` are those of the receipt's [`Pass`].
    pub fn new(receipt: &Receipt, outcomes: &[Outcome]) -> Self {
        let is_scored = receipt.prompt_logprobs_sha256.is_some();
        let scored = receipt.prompt_token_ids.get(1..).filter(|_| is_scored).unwrap_or_default();
        let (of_prompt, of_reply) = outcomes.split_at(scored.len().min(outcomes.len()));
        let wrong = |(index, &recorded): (usize, &u32)| match of_reply.get(index) {
            None => Some(format!("token {index} comes after the reply must have ended")),
            Some(Err(cause)) => Some(format!("token {index} cannot have been picked: {cause}")),
            Some(Ok(picked)) if picked.token == recorded => None,
            Some(Ok(picked)) => {
                Some(format!("token {index} differs: the receipt has {recorded}, and the model picks {}", picked.token))
            }
        };
        Self {
            prompt_scores: with_scores(scored, of_prompt),
            tokens: with_scores(&receipt.token_ids, of_reply),
            wrong_token: receipt.token_ids.iter().enumerate().find_map(wrong),
        }
    }
}

fn with_scores(tokens: &[u32], outcomes: &[Outcome]) -> Vec<Scored> {
    let score = |(&token, outcome): (&u32, &Outcome)| {
        let picked = outcome.as_ref().ok()?;
        Some(Scored { token, logprob: picked.scored?, top: picked.top.clone(), drafted: false })
    };
    tokens.iter().zip(outcomes).map_while(score).collect()
}

/// A job whose reply is made from tokens that are given, one choice at a time.
pub struct Retelling {
    transcript: Transcript,
    readers: Readers,
    constraint: Option<Box<dyn Constraint>>,
}

impl Retelling {
    /// `seeds` has one for each prompt, and counts only if the job names none. This decodes any images, and
    /// compiles any grammar.
    pub fn new(profile: Arc<Profile>, job: Job, seeds: &[u64]) -> Result<Self> {
        let mut plan = JobPlan::new(profile, job)?;
        PictureCache::new(0).fill(&mut plan.job, || false)?;
        if plan.job.settings.seed.is_none() {
            plan.seeds.iter_mut().zip(seeds).for_each(|(fresh, &recorded)| *fresh = recorded);
        }
        let constraint = constraint(&plan.profile.chat, &plan.rules);
        Ok(Self {
            constraint: constraint.map_err(|error| plan.profile.refusal(error, "prompt"))?,
            readers: Readers::new(&plan),
            transcript: Transcript::new(plan),
        })
    }

    /// The reply, with the choices that have been told.
    pub fn reply(&self) -> &Reply {
        &self.transcript.reply
    }

    pub fn settings(&self) -> &Settings {
        &self.transcript.plan.job.settings
    }

    /// The receipt that a choice has as it stands. Before it is told, only what comes from the request is meaningful.
    pub fn receipt(&self, choice: usize) -> Receipt {
        Receipt::new(&self.transcript.plan, self.reply(), choice)
    }

    /// The pass that checks whether `tokens` are this choice's.
    pub fn pass(&self, choice: usize, tokens: &[u32]) -> Result<Pass> {
        let (plan, prompt) = (&self.transcript.plan, self.reply().prompt_of(choice));
        let request = Request {
            constraint: self.constraint.as_ref().map(|constraint| constraint.fork()),
            max_tokens: Some(self.token_limit(choice)),
            ..plan.choice_request(choice, prompt)
        };
        Pass::along(request, &prompt.tokens, tokens, plan.profile.vocabulary)
    }

    /// Reads a choice's tokens as if the engine had just sent them, and finishes the choice. Call it once for each.
    pub fn tell(&mut self, index: usize, prompt_scores: Vec<Scored>, tokens: Vec<Scored>) -> Vec<Update> {
        let plan = &self.transcript.plan;
        let (prompt, choice) = (index / plan.choices_per_prompt, index % plan.choices_per_prompt);
        let reason = match tokens.last() {
            Some(last) if plan.end_tokens.contains(&last.token) => Finish::EndToken,
            _ if tokens.len() == self.token_limit(index) => Finish::Length,
            _ => Finish::Stopped,
        };
        self.transcript.reply.prompts[prompt].scores = prompt_scores;
        let said = (!tokens.is_empty()).then_some(Event::Tokens { choice, tokens });
        let events = said.into_iter().chain([Event::Finished { choice, reason, drafts: DraftCounts::default() }]);
        events.filter_map(|event| self.transcript.apply(self.readers.read(prompt, event)?)).collect()
    }

    fn token_limit(&self, choice: usize) -> usize {
        let plan = &self.transcript.plan;
        plan.size.max_tokens.min(plan.profile.context - self.reply().prompt_of(choice).tokens.len())
    }
}
