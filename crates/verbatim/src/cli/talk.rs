//! The conversation of `verbatim run`, whose replies go to the terminal as they are written.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use verbatim_image::MAX_FILE_BYTES;

use super::output_file::OutputFile;
use super::say;
use crate::{Conversation, Ending, Finish, Image, Message, Model, Piece, Reply, Role, Settings};

pub struct Talk<'a> {
    pub model: &'a Model,
    pub settings: Settings,
    pub conversation: Conversation,
    /// They go before the next question.
    pub images: Vec<Image>,
    pub receipt: Option<OutputFile>,
}

impl Talk<'_> {
    /// A question that fails leaves the conversation as it was. Setting `stop` ends the reply early.
    pub fn ask(&mut self, question: &str, stop: &AtomicBool) -> Result<Reply> {
        let shown = self.images.drain(..).fold(Message::user(""), Message::with_image);
        self.conversation.messages.push(shown.with_text(question));
        let reply = self.stream(Ending::NewTurn, stop).inspect_err(|_| drop(self.conversation.messages.pop()))?;
        let message = &reply.choices[0].message;
        if !message.text.is_empty() {
            self.conversation.messages.push(message.clone());
        }
        self.write_receipt(reply)
    }

    /// Whether the last question has an answer, or the start of one. Reasoning alone cannot be taken up again.
    pub fn has_answer(&self) -> bool {
        self.conversation.messages.last().is_some_and(|message| message.role == Role::Assistant)
    }

    /// Adds to the last [answer](Self::has_answer).
    pub fn go_on(&mut self, stop: &AtomicBool) -> Result<Reply> {
        let reply = self.stream(Ending::Continue, stop)?;
        if let Some(answer) = self.conversation.messages.last_mut() {
            answer.text += &reply.choices[0].message.text;
        }
        self.write_receipt(reply)
    }

    /// The answer goes to standard output, and any reasoning to standard error.
    fn stream(&mut self, ending: Ending, stop: &AtomicBool) -> Result<Reply> {
        self.conversation.ending = ending;
        let mut written = Ok(());
        let reply = self.model.chat(&self.conversation, &self.settings, |piece| {
            written = match piece {
                Piece::Text(text) => show(io::stdout(), text),
                Piece::Reasoning(text) => show(io::stderr(), text),
                _ => Ok(()),
            };
            let goes_on = written.is_ok() && !stop.load(Ordering::SeqCst);
            if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        written?;
        say!("")?;
        Ok(reply)
    }

    fn write_receipt(&self, reply: Reply) -> Result<Reply> {
        if let (Some(file), Some(receipt)) = (&self.receipt, reply.receipts.first()) {
            file.write(&format!("{receipt}\n"))?;
        }
        Ok(reply)
    }

    /// The limit that cut `reply` off, if one did, and the flag that raises it.
    pub fn limit_met(&self, reply: &Reply) -> Option<(String, &'static str)> {
        let (tokens, context) = (reply.completion_tokens(), self.model.service.profile().context);
        match reply.choices[0].finish? {
            Finish::Complete | Finish::Calls => None,
            Finish::Limit if reply.prompt_tokens + tokens < context => {
                Some((format!("the limit of {tokens} tokens"), "--max-tokens"))
            }
            Finish::Limit | Finish::ContextFull => {
                Some((format!("the end of the context, {context} tokens"), "--context"))
            }
        }
    }
}

pub fn read_image(path: &Path) -> Result<Image> {
    let name = path.display().to_string();
    let read = || -> Result<Image> {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Ok(Image::new(bytes)?.named(&name))
    };
    read().with_context(|| format!("cannot read {name}"))
}

pub fn figures(reply: &Reply) -> String {
    format!("{} tokens, {:.1} a second, seed {}", reply.completion_tokens(), reply.tokens_per_second, reply.seed)
}

/// A model's text stays text: a terminal is sent no control sequence.
fn show(mut output: impl Write + IsTerminal, text: &str) -> io::Result<()> {
    let is_control = |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t');
    let text = if output.is_terminal() { &text.replace(is_control, "") } else { text };
    output.write_all(text.as_bytes())?;
    output.flush()
}
