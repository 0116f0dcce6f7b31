//! The command, batch files and the library give what the server does.

use std::fs;
use std::ops::ControlFlow;

use serde_json::{Value, json};
use verbatim::{BackendChoice, Conversation, ErrorKind, Message, Model, Options, Role, Settings};

use super::{CHAT, QWEN, Seer, about, ask, bits, file, part, path_of, text, user, with};
use crate::support::{Server, assert_mentions, text_model, verbatim};

fn bits_of_receipt(receipt: &Value) -> [Value; 4] {
    bits(&json!({"verbatim": {"receipt": receipt}}))
}

#[test]
fn run_shows_its_images_before_the_question() {
    let seer = Seer::new(QWEN);
    let names = ["rgb.png", "exif-6.jpg"];
    let (paths, saved) = (names.map(|name| path_of(name).display().to_string()), format!("{}.json", seer.model));
    let run = |status, model: &str, flags: &[&str]| {
        verbatim(status, &[&["run", model, "Which?", "--backend", "cpu"], flags].concat())
    };
    run(
        0,
        &seer.model,
        &["--image", &paths[0], "--image", &paths[1], "--temperature", "0", "--max-tokens", "4", "--receipt", &saved],
    );
    let request = ask([user([part(&file(names[0])), part(&file(names[1])), text("Which?")])]);
    let served = seer.serve(&[]).post(CHAT, &with(&request, json!({"temperature": 0, "ignore_eos": false})));
    assert_eq!(bits_of_receipt(&serde_json::from_slice(&fs::read(&saved).unwrap()).unwrap()), bits(&served));
    verbatim(0, &["replay", &saved, "--model", &seer.model, "--backend", "cpu"]);

    assert_mentions(
        &run(1, &seer.model, &["--image", &saved]),
        &format!("cannot read {saved}: the file is of no known format"),
    );
    let cut = seer.save("cut.png", &file("rgb.png").bytes()[..60]);
    assert_mentions(&run(1, &seer.model, &["--image", &cut]), &format!("{cut}: the PNG is damaged"));
    assert_mentions(
        &run(1, &text_model(&seer.scratch.path().join("text")), &["--image", &paths[0]]),
        "takes text only",
    );
}

#[test]
fn the_library_and_a_batch_file_take_images() {
    let (seer, image) = (Seer::new(QWEN), file("lossy.webp"));
    let expected = bits(&seer.serve(&[]).post(CHAT, &about(&image)));

    let mut options = Options::default();
    (options.device.backend, options.device.threads) = (BackendChoice::Cpu, Some(1));
    let model = Model::load(&seer.model, &options).unwrap();
    let settings =
        Settings { seed: Some(1), max_tokens: Some(4), ignore_end: true, receipt: true, ..Settings::default() };
    let chat = |message| {
        model.chat(&Conversation { messages: vec![message], ..Conversation::default() }, &settings, |_| {
            ControlFlow::Continue(())
        })
    };
    let question = Message::user("Look: ").with_image(image.clone()).with_text("What is it?");
    assert_eq!(bits_of_receipt(&chat(question.clone()).unwrap().receipt.unwrap()), expected);
    for unfit in [Message { role: Role::System, ..question.clone() }, Message { text: "Look".into(), ..question }] {
        assert_eq!(chat(unfit).unwrap_err().kind(), ErrorKind::InvalidRequest);
    }

    let input = seer.save("in.jsonl", json!({"custom_id": "a", "url": CHAT, "body": about(&image)}).to_string());
    let output = format!("{input}.out");
    verbatim(0, &["batch", &seer.model, "--backend", "cpu", "--input", &input, "--output", &output]);
    let line: Value = serde_json::from_slice(&fs::read(output).unwrap()).unwrap();
    assert_eq!(bits(&line["response"]["body"]), expected);
}

#[test]
fn a_quantised_checkpoint_keeps_its_settings_for_images() {
    let seer = Seer::new(QWEN);
    let written = format!("{}-q8", seer.model);
    verbatim(0, &["quantize", &seer.model, &written, "--bits", "8"]);
    let request = about(&file("rgb.png"));
    let replies = [Server::start(&[&written]), seer.serve(&["--bits", "8"])].map(|server| server.post(CHAT, &request));
    assert_eq!(bits(&replies[0]), bits(&replies[1]));
    assert_eq!(replies[0]["system_fingerprint"], replies[1]["system_fingerprint"]);
}
