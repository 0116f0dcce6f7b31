//! The library, as a program calls it.

use std::ops::ControlFlow;

use verbatim::{BackendChoice, Conversation, ErrorKind, Message, Model, Options, Piece, Result, Settings};

use crate::support::{assert_mentions, text_model};

fn on_the_cpu() -> Options {
    let mut options = Options::default();
    options.device.backend = BackendChoice::Cpu;
    options
}

fn say(model: &Model, question: &str, settings: &Settings) -> Result<String> {
    let conversation = Conversation { messages: vec![Message::user(question)], ..Conversation::default() };
    let mut said = String::new();
    let reply = model.chat(&conversation, settings, |piece| {
        if let Piece::Text(text) = piece {
            said += text;
        }
        ControlFlow::Continue(())
    })?;
    assert_eq!(said, reply.choices[0].message.text);
    Ok(said)
}

#[test]
fn a_model_works_inside_either_kind_of_tokio_runtime() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = text_model(scratch.path());
    // More tokens than Tokio lets a task receive without yielding.
    let settings = Settings { seed: Some(7), max_tokens: Some(300), ignore_end: true, ..Settings::default() };
    let converse = move || say(&Model::load(&folder, &on_the_cpu()).unwrap(), "Name three rivers.", &settings).unwrap();
    let outside = converse();
    assert!(outside.len() > 100);
    for mut builder in [tokio::runtime::Builder::new_current_thread(), tokio::runtime::Builder::new_multi_thread()] {
        let (runtime, in_task) = (builder.build().unwrap(), converse.clone());
        assert_eq!(runtime.block_on(async { converse() }), outside);
        assert_eq!(runtime.block_on(runtime.spawn(async move { in_task() })).unwrap(), outside);
    }
}

#[test]
fn errors_have_a_kind_and_a_field() {
    let scratch = tempfile::tempdir().unwrap();
    let empty = Model::load(scratch.path().to_str().unwrap(), &on_the_cpu()).err().unwrap();
    assert_eq!(empty.kind(), ErrorKind::Checkpoint);
    assert_mentions(&empty.to_string(), "config.json");

    let (folder, mut options) = (text_model(scratch.path()), on_the_cpu());
    options.engine.memory_gib = Some(0.00001);
    assert_eq!(Model::load(&folder, &options).err().unwrap().kind(), ErrorKind::Start);

    (options.engine.memory_gib, options.engine.context) = (None, Some(256));
    let model = Model::load(&folder, &options).unwrap();
    let invalid = say(&model, "hi", &Settings { top_p: Some(2.0), ..Settings::default() }).unwrap_err();
    assert_eq!((invalid.kind(), invalid.field()), (ErrorKind::InvalidRequest, Some("top_p")));
    let too_long = say(&model, &"a".repeat(300), &Settings::default()).unwrap_err();
    assert!(matches!(too_long.kind(), ErrorKind::TooLong { prompt: 300.., context: 256 }), "{too_long:?}");
}
