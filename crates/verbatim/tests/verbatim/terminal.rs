//! The chat, through a pseudo-terminal.
#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{assert_mentions, copy_folder, testdata, text_model};

/// The editor turns bracketed paste on each time that it begins to read.
const READING: &str = "\x1b[?2004h";
const CTRL_C: &str = "\x03";
const UP: &str = "\x1b[A";
const LEFT: &str = "\x1b[D";

/// A chat with a model that writes only `z`, and never ends a reply by itself.
struct Terminal {
    process: Child,
    keyboard: File,
    screen: Receiver<Vec<u8>>,
    unread: String,
    scratch: TempDir,
}

impl Terminal {
    fn open(flags: &[&str]) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        text_model(scratch.path());
        Self::on_model_in(scratch, flags)
    }

    fn on_model_in(scratch: TempDir, flags: &[&str]) -> Self {
        let model = scratch.path().display().to_string();
        let others: Vec<u8> = (0..=u8::MAX).filter(|&byte| byte != b'z').collect();
        fs::write(scratch.path().join("generation_config.json"), json!({"suppress_tokens": others}).to_string())
            .unwrap();
        let pair = nix::pty::openpty(None, None).unwrap();
        let side = || pair.slave.try_clone().unwrap();
        // Only a session's controlling terminal turns Ctrl-C into a signal.
        let mut command = Command::new("setsid");
        command.args(["--ctty", env!("CARGO_BIN_EXE_verbatim"), "run", &model, "--backend", "cpu", "--threads", "1"]);
        command.args(flags).arg("--receipt").arg(scratch.path().join("receipt.json"));
        command.env("TERM", "xterm").env("VERBATIM_CACHE", env!("CARGO_TARGET_TMPDIR")).env_remove("VERBATIM_LOG");
        let process = command.stdin(side()).stdout(side()).stderr(side()).spawn().unwrap();
        let (keyboard, (shown, screen)) = (File::from(pair.master), mpsc::channel());
        let mut output = keyboard.try_clone().unwrap();
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut bytes) {
                drop(shown.send(bytes[..count].to_vec()));
            }
        });
        let mut terminal = Self { process, keyboard, screen, unread: String::new(), scratch };
        terminal.read_to(READING);
        terminal
    }

    #[track_caller]
    fn read_to(&mut self, end: &str) -> String {
        loop {
            if let Some(place) = self.unread.find(end) {
                return self.unread.drain(..place + end.len()).collect();
            }
            let Ok(bytes) = self.screen.recv_timeout(Duration::from_secs(60)) else {
                panic!("{end:?} did not come after {:?}", self.unread);
            };
            self.unread += &String::from_utf8_lossy(&bytes);
        }
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Gives all that is shown until the next prompt.
    #[track_caller]
    fn enter(&mut self, keys: &str) -> String {
        self.press(&format!("{keys}\r"));
        self.read_to(READING)
    }

    /// What the model was last given.
    fn prompt(&self) -> String {
        let mut receipt: Value =
            serde_json::from_slice(&fs::read(self.scratch.path().join("receipt.json")).unwrap()).unwrap();
        String::from_utf8(serde_json::from_value(receipt["prompt_token_ids"].take()).unwrap()).unwrap()
    }

    fn leave_with(mut self, keys: &str) {
        self.press(keys);
        assert!(self.process.wait().unwrap().success());
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}

#[test]
fn lines_are_edited_recalled_and_pasted_whole() {
    let mut terminal = Terminal::open(&["--max-tokens", "2"]);
    terminal.enter(&format!("helo{LEFT}l"));
    terminal.enter(&format!("{UP} again"));
    terminal.enter("\x1b[200~  one\r/bye\r\tthree\x1b[201~");
    terminal.enter("first\x1b\rsecond");
    let prompt = terminal.prompt();
    let questions: Vec<_> = prompt.split("user:\n").skip(1).map(|turn| turn.split('$').next().unwrap()).collect();
    assert_eq!(questions, ["hello", "hello again", "  one\n/bye\n\tthree", "first\nsecond"]);
    terminal.leave_with("\x04");
}

#[test]
fn ctrl_c_stops_the_reply_and_keeps_the_conversation() {
    let mut terminal = Terminal::open(&[]);
    for question in ["one\r", "two\r"] {
        terminal.press(question);
        terminal.read_to("zzz");
        terminal.press(CTRL_C);
        assert_mentions(&terminal.read_to(READING), "[Stopped");
        terminal.press(&format!("dropped{CTRL_C}"));
        assert_mentions(&terminal.read_to(READING), "to leave");
    }
    let prompt = terminal.prompt();
    assert_mentions(&prompt, "user:\none$\nassistant:\nzzz");
    assert_mentions(&prompt, "z$\nuser:\ntwo$");
    terminal.leave_with("/bye\r");
}

#[test]
fn commands_are_not_sent_and_no_log_line_is_shown() {
    let mut terminal = Terminal::open(&["--max-tokens", "2", "--seed", "41", "--system", "Be brief."]);
    assert_mentions(&terminal.enter("/help"), "/bye");
    assert_mentions(&terminal.enter("/halp"), "no command /halp");
    let shown = terminal.enter("/etc/hosts");
    assert!(shown.contains("zz") && !shown.contains("INFO"), "{shown:?}");
    assert_eq!(terminal.prompt().matches("user:").count(), 1);
    assert_mentions(&terminal.enter("/stats"), "seed 41");
    terminal.enter("/clear");
    assert_mentions(&terminal.enter("/continue"), "no unfinished answer");
    terminal.enter("anew");
    assert_mentions(&terminal.prompt(), "Be brief.$\nuser:\nanew$");
}

#[test]
fn a_reply_that_is_cut_off_says_what_to_do() {
    let mut terminal = Terminal::open(&["--max-tokens", "20", "--context", "72"]);
    assert_mentions(&terminal.enter("hi"), "[Cut off at the limit of 20 tokens. /continue goes on]");
    terminal.enter("/continue");
    assert_mentions(&terminal.enter("/continue"), "end of the context, 72 tokens. Use /clear");
    assert!(terminal.prompt().ends_with(&format!("assistant:\n{}", "z".repeat(40))), "{}", terminal.prompt());
    assert_mentions(&terminal.enter("more"), "[Not sent");
    terminal.enter("/clear");
    assert_mentions(&terminal.enter("more"), "zzz");
}

#[test]
fn an_image_goes_with_the_next_message_and_stays_in_the_conversation() {
    let scratch = tempfile::tempdir().unwrap();
    for part in ["vision/qwen3_5_vl", "vision-text/tokenizer", "vision-text/qwen3_5_vl"] {
        copy_folder(testdata().join(part).to_str().unwrap(), scratch.path());
    }
    let (image, receipt) = (scratch.path().join("a shot.jpg"), scratch.path().join("receipt.json"));
    fs::copy(testdata().join("images/files/exif-6.jpg"), &image).unwrap();
    let pictures = || {
        let receipt: Value = serde_json::from_slice(&fs::read(&receipt).unwrap()).unwrap();
        receipt["prompt_pictures"].as_array().map_or(0, Vec::len)
    };
    let mut terminal = Terminal::on_model_in(scratch, &["--max-tokens", "2"]);
    assert_mentions(&terminal.enter("/image missing.png"), "cannot read missing.png");
    for (count, typed) in [(1, format!("'{}'", image.display())), (2, image.display().to_string().replace(' ', "\\ "))]
    {
        assert_mentions(&terminal.enter(&format!("/image {typed}")), "21 x 35");
        terminal.enter("What is it?");
        terminal.enter("Sure?");
        assert_eq!(pictures(), count);
    }
}
