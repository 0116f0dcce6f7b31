//! `/v1/completions`, which also scores prompts.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use verbatim_chat::{Chat, Rules};
use verbatim_engine::Scored;
use verbatim_program::MAX_TOP_LOGPROBS;

use super::choices::{Choices, Shape};
use super::{Exchange, Fields, common};
use crate::generation::Update;
use crate::reply::ScoredPrompt;
use crate::service::Job;
use crate::{Reply, Result, Service};

/// OpenAI's, on this API alone.
const DEFAULT_MAX_TOKENS: usize = 16;

/// A reply is built in memory, and repeats an echoed prompt's logprobs for every choice.
const MAX_ECHOED_LOGPROBS: usize = 1 << 22;

pub(crate) fn read(service: &Service, body: &mut Fields) -> Result<Exchange> {
    body.refuse(&["suffix"])?;
    let (echo, logprobs) = (body.or_default("echo")?, body.take::<usize>("logprobs")?);
    if logprobs.is_some_and(|count| count > MAX_TOP_LOGPROBS) {
        return Err(body.invalid("logprobs", format!("must be at most {MAX_TOP_LOGPROBS}")));
    }
    let mut settings = common::settings(body, &["max_tokens", "max_completion_tokens"])?;
    settings.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    settings.choices = body.take("n")?;
    settings.top_logprobs = logprobs.unwrap_or(0);
    settings.score_prompt = echo && logprobs.is_some();
    if body.take::<usize>("best_of")?.is_some_and(|count| count > settings.choices.unwrap_or(1)) {
        return Err(body.invalid("best_of", "is not supported; use n"));
    }
    let mut rules = Rules { format: common::structured_outputs(body)?, ..Rules::default() };
    common::response_format(body.object("response_format")?, &mut rules.format)?;

    let (prompts, texts): (Vec<_>, _) = prompts(service, body)?.into_iter().unzip();
    let echoed = prompts.iter().map(Vec::len).sum::<usize>().saturating_mul(settings.choices.unwrap_or(1));
    if echo && echoed.saturating_mul(settings.top_logprobs + 1) > MAX_ECHOED_LOGPROBS {
        return Err(
            body.invalid("echo", format!("would give over {MAX_ECHOED_LOGPROBS} entries; send a smaller batch"))
        );
    }
    let shape = TextShape {
        chat: service.chat.clone(),
        echo: echo.then_some(texts),
        logprobs: logprobs.is_some(),
        offsets: Vec::new(),
    };
    let job = Job { prompts, branch_points: Vec::new(), rules, settings };
    Ok(Exchange { job: Ok(job), wire: Choices::read(service, body, shape)? })
}

/// Each prompt's ids, and its text if it came as text.
fn prompts(service: &Service, body: &mut Fields) -> Result<Vec<(Vec<u32>, Option<String>)>> {
    let add_special = body.take("add_special_tokens")?.unwrap_or(true);
    let prompts = match body.require("prompt")? {
        Value::Array(items) if items.first().is_some_and(|first| !first.is_number()) => items,
        single => vec![single],
    };
    let read = |prompt: Value| match prompt {
        Value::String(text) => match service.chat.encode_with(&text, add_special) {
            Ok(tokens) => Ok((tokens, Some(text))),
            Err(error) => Err(service.refusal(error, "prompt")),
        },
        ids => match serde_json::from_value(ids) {
            Ok(tokens) => Ok((tokens, None)),
            Err(_) => Err(body.invalid("prompt", "must be text, token ids, or a list of either")),
        },
    };
    prompts.into_iter().map(read).collect()
}

struct TextShape {
    chat: Arc<Chat>,
    /// With `echo`: the text of each prompt that came as text.
    echo: Option<Vec<Option<String>>>,
    logprobs: bool,
    /// For each choice of a stream, the characters in its tokens so far.
    offsets: Vec<usize>,
}

impl TextShape {
    /// `text` and `tokens`, after the prompt if this `is_first` and it is to be echoed.
    fn choice(
        &self,
        reply: &Reply,
        choice: usize,
        is_first: bool,
        text: &str,
        tokens: &[Scored],
        offset: &mut usize,
    ) -> Value {
        let echo = self.echo.as_ref().filter(|_| is_first);
        let prompt = echo.map(|_| reply.prompt_of(choice));
        let given = echo.and_then(|texts| texts[choice * texts.len() / reply.choices.len()].clone());
        let echoed = given.or_else(|| prompt.map(|prompt| self.chat.decode(&prompt.tokens))).unwrap_or_default();
        let logprobs = self.logprobs.then(|| self.logprobs(prompt, tokens, offset));
        Value::from_iter([("text", Value::from(echoed + text)), ("logprobs", logprobs.into())])
    }

    /// The first token of a prompt has no logprob.
    fn logprobs(&self, prompt: Option<&ScoredPrompt>, generated: &[Scored], offset: &mut usize) -> Value {
        let first = prompt.map(|prompt| (prompt.tokens[0], None));
        let scored = prompt.into_iter().flat_map(|prompt| &prompt.scores).chain(generated);
        let mut columns = ["tokens", "token_logprobs", "top_logprobs", "text_offset"].map(|name| (name, Vec::new()));
        for (token, scored) in first.into_iter().chain(scored.map(|scored| (scored.token, Some(scored)))) {
            let logprob = scored.map(|scored| scored.logprob);
            let row: [Value; 4] = [
                self.chat.token_text(token).into(),
                logprob.into(),
                scored.map(|scored| self.top(scored)).into(),
                (*offset).into(),
            ];
            columns.iter_mut().zip(row).for_each(|((_, column), cell)| column.push(cell));
            let starts_character = |byte: &&u8| **byte & 0xC0 != 0x80;
            *offset += self.chat.token_bytes(token).iter().filter(starts_character).count();
        }
        columns.into_iter().collect()
    }

    /// The likeliest tokens, and the chosen one.
    fn top(&self, scored: &Scored) -> Value {
        let mut top = Map::new();
        for &(token, logprob) in scored.top.iter().chain([&(scored.token, scored.logprob)]) {
            top.entry(self.chat.token_text(token)).or_insert(logprob.into());
        }
        top.into()
    }
}

impl Shape for TextShape {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";

    fn whole(&self, reply: &Reply, index: usize) -> Value {
        let choice = &reply.choices[index];
        self.choice(reply, index, true, &choice.message.text, &choice.tokens, &mut 0)
    }

    fn chunk(&mut self, reply: &Reply, update: &Update, is_first: bool) -> Value {
        self.offsets.resize(reply.choices.len(), 0);
        let text: String = update.deltas.iter().map(|delta| delta.text.as_str()).collect();
        let tokens = &reply.choices[update.choice].tokens[update.tokens.clone()];
        let mut offset = self.offsets[update.choice];
        let chunk = self.choice(reply, update.choice, is_first, &text, tokens, &mut offset);
        self.offsets[update.choice] = offset;
        chunk
    }

    fn empty(&self) -> Value {
        json!({"text": "", "logprobs": null})
    }

    fn holder_of_prompt_ids(envelope: &mut Value, place: usize) -> &mut Value {
        &mut envelope["choices"][place]
    }
}
