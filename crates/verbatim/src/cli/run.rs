//! `verbatim run`.

use std::io::{self, IsTerminal, Read, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Args;

use super::output_file::{Kind, OutputFile};
use super::{DEFAULT_MODEL, say};
use crate::{Conversation, Message, Model, Options, Piece, Settings};

const RECEIPT: Kind = Kind { name: "a receipt", telling_field: "logprobs_sha256" };
/// After this long the log says that standard input is being waited for, in case it was left open by mistake.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Command {
    /// A folder, a GGUF file, a Hugging Face id (`owner/name[:QUANT][@revision]`) or a model in Ollama's store
    #[arg(default_value = DEFAULT_MODEL)]
    model: String,
    /// Answer this, after any text on standard input, and exit [default: that text alone, or in a terminal, a chat]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// [default: a fresh one, which the log gives]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// 0 is greedy [default: the checkpoint's]
    #[arg(long, value_name = "X")]
    temperature: Option<f32>,
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Write a receipt of the reply, for `replay`. In a chat, of the latest
    #[arg(long, value_name = "FILE")]
    receipt: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

impl Command {
    pub fn run(mut self) -> Result<()> {
        let receipt = self.receipt.as_deref().map(|path| OutputFile::claim(path, RECEIPT)).transpose()?;
        let prompt = self.whole_prompt()?;
        self.options.engine.parallel.get_or_insert(1);
        let model = Model::load(&self.model, &self.options)?;
        let messages = self.system.iter().map(Message::system).collect();
        let mut conversation = Conversation { messages, ..Conversation::default() };
        match prompt {
            Some(prompt) => self.turn(&model, &mut conversation, &prompt, receipt.as_ref()),
            None => self.chat(&model, &mut conversation, receipt.as_ref()),
        }
    }

    /// What is piped in and then `--prompt`, with a blank line between them. `None` asks for a chat.
    fn whole_prompt(&self) -> Result<Option<String>> {
        if io::stdin().is_terminal() {
            return Ok(self.prompt.clone());
        }
        let piped = read_standard_input().context("cannot read standard input")?;
        Ok(Some(match (piped.trim().is_empty(), &self.prompt) {
            (true, None) => bail!("no prompt: give --prompt, or text on standard input"),
            (true, Some(prompt)) => prompt.clone(),
            (false, None) => piped,
            (false, Some(prompt)) => format!("{}\n\n{prompt}", piped.trim_end_matches(['\r', '\n'])),
        }))
    }

    fn chat(&self, model: &Model, conversation: &mut Conversation, receipt: Option<&OutputFile>) -> Result<()> {
        eprint!("/clear starts again, and Ctrl-D ends.\n> ");
        let opening = conversation.messages.len();
        for line in io::stdin().lines() {
            let before = conversation.messages.len();
            match line?.trim() {
                "" => {}
                "/clear" => conversation.messages.truncate(opening),
                text => {
                    if let Err(error) = self.turn(model, conversation, text, receipt) {
                        eprintln!("error: {error:#}");
                        conversation.messages.truncate(before);
                    }
                }
            }
            eprint!("> ");
        }
        eprintln!();
        Ok(())
    }

    /// Streams the reply to standard output, and any reasoning to standard error.
    fn turn(
        &self,
        model: &Model,
        conversation: &mut Conversation,
        text: &str,
        receipt: Option<&OutputFile>,
    ) -> Result<()> {
        conversation.messages.push(Message::user(text));
        let Self { seed, temperature, max_tokens, .. } = *self;
        let settings = Settings { seed, temperature, max_tokens, receipt: receipt.is_some(), ..Settings::default() };
        let mut written = Ok(());
        let mut reply = model.chat(conversation, &settings, |piece| {
            written = match piece {
                Piece::Text(text) => show(io::stdout(), text),
                Piece::Reasoning(text) => show(io::stderr(), text),
                _ => Ok(()),
            };
            if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        written?;
        say!("")?;
        let choice = reply.choices.swap_remove(0);
        tracing::info!("{} tokens, {:.1} a second, seed {}", choice.tokens.len(), reply.tokens_per_second, reply.seed);
        conversation.messages.push(choice.message);
        if let (Some(file), Some(receipt)) = (receipt, reply.receipts.first()) {
            file.write(&format!("{receipt}\n"))?;
        }
        Ok(())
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

/// A model's text stays text: a terminal is sent no control sequence.
fn show(mut output: impl Write + IsTerminal, text: &str) -> io::Result<()> {
    let is_control = |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t');
    let text = if output.is_terminal() { &text.replace(is_control, "") } else { text };
    output.write_all(text.as_bytes())?;
    output.flush()
}
