//! `verbatim run`.

use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use verbatim_chat::SamplingDefaults;

use super::output_file::{Kind, OutputFile};
use super::signals::ExitOnSignal;
use super::talk::{Talk, figures, read_image};
use super::{DEFAULT_MODEL, chat};
use crate::options::{SamplingOptions, number};
use crate::{Conversation, Message, Model, Options, Settings};

const RECEIPT: Kind = Kind { name: "a receipt", telling_field: "logprobs_sha256" };
/// After this long the log says that standard input is being waited for, in case it was left open by mistake.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Command {
    /// A folder, a GGUF file, a Hugging Face id (`owner/name[:QUANT][@revision]`) or a model in Ollama's store
    #[arg(default_value = DEFAULT_MODEL)]
    model: String,
    /// Answer this, after any text on standard input, and exit [default: that text alone, or in a terminal, a chat]
    question: Vec<String>,
    /// The question, for use with the default model or when it begins with a dash
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "question")]
    prompt: Option<String>,
    /// A PNG, JPEG, WebP or GIF to show a vision model before the first question. May be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Write a receipt of the reply, for `replay`. In a chat, of the latest
    #[arg(long, value_name = "FILE")]
    receipt: Option<PathBuf>,
    #[command(flatten)]
    sampling: SamplingOptions,
    /// From -2 to 2
    #[arg(long, value_name = "X", value_parser = number(-2.0..=2.0), default_value_t, allow_negative_numbers = true)]
    presence_penalty: f32,
    /// From -2 to 2
    #[arg(long, value_name = "X", value_parser = number(-2.0..=2.0), default_value_t, allow_negative_numbers = true)]
    frequency_penalty: f32,
    /// End a reply before this text. May be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    #[command(flatten)]
    options: Options,
}

impl Command {
    pub fn run(mut self, until_chatting: ExitOnSignal) -> Result<()> {
        let receipt = self.receipt.as_deref().map(|path| OutputFile::claim(path, RECEIPT)).transpose()?;
        let images = self.image.iter().map(|path| read_image(path)).collect::<Result<_>>()?;
        let prompt = self.whole_prompt()?;
        self.options.engine.parallel.get_or_insert(1);
        let model = Model::load(&self.model, &self.options)?;
        let is_shown = self.image.is_empty() || model.service.profile().takes_images();
        ensure!(is_shown, "--image needs a vision model, and {} takes text only", self.model);
        let messages = self.system.iter().map(Message::system).collect();
        let conversation = Conversation { messages, ..Conversation::default() };
        let mut talk = Talk { model: &model, settings: self.settings(&model), conversation, images, receipt };
        let Some(prompt) = prompt else {
            until_chatting.spare_interrupt();
            return chat::chat(talk);
        };
        let reply = talk.ask(&prompt, &AtomicBool::new(false))?;
        tracing::info!("{}", figures(&reply));
        if let Some((limit, flag)) = talk.limit_met(&reply) {
            tracing::info!("the reply was cut off at {limit}; a larger {flag} gives more");
        }
        Ok(())
    }

    fn settings(&self, model: &Model) -> Settings {
        let (flags, (temperature, top_p)) =
            (SamplingDefaults::from(self.sampling), model.service.profile().chat_sampling());
        Settings {
            seed: flags.seed,
            max_tokens: flags.max_tokens,
            temperature: flags.temperature.or(Some(temperature)),
            top_p: flags.top_p.or(Some(top_p)),
            top_k: flags.top_k,
            min_p: flags.min_p,
            repetition_penalty: flags.repetition_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            processed_logprobs: flags.processed_logprobs.then_some(true),
            stop: self.stop.clone(),
            receipt: self.receipt.is_some(),
            ..Settings::default()
        }
    }

    /// What is piped in and then the question, with a blank line between them. `None` asks for a chat.
    fn whole_prompt(&self) -> Result<Option<String>> {
        let question = if self.question.is_empty() { self.prompt.clone() } else { Some(self.question.join(" ")) };
        if io::stdin().is_terminal() {
            return Ok(question);
        }
        let piped = read_standard_input().context("cannot read standard input")?;
        Ok(Some(match (piped.trim().is_empty(), question) {
            (true, None) => bail!("no prompt: give a question after the model, --prompt, or text on standard input"),
            (true, Some(question)) => question,
            (false, None) => piped,
            (false, Some(question)) => format!("{}\n\n{question}", piped.trim_end_matches(['\r', '\n'])),
        }))
    }
}

fn read_standard_input() -> Result<String> {
    let (reading, ended) = mpsc::channel::<()>();
    thread::spawn(move || {
        if ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            tracing::info!("waiting for the end of standard input; if it holds nothing, add `< /dev/null`");
        }
    });
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    drop(reading);
    Ok(verbatim_checkpoint::decode_text(&bytes).context("it is not UTF-8 text")?.into_owned())
}
