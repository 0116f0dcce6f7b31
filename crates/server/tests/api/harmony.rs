//! gpt-oss's format through each API, streamed and whole.

use std::fs;

use serde_json::json;
use verbatim_server::Options;

use crate::model::{Model, folder, templates, with};
use crate::tools::offer;
use crate::wire::said;

const REASONING: &str = "<|start|>assistant<|channel|>analysis<|message|>hm<|end|><|start|>assistant";

/// Harmony's marks take the places of other tokens, and the prompt has the marker that scripts start from.
fn model() -> Model {
    let template = fs::read_to_string(templates().join("harmony.jinja")).unwrap();
    let folder = folder(&template.replace("prompt %}<|start|>", "prompt %}<|assistant|><|start|>"));
    let marks = [
        ("<|end|>", "<|return|>"),
        ("<|user|>", "<|end|>"),
        ("<|system|>", "<|start|>"),
        ("<|tool|>", "<|message|>"),
        ("<|channel>", "<|channel|>"),
        ("<channel|>", "<|constrain|>"),
        ("<|tool_call>", "<|call|>"),
    ];
    for path in ["tokenizer.json", "tokenizer_config.json"].map(|name| folder.path().join(name)) {
        let text = fs::read_to_string(&path).unwrap();
        fs::write(path, marks.iter().fold(text, |text, (old, new)| text.replace(old, new))).unwrap();
    }
    Model::load(folder.path(), &verbatim_engine::Options::for_gpu(8192), &Options::default())
}

#[test]
fn channels_become_reasoning_text_and_calls() {
    let (model, request) = (model(), with(&offer(), json!({"reasoning_effort": "low"})));
    let answer = said(model.says(&format!("{REASONING}<|channel|>final<|message|>Hi")), &request);
    assert_eq!((answer.reasoning.as_str(), answer.text.as_str(), answer.calls.len()), ("hm", "Hi", 0));

    let call = r#"<|channel|>commentary to=functions.write <|constrain|>json<|message|>{"text": "x"}<|call|>more"#;
    let call = said(model.says(&format!("{REASONING}{call}")), &request);
    assert_eq!((call.text.as_str(), call.cut_off, call.arguments(0)), ("", false, json!({"text": "x"})));
}

#[test]
fn a_forced_call_follows_the_reasoning() {
    let choice = json!({"type": "function", "function": {"name": "clock"}});
    let request = with(&offer(), json!({"reasoning_effort": "low", "tool_choice": choice}));
    let call = said(model().says(&format!("{REASONING}<|channel|>final<|message|>No")), &request);
    assert_eq!((call.reasoning.as_str(), call.text.as_str(), call.calls.len()), ("hm", "", 1));
    assert_eq!((call.cut_off, call.arguments(0)), (false, json!({})));
}
