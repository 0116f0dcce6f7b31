//! A model inside another language's process. Its options are the command's flags, and its requests the API's.

use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use serde_json::{Value, json};
use verbatim_chat::Chat;
pub use verbatim_checkpoint::{HeldTensor, TensorBytes};
use verbatim_core::Reply;
use verbatim_engine::Scored;
use verbatim_server::offline::Desk;
pub use verbatim_server::{Control, Halt, WakeTags};

pub use crate::control::Controller;
use crate::model::Serving;
use crate::options::SamplingOptions;
use crate::{Error, ErrorKind, Model, Options, Result, progress};

/// How often a caller is asked whether to go on.
const POLL: Duration = Duration::from_millis(50);

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Flags {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    sampling: SamplingOptions,
}

pub struct Embedded {
    model: Model,
    pub controller: Controller,
}

impl Embedded {
    pub fn load(model: &str, flags: &[String]) -> Result<Self> {
        crate::cli::start_log(tracing::Level::WARN, false);
        let Flags { options, sampling } = Flags::try_parse_from(flags).map_err(|error| {
            let message = error.to_string();
            let cause = message.split("\n\nUsage").next().unwrap_or_default().trim_start_matches("error: ");
            ErrorKind::InvalidRequest.of(anyhow::anyhow!("{}", cause.trim_end()))
        })?;
        let serving = Serving { name: model, sampling: sampling.into(), can_change: true };
        let (model, controller) = Model::load_as(model, &options, serving)?;
        Ok(Self { model, controller })
    }

    /// Of the model, or of its adapter with this name.
    pub fn fingerprint(&self, adapter: Option<&str>) -> Result<String> {
        let profile = self.model.service.profile();
        Ok(profile.adapter_named(adapter)?.unwrap_or(&profile).fingerprint.clone())
    }

    pub fn clear_cache(&self) {
        self.model.service.engine().clear_cache();
    }

    /// Sends each of `bodies` to the route `path`, and gives the replies in order, as [JSON](describe). The first request
    /// that fails cancels the others, and so does an error from `go_on`.
    pub fn answer<E: From<Error>>(
        &self,
        path: &str,
        bodies: Vec<String>,
        shows_progress: bool,
        go_on: impl Fn() -> Result<(), E>,
    ) -> Result<Vec<String>, E> {
        let service = &self.model.service;
        let chat = service.profile().chat.clone();
        let mut desk = Desk::new(service, Arc::new(move |reply, _| describe(reply, &chat))).map_err(Error::from)?;
        let bar = shows_progress.then(|| progress::items("generating", bodies.len()));
        let (mut replies, mut unsent) = (vec![String::new(); bodies.len()], bodies.into_iter().enumerate());
        loop {
            while desk.has_room()
                && let Some((index, body)) = unsent.next()
            {
                desk.submit(index, path, body.into());
            }
            if desk.is_empty() {
                return Ok(replies);
            }
            if let Some((index, reply)) = desk.receive(POLL) {
                replies[index] = reply.map_err(|error| Error::from(error).about(&format!("request {index}")))?;
                bar.iter().for_each(|bar| bar.inc(1));
            }
            go_on()?;
        }
    }
}

/// A reply to one prompt. Each scored token is a list of `[id, logprob, text]`: its own, then its alternatives. A
/// logprob of minus infinity is null.
fn describe(reply: &Reply, chat: &Chat) -> String {
    let entry = |(token, logprob): (u32, f32)| json!([token, f64::from(logprob), chat.token_text(token)]);
    let scores = |tokens: &[Scored]| -> Vec<Value> {
        let row = |scored: &Scored| {
            [(scored.token, scored.logprob)].iter().chain(scored.top.iter()).copied().map(entry).collect()
        };
        tokens.iter().map(row).collect()
    };
    let choices = reply.choices.iter().enumerate().map(|(index, choice)| {
        json!({
            "text": choice.message.text,
            "reasoning": choice.message.reasoning,
            "calls": choice.message.calls,
            "tokens": scores(&choice.tokens),
            "finish_reason": choice.finish_reason(),
            "stop": choice.summary.stop,
            "seed": choice.seed,
            "receipt": reply.receipts.get(index),
        })
    });
    let prompt = &reply.prompts[0];
    let choices: Vec<Value> = choices.collect();
    json!({"prompt": prompt.tokens, "scores": scores(&prompt.scores), "cached": reply.cached_tokens, "choices": choices})
        .to_string()
}
