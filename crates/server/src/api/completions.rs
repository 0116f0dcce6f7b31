//! `/v1/completions`, which also scores prompts.

use std::ops::Range;

use serde::Serialize;
use serde_json::{Map, Value, json};
use verbatim_chat::Rules;
use verbatim_core::{Input, Profile, Reply, Update};
use verbatim_engine::Scored;

use super::choices::{Choices, Shape};
use super::read::formats::Formats;
use super::read::{Node, settings};
use super::write::{Field, List, finite, merge};
use super::{Fields, Header, Understood};
use crate::Result;

/// OpenAI's, on this API alone.
const DEFAULT_MAX_TOKENS: usize = 16;

pub(super) fn read(profile: &Profile, body: &mut Fields) -> Result<Understood> {
    let (echo, top_logprobs) = (body.or_default("echo")?, settings::top_logprobs(body, "logprobs")?);
    let mut settings = settings::settings(profile, body, "max_tokens", Some(DEFAULT_MAX_TOKENS))?;
    settings.choices = body.take("n")?;
    settings.top_logprobs = top_logprobs.unwrap_or(0);
    settings.score_prompt = echo && top_logprobs.is_some();
    if body.take::<usize>("best_of")?.is_some_and(|count| count > settings.choices.unwrap_or(1)) {
        return Err(body.invalid("best_of", "is not supported; use n"));
    }
    let rules = Rules { format: Formats::read(body)?.0, ..Rules::default() };
    let add_special = body.take("add_special_tokens")?.unwrap_or(true);
    let inputs = inputs(body.required_node("prompt")?)?;
    let header = Header::read(profile, body, "cmpl-", top_logprobs.is_some())?;
    let wire = Choices::read(body, header, TextShape, &mut settings)?;
    Ok(Understood { shown: wire.shown(), wire, job: profile.text_job(inputs, add_special, echo, rules, settings) })
}

fn inputs(prompt: Node) -> Result<Vec<Input>> {
    let lists_prompts = prompt.is_list() && prompt.json()[1..].trim_start().starts_with(['"', '[']);
    let input = |prompt: &Node| match prompt {
        _ if prompt.is_string() => prompt.get().map(Input::Text),
        _ if prompt.is_list() => prompt.get().map(Input::Tokens),
        _ => Err(prompt.invalid("must be text, token ids, or a list of either")),
    };
    if lists_prompts { prompt.items()?.iter().map(input).collect() } else { Ok(vec![input(&prompt)?]) }
}

struct TextShape;

/// One entry of each of the four lists in `logprobs`.
struct Row<'a> {
    token: u32,
    /// The first token of a prompt has none.
    scored: Option<&'a Scored>,
    offset: u32,
}

/// A choice's `text` and its `tokens`, after the prompt if this `is_first` and it is to be echoed.
fn choice<'a>(
    header: &'a Header,
    reply: &'a Reply,
    index: usize,
    is_first: bool,
    text: &str,
    tokens: Range<usize>,
) -> impl Serialize + use<'a> {
    let (prompt, choice) = (reply.prompt_of(index), &reply.choices[index]);
    let echo = prompt.echo.as_ref().filter(|_| is_first);
    let text = echo.map_or_else(|| text.to_owned(), |echo| format!("{}{text}", echo.text));

    let echoed = echo.map_or(&[][..], |echo| &echo.offsets).iter().enumerate().map(move |(at, &offset)| {
        let scored = at.checked_sub(1).and_then(|before| prompt.scores.get(before));
        Row { token: prompt.tokens[at], scored, offset }
    });
    let start = prompt.echo.as_ref().map_or(0, |echo| echo.characters);
    let generated = tokens.map(move |at| {
        let scored = &choice.tokens[at];
        Row { token: scored.token, scored: Some(scored), offset: start + choice.offsets[at] }
    });
    let logprobs = header.logprobs.then(|| columns(header, echoed.chain(generated)));
    merge(Field("text", text), Field("logprobs", logprobs))
}

fn columns<'a>(header: &'a Header, rows: impl Iterator<Item = Row<'a>> + Clone) -> impl Serialize {
    let names = rows.clone().map(move |row| header.token_name(row.token));
    let logprobs = rows.clone().map(|row| row.scored.map(|scored| f64::from(scored.logprob)));
    let tops = rows.clone().map(move |row| row.scored.map(|scored| top(header, scored)));
    merge(
        merge(Field("tokens", List(names)), Field("token_logprobs", List(logprobs))),
        merge(Field("top_logprobs", List(tops)), Field("text_offset", List(rows.map(|row| row.offset)))),
    )
}

/// The likeliest tokens, and the chosen one.
fn top(header: &Header, scored: &Scored) -> Map<String, Value> {
    let mut top = Map::new();
    for &(token, logprob) in scored.top.iter().take(header.top_logprobs).chain([&(scored.token, scored.logprob)]) {
        top.entry(header.token_name(token)).or_insert(finite(logprob).into());
    }
    top
}

impl Shape for TextShape {
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    const PROMPT_IN_CHOICES: bool = true;

    fn whole<'a>(&self, header: &'a Header, reply: &'a Reply, index: usize) -> impl Serialize {
        let whole = &reply.choices[index];
        choice(header, reply, index, true, &whole.message.text, 0..whole.tokens.len())
    }

    fn chunk<'a>(&self, header: &'a Header, reply: &'a Reply, update: &Update, is_first: bool) -> impl Serialize {
        let text: String = update.deltas.iter().map(|delta| delta.text.as_str()).collect();
        choice(header, reply, update.choice, is_first, &text, update.tokens.clone())
    }

    fn empty(&self) -> Value {
        json!({"text": "", "logprobs": null})
    }
}
