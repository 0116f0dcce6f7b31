//! `verbatim run`.

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::{DEFAULT_MODEL, say};
use crate::{Conversation, Message, Model, Options, Piece, Settings};

#[derive(Args)]
pub struct Command {
    /// A folder or a Hugging Face id, `owner/name[@revision]`
    #[arg(default_value = DEFAULT_MODEL)]
    model: String,
    /// Answer this and exit [default: all of standard input, or in a terminal, a chat]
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
        let prompt = match &self.prompt {
            None if !io::stdin().is_terminal() => {
                let text = io::read_to_string(io::stdin()).context("cannot read the prompt")?;
                ensure!(!text.trim().is_empty(), "no prompt: give --prompt, or text on standard input");
                Some(text)
            }
            given => given.clone(),
        };
        self.options.engine.parallel.get_or_insert(1);
        let model = Model::load(&self.model, &self.options)?;
        let messages = self.system.iter().map(Message::system).collect();
        let mut conversation = Conversation { messages, ..Conversation::default() };
        match prompt {
            Some(prompt) => self.turn(&model, &mut conversation, &prompt),
            None => self.chat(&model, &mut conversation),
        }
    }

    fn chat(&self, model: &Model, conversation: &mut Conversation) -> Result<()> {
        eprint!("/clear starts again, and Ctrl-D ends.\n> ");
        let opening = conversation.messages.len();
        for line in io::stdin().lines() {
            let before = conversation.messages.len();
            match line?.trim() {
                "" => {}
                "/clear" => conversation.messages.truncate(opening),
                text => {
                    if let Err(error) = self.turn(model, conversation, text) {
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
    fn turn(&self, model: &Model, conversation: &mut Conversation, text: &str) -> Result<()> {
        conversation.messages.push(Message::user(text));
        let Self { seed, temperature, max_tokens, .. } = *self;
        let settings =
            Settings { seed, temperature, max_tokens, receipt: self.receipt.is_some(), ..Settings::default() };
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
        if let (Some(path), Some(receipt)) = (&self.receipt, reply.receipt) {
            fs::write(path, format!("{receipt}\n")).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}

/// A model's text stays text: a terminal is sent no control sequence.
fn show(mut output: impl Write + IsTerminal, text: &str) -> io::Result<()> {
    let is_control = |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t');
    let text = if output.is_terminal() { &text.replace(is_control, "") } else { text };
    output.write_all(text.as_bytes())?;
    output.flush()
}
