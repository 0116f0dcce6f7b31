//! Bounds the memory of one reply, and of all requests in flight, before it is spent.
//!
//! A size counts a reply as it is held and as its caller writes it, were every choice to run to its token limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::sent::SentParts;
use crate::{Error, Job, Prompt, Result};

/// The limit on one request. It is the same on every machine, because it can end a reply.
pub const MAX_REPLY_BYTES: usize = 512 << 20;
/// Requests up to this size are limited by the queue alone, so that large ones cannot shut them out.
const SMALL_BYTES: usize = 1 << 20;

/// A choice's reader and its part of the envelope.
const CHOICE_BYTES: usize = 1024;
/// A receipt's names and digests.
const RECEIPT_BYTES: usize = 2048;
/// A scored token is 40 bytes. The rest is its text, held twice and written once, and its id.
const TOKEN_BYTES: usize = 64;
/// One logprob as chat writes it, with its token's text and bytes. Completions take less.
const LOGPROB_BYTES: usize = 96;
/// An id as a number, or as JSON with its comma.
const ID_BYTES: usize = 8;
/// An id and a float as JSON.
const BIAS_BYTES: usize = 24;
const PIXEL_BYTES: usize = 3;

pub(crate) struct Size {
    /// The token limit of each choice: the request's own, or else all that the context and the size limit allow.
    pub(crate) max_tokens: usize,
    /// What the request takes from the [`Budget`], with its pictures. The text of one choice is left out: the engine's
    /// slots bound how many of those grow at once, and most end far short of the context.
    pub(crate) reserved: usize,
    /// Of the rules as JSON.
    pub(crate) rules: usize,
}

impl Size {
    /// Every prompt of `job` must fit in the context.
    pub(crate) fn of(job: &Job, sent: Option<&SentParts>, choices_per_prompt: usize, context: usize) -> Result<Self> {
        let Job { prompts, settings, shown, .. } = job;
        let rules = serde_json::to_vec(&job.rules).map_or(0, |json| json.len());
        let alternatives = settings.top_logprobs.max(settings.logprob_tokens.len());
        let logprob_bytes = if shown.logprobs || alternatives > 0 { LOGPROB_BYTES * (1 + alternatives) } else { 0 };
        // A word has at most a token for each byte, and is banned in two forms.
        let banned_ids: usize = settings.bad_words.iter().map(|word| 2 * (word.len() + 1)).sum();
        let fixed_bytes = |(index, prompt): (usize, &Prompt)| {
            let ids = ID_BYTES * prompt.tokens.len();
            let mut each_choice = CHOICE_BYTES + ids / 2;
            if let Some(echo) = &prompt.echo {
                each_choice += echo.text.len();
            }
            if shown.prompt_ids {
                each_choice += ids;
            }
            if settings.score_prompt {
                each_choice += logprob_bytes * prompt.tokens.len();
            }
            if let Some(sent) = sent {
                let bias =
                    BIAS_BYTES * settings.logit_bias.len() + ID_BYTES * (banned_ids + settings.allowed_tokens.len());
                // A receipt is held as text, and then written.
                each_choice += 2 * (RECEIPT_BYTES + ids + sent.bytes(index) + rules + bias);
            }
            let scores = if settings.score_prompt { TOKEN_BYTES * prompt.tokens.len() } else { 0 };
            ids + scores + choices_per_prompt * each_choice
        };
        let fixed = rules + prompts.iter().enumerate().map(fixed_bytes).sum::<usize>();

        let choices = prompts.len() * choices_per_prompt;
        let token_bytes = TOKEN_BYTES + logprob_bytes + if settings.receipt { TOKEN_BYTES / 2 } else { 0 };
        let room = context - prompts.iter().map(|prompt| prompt.tokens.len()).min().unwrap_or(0);
        let affordable = MAX_REPLY_BYTES.saturating_sub(fixed) / (choices * token_bytes);
        let max_tokens = settings.max_tokens.unwrap_or(affordable.max(1)).min(room);
        let total = fixed + choices * token_bytes * max_tokens;
        if total > MAX_REPLY_BYTES {
            return Err(too_large(job, total, affordable));
        }
        let pictures = PIXEL_BYTES * job.images().map(|image| image.layout.area()).sum::<usize>();
        Ok(Self { max_tokens, reserved: total - TOKEN_BYTES * max_tokens + pictures, rules })
    }
}

/// `affordable` is the largest token limit with which `job` would be taken.
fn too_large(job: &Job, bytes: usize, affordable: usize) -> Error {
    let excess = format!("the reply could take {} MiB, and the limit is {} MiB", bytes >> 20, MAX_REPLY_BYTES >> 20);
    if affordable > 0 {
        let advice = format!("ask for at most {affordable} tokens, or for fewer choices or logprobs");
        return Error::invalid("max_tokens", format!("{excess}; {advice}"));
    }
    let field = if job.prompts.iter().any(|prompt| prompt.echo.is_some()) {
        "echo"
    } else if job.settings.receipt {
        "receipt"
    } else {
        "n"
    };
    Error::invalid(field, format!("{excess}; send fewer prompts, or ask for fewer choices"))
}

/// The memory that all requests in flight may take together.
#[derive(Clone)]
pub(crate) struct Budget {
    limit: usize,
    taken: Arc<AtomicUsize>,
}

/// A request's share of the memory for all in flight. It is given back when the last clone is dropped.
#[derive(Debug, Clone)]
pub struct Reservation {
    _share: Arc<Share>,
}

#[derive(Debug)]
struct Share {
    bytes: usize,
    taken: Arc<AtomicUsize>,
}

impl Budget {
    /// The limit is raised to [`MAX_REPLY_BYTES`], so that any valid request can run alone.
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit: limit.max(MAX_REPLY_BYTES), taken: Arc::default() }
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    /// Pictures are bounded by the context alone, so a request may need all of the budget. It then runs by itself.
    pub(crate) fn reserve(&self, bytes: usize) -> Result<Reservation> {
        let bytes = if bytes <= SMALL_BYTES { 0 } else { bytes.min(self.limit) };
        let take = |taken: usize| Some(taken + bytes).filter(|&total| total <= self.limit);
        match self.taken.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take) {
            Ok(_) => Ok(Reservation { _share: Arc::new(Share { bytes, taken: self.taken.clone() }) }),
            Err(taken) => Err(Error::Busy(format!(
                "this reply could take {} MiB, and those in flight hold {} of the {} MiB for replies",
                bytes >> 20,
                taken >> 20,
                self.limit >> 20
            ))),
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.taken.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
