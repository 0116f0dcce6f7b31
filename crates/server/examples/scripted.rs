//! Serves a model that says given replies, for trying real clients against: see `tools/clients/agents.py`.
//!
//! usage: scripted FOLDER VOCABULARY PORT MARKER REPLY...
//!
//! FOLDER has a tokenizer and a ChatML template. The model says the reply whose index is the number of times that the
//! prompt holds MARKER, or the last one.

use std::error::Error;
use std::path::Path;

use verbatim_chat::Chat;
use verbatim_core::{Profile, Service};
use verbatim_engine::scripted;
use verbatim_server::Options;

const CONTEXT: usize = 1 << 17;
const TURN: &str = "<|im_start|>assistant\n";

fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let Some(([folder, vocabulary, port, marker], replies @ [_, ..])) = arguments.split_first_chunk() else {
        return Err("usage: scripted FOLDER VOCABULARY PORT MARKER REPLY...".into());
    };
    let chat = Chat::load(Path::new(folder), None, vocabulary.parse()?)?;
    let (turn, marker) = (chat.encode_with(TURN, false)?, chat.encode_with(marker, false)?);
    let replies = replies.iter().map(|reply| chat.encode_with(reply, false)).collect::<Result<Vec<_>, _>>()?;
    let end = *chat.end_tokens().first().ok_or("the model names no end token")?;

    let script = move |history: &[u32]| {
        let said = history.windows(turn.len()).rev().position(|tokens| tokens == turn).unwrap_or(0);
        let step = history[..history.len() - said].windows(marker.len()).filter(|&tokens| tokens == marker).count();
        replies[step.min(replies.len() - 1)].get(said).copied().unwrap_or(end)
    };
    let engine = scripted::start(vocabulary.parse()?, &verbatim_engine::Options::for_cpu(CONTEXT), script);
    let profile = Profile::new(chat, CONTEXT, vocabulary.parse()?);
    let service = Service::new(engine, Profile { name: "scripted".into(), fingerprint: "scripted".into(), ..profile })?;
    Ok(verbatim_server::serve(service, Options { port: port.parse()?, ..Options::default() })?)
}
