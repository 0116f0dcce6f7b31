//! The chat in a terminal: line editing, commands, and Ctrl-C.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::Result;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};
use signal_hook::consts::SIGINT;
use signal_hook::iterator::{Handle, Signals};
use verbatim_engine::Engine;

use super::talk::{Talk, figures, read_image};
use crate::{Error, ErrorKind, Reply};

const HELP: &str = "\
/continue   Go on with a reply that was stopped or cut off
/image FILE Show a vision model this image with the next message
/stats      The last reply's length, speed and seed
/clear      Forget the conversation
/bye        Leave, as Ctrl-D does

Ctrl-C      Stop the reply, or drop the line
Alt-Enter   Start a new line. Pasted lines stay together
Up, Ctrl-R  Recall or search earlier messages";

const WHEN_FULL: &str = "Use /clear to start again, or run with a larger --context";

/// While this lives, Ctrl-C stops the reply and not the process.
struct Interrupts {
    was_pressed: Arc<AtomicBool>,
    signals: Handle,
}

impl Interrupts {
    fn catch(engine: Engine) -> Result<Self> {
        let (mut signals, was_pressed) = (Signals::new([SIGINT])?, Arc::<AtomicBool>::default());
        let caught = Self { was_pressed: was_pressed.clone(), signals: signals.handle() };
        // The flag is seen only when a token comes, so the engine is told too: it may be reading a long prompt.
        thread::Builder::new().spawn(move || {
            for _ in signals.forever() {
                was_pressed.store(true, Ordering::SeqCst);
                engine.abort_all();
            }
        })?;
        Ok(caught)
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        self.signals.close();
    }
}

/// A slash and one word. So a message may begin with a path.
fn command_in(line: &str) -> Option<&str> {
    line.trim().strip_prefix('/').filter(|word| word.chars().all(|letter| letter.is_alphabetic() || letter == '?'))
}

pub fn chat(mut talk: Talk) -> Result<()> {
    // The editor draws on the terminal itself, so standard output holds only replies.
    let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).max_history_size(1000)?;
    let mut editor = DefaultEditor::with_config(config.build())?;
    editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
    let interrupts = Interrupts::catch(talk.model.service.engine().clone())?;
    let (stop, opening) = (&*interrupts.was_pressed, talk.conversation.messages.len());
    let mut last: Option<Reply> = None;
    eprintln!("Type a message, or /help.");
    loop {
        let line = match editor.readline("> ") {
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Interrupted) => {
                eprintln!("Use /bye or Ctrl-D to leave.");
                continue;
            }
            line => line?,
        };
        stop.store(false, Ordering::SeqCst);
        if let Some(path) = line.trim().strip_prefix("/image ") {
            eprintln!("{}\n", attach(&mut talk, path.trim()));
            continue;
        }
        let can_go_on = talk.has_answer() && last.as_ref().is_some_and(|reply| reply.choices[0].is_cut_off());
        let outcome = match command_in(&line) {
            None if line.trim().is_empty() => continue,
            None => talk.ask(line.trim_end(), stop),
            Some("continue") if can_go_on => talk.go_on(stop),
            Some("bye" | "exit" | "quit") => return Ok(()),
            Some(command) => {
                let answer = match command {
                    "help" | "?" => HELP.to_owned(),
                    "continue" => "There is no unfinished answer.".to_owned(),
                    "image" => "Name a file, as in /image screenshot.png".to_owned(),
                    "stats" => last.as_ref().map_or_else(|| "There is no reply yet.".to_owned(), figures),
                    "clear" => {
                        talk.conversation.messages.truncate(opening);
                        talk.images.clear();
                        "The conversation is forgotten.".to_owned()
                    }
                    _ => format!("There is no command /{command}. /help lists them."),
                };
                eprintln!("{answer}\n");
                continue;
            }
        };
        let notice = match outcome {
            Ok(reply) => notice(&talk, last.insert(reply), stop.load(Ordering::SeqCst)),
            Err(error) if is_too_long(&error) => Some(format!("Not sent: {error}. {WHEN_FULL}")),
            Err(error) => Some(format!("Failed: {error:#}")),
        };
        eprintln!("{}", notice.map(|notice| format!("[{notice}]\n")).unwrap_or_default());
    }
}

/// Says what became of the file. A terminal puts quotes or backslashes into the path of one that is dropped on it.
fn attach(talk: &mut Talk, typed: &str) -> String {
    if !talk.model.service.profile().takes_images() {
        return "This model takes text only.".to_owned();
    }
    let bare = typed.trim_matches(['\'', '"']).replace('\\', "");
    match read_image(Path::new(if Path::new(typed).exists() { typed } else { &bare })) {
        Ok(image) => {
            let answer = format!("The next message shows this image of {}.", image.size());
            talk.images.push(image);
            answer
        }
        Err(error) => format!("[{error:#}]"),
    }
}

fn is_too_long(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Error>().is_some_and(|error| matches!(error.kind(), ErrorKind::TooLong { .. }))
}

/// Why a reply is not whole, and what to do about it.
fn notice(talk: &Talk, reply: &Reply, was_stopped: bool) -> Option<String> {
    let (limit, flag) = talk.limit_met(reply)?;
    Some(match (was_stopped, flag, talk.has_answer()) {
        (true, _, true) => "Stopped. /continue goes on".to_owned(),
        (true, _, false) => "Stopped".to_owned(),
        (false, "--context", _) => format!("Cut off at {limit}. {WHEN_FULL}"),
        (false, _, true) => format!("Cut off at {limit}. /continue goes on"),
        (false, _, false) => format!("Cut off at {limit}, before any answer. Run with a larger {flag}"),
    })
}
