//! `/v1/completions`, which also scores prompts.

use std::ops::Range;
use std::sync::Arc;

use serde_json::{Map, Value, json};
use verbatim_chat::{Chat, Rules};
use verbatim_core::{Input, Profile, Reply, Shown, Update};
use verbatim_engine::Scored;
use verbatim_program::MAX_TOP_LOGPROBS;

use super::choices::{Choices, Shape};
use super::{Exchange, Fields, common};
use crate::Result;

/// OpenAI's, on this API alone.
const DEFAULT_MAX_TOKENS: usize = 16;

pub(crate) fn read(profile: &Profile, body: &mut Fields) -> Result<Exchange> {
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

    let add_special = body.take("add_special_tokens")?.unwrap_or(true);
    let mut job = profile.text_job(inputs(body)?, add_special, echo, rules, settings)?;
    job.shown = Shown { logprobs: logprobs.is_some(), prompt_ids: body.peek("return_token_ids") == true };
    let shape = TextShape { chat: profile.chat.clone(), logprobs: logprobs.is_some() };
    Ok(Exchange { job: Ok(job), wire: Choices::read(profile, body, shape)? })
}

fn inputs(body: &mut Fields) -> Result<Vec<Input>> {
    let prompts = match body.require("prompt")? {
        Value::Array(items) if items.first().is_some_and(|first| !first.is_number()) => items,
        single => vec![single],
    };
    let read = |prompt: Value| match prompt {
        Value::String(text) => Ok(Input::Text(text)),
        ids => serde_json::from_value(ids)
            .map(Input::Tokens)
            .map_err(|_| body.invalid("prompt", "must be text, token ids, or a list of either")),
    };
    prompts.into_iter().map(read).collect()
}

struct TextShape {
    chat: Arc<Chat>,
    logprobs: bool,
}

impl TextShape {
    /// `text` and `tokens`, after the prompt if this `is_first` and it is to be echoed.
    fn choice(&self, reply: &Reply, choice: usize, is_first: bool, text: &str, tokens: Range<usize>) -> Value {
        let echo = reply.prompt_of(choice).echo.as_ref().filter(|_| is_first);
        let text = format!("{}{text}", echo.map_or("", |echo| &echo.text));
        let logprobs = self.logprobs.then(|| self.logprobs(reply, choice, is_first, tokens));
        Value::from_iter([("text", Value::from(text)), ("logprobs", logprobs.into())])
    }

    /// The first token of a prompt has no logprob.
    fn logprobs(&self, reply: &Reply, choice: usize, is_first: bool, tokens: Range<usize>) -> Value {
        let (prompt, choice) = (reply.prompt_of(choice), &reply.choices[choice]);
        let mut columns = ["tokens", "token_logprobs", "top_logprobs", "text_offset"].map(|name| (name, Vec::new()));
        let mut add = |token: u32, scored: Option<&Scored>, offset: u32| {
            let row: [Value; 4] = [
                self.chat.token_text(token).into(),
                scored.map(|scored| scored.logprob).into(),
                scored.map(|scored| self.top(scored)).into(),
                offset.into(),
            ];
            columns.iter_mut().zip(row).for_each(|((_, column), cell)| column.push(cell));
        };
        if let Some(echo) = prompt.echo.as_ref().filter(|_| is_first) {
            for (index, (&token, &offset)) in prompt.tokens.iter().zip(&echo.offsets).enumerate() {
                add(token, index.checked_sub(1).and_then(|before| prompt.scores.get(before)), offset);
            }
        }
        let echoed = prompt.echo.as_ref().map_or(0, |echo| echo.characters);
        for index in tokens {
            add(choice.tokens[index].token, Some(&choice.tokens[index]), echoed + choice.offsets[index]);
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
        self.choice(reply, index, true, &choice.message.text, 0..choice.tokens.len())
    }

    fn chunk(&mut self, reply: &Reply, update: &Update, is_first: bool) -> Value {
        let text: String = update.deltas.iter().map(|delta| delta.text.as_str()).collect();
        self.choice(reply, update.choice, is_first, &text, update.tokens.clone())
    }

    fn empty(&self) -> Value {
        json!({"text": "", "logprobs": null})
    }

    fn holder_of_prompt_ids(envelope: &mut Value, place: usize) -> &mut Value {
        &mut envelope["choices"][place]
    }
}
