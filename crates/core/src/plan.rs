//! A job that has been checked, with everything decided that it left open.

use std::sync::Arc;

use verbatim_chat::{Chat, Reader, Rules};
use verbatim_engine::{Bans, Request};
use verbatim_program::{MAX_TOP_LOGPROBS, Sampler};

use crate::sent::SentParts;
use crate::size::Size;
use crate::{Error, Job, Profile, Prompt, Result, Settings, fresh_seed};

/// Of all a request's prompts together.
const MAX_CHOICES: usize = 1024;
/// The bias of a token that is never to be picked. It is far below any logit, and stays finite at any useful temperature.
const BANNED: f32 = -1e9;

/// A job that has been checked, with everything decided that it left open. But for its seeds, it depends only on the
/// job and the profile.
pub(crate) struct JobPlan {
    pub(crate) profile: Arc<Profile>,
    /// Without the parts that have moved to the fields below.
    pub(crate) job: Job,
    /// Shared with the thread that compiles them.
    pub(crate) rules: Arc<Rules>,
    /// One for each prompt.
    pub(crate) seeds: Vec<u64>,
    pub(crate) choices_per_prompt: usize,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) size: Size,
    /// Present if receipts were asked for.
    pub(crate) sent: Option<SentParts>,
    logit_bias: Arc<[(u32, f32)]>,
    bans: Bans,
}

impl JobPlan {
    pub(crate) fn new(profile: Arc<Profile>, mut job: Job) -> Result<Self> {
        let profile = profile.for_job(&job)?;
        ban(profile.chat.suppressed_tokens(), &mut job.settings.logit_bias);
        let (settings, prompts) = (&job.settings, job.prompts.len());
        settings.check(profile.vocabulary)?;
        if prompts == 0 {
            return Err(Error::invalid("prompt", "must not be empty"));
        }
        let choices_per_prompt = settings.choices.unwrap_or(1);
        if !(1..=MAX_CHOICES / prompts).contains(&choices_per_prompt) {
            return Err(Error::invalid("n", format!("a request may have from 1 to {MAX_CHOICES} choices in all")));
        }
        if settings.top_logprobs > MAX_TOP_LOGPROBS {
            return Err(Error::invalid("top_logprobs", format!("must be at most {MAX_TOP_LOGPROBS}")));
        }
        for (index, prompt) in job.prompts.iter().enumerate() {
            profile.check_prompt(&prompt.tokens, settings).map_err(|error| error.of_prompt(index, prompts))?;
        }
        if settings.ignore_end && job.rules.is_binding() {
            return Err(Error::invalid("ignore_eos", "cannot go with a grammar, which must be able to end the reply"));
        }
        let sent = match (settings.receipt, job.sent.take()) {
            (true, Some(sent)) => Some(SentParts::new(sent, prompts)?),
            (true, None) => return Err(Error::invalid("receipt", "needs the request as it was sent")),
            (false, _) => None,
        };
        let own_end_tokens = if settings.ignore_end { &[] } else { profile.chat.end_tokens() };
        Ok(Self {
            seeds: (0..prompts).map(|_| settings.seed.unwrap_or_else(fresh_seed)).collect(),
            choices_per_prompt,
            end_tokens: [own_end_tokens, &settings.stop_tokens].concat(),
            size: Size::of(&job, sent.as_ref(), choices_per_prompt, profile.context)?,
            sent,
            bans: bans(settings, &profile.chat).map_err(|error| Error::invalid("bad_words", error))?,
            logit_bias: std::mem::take(&mut job.settings.logit_bias).into(),
            rules: Arc::new(std::mem::take(&mut job.rules)),
            job,
            profile,
        })
    }

    pub(crate) fn choices(&self) -> usize {
        self.seeds.len() * self.choices_per_prompt
    }

    /// What the engine is asked for the prompt with this index, less the constraint.
    pub(crate) fn request(&self, index: usize, Prompt { tokens, pictures, .. }: &Prompt) -> Request {
        let (settings, identity) = (&self.job.settings, self.job.scope.0);
        let prompt = verbatim_engine::Prompt { tokens: tokens.as_slice().into(), pictures: pictures.clone(), identity };
        Request {
            sampler: Sampler { choice: self.job.first_choice, ..self.profile.sampler(settings, self.seeds[index]) },
            penalties: self.profile.penalties(settings),
            logit_bias: self.logit_bias.clone(),
            choices: self.choices_per_prompt,
            max_tokens: Some(self.size.max_tokens),
            end_tokens: self.end_tokens.clone(),
            adapter: self.profile.adapter.clone(),
            bans: self.bans.clone(),
            processed_logprobs: settings.processed_logprobs.unwrap_or(self.profile.sampling.processed_logprobs),
            top_logprobs: settings.top_logprobs,
            listed_tokens: (!settings.logprob_tokens.is_empty()).then(|| settings.logprob_tokens.as_slice().into()),
            prompt_logprobs: settings.score_prompt.then_some(settings.top_logprobs),
            snapshots: self.job.branch_points.clone(),
            drafts: !settings.no_drafts,
            read_cache: !settings.no_cache,
            ..Request::new(prompt)
        }
    }

    /// The request that gives just the choice with this index, which has this prompt.
    pub(crate) fn choice_request(&self, index: usize, prompt: &Prompt) -> Request {
        let mut request = self.request(index / self.choices_per_prompt, prompt);
        request.sampler.choice = request.sampler.choice.wrapping_add((index % self.choices_per_prompt) as u32);
        Request { choices: 1, ..request }
    }

    /// One for each choice. They share the tools and the stop strings.
    pub(crate) fn readers(&self) -> Vec<Reader> {
        let settings = &self.job.settings;
        let first = Reader::new(self.profile.chat.clone(), &self.rules, &settings.stop, settings.show_special_tokens);
        let first = first.with_stop_rules(settings.min_tokens, settings.include_stop);
        (0..self.choices()).map(|_| first.sibling()).collect()
    }

    /// The field to blame when the grammar fails during the reply.
    pub(crate) fn grammar_field(&self) -> &'static str {
        if self.rules.format.is_some() { "response_format" } else { "tools" }
    }

    /// The field to blame when no token may come next.
    pub(crate) fn narrowest_field(&self) -> &'static str {
        let Bans { min_tokens, allowed_tokens, sequences } = &self.bans;
        let given = [
            ("allowed_token_ids", !allowed_tokens.is_empty()),
            ("min_tokens", *min_tokens > 0),
            ("bad_words", !sequences.is_empty()),
        ];
        given.into_iter().find(|&(_, is_given)| is_given).map_or(self.grammar_field(), |(field, _)| field)
    }
}

fn bans(settings: &Settings, chat: &Chat) -> verbatim_chat::Result<Bans> {
    let mut sequences = Vec::new();
    for word in settings.bad_words.iter().map(|word| word.trim_start()) {
        sequences.extend([chat.encode_with(word, false)?, chat.encode_with(&format!(" {word}"), false)?]);
    }
    sequences.sort_unstable();
    sequences.dedup();
    let allowed_tokens = settings.allowed_tokens.as_slice().into();
    Ok(Bans { min_tokens: settings.min_tokens, allowed_tokens, sequences: sequences.into() })
}

/// Bans the sorted `tokens`, whatever bias they were given. As a bias, the ban is in receipts.
fn ban(tokens: &[u32], logit_bias: &mut Vec<(u32, f32)>) {
    logit_bias.retain(|(token, _)| tokens.binary_search(token).is_err());
    logit_bias.extend(tokens.iter().map(|&token| (token, BANNED)));
}
