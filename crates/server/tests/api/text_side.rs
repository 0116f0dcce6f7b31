//! Tokenizers, templates, replies and schemas as they really are, on every API. The `chat` crate tests each at length.

use std::fs;

use serde_json::{Value, json};
use verbatim_server::Options;

use crate::model::{CHAT, COMPLETIONS, Model, ask, folder, templates, with};
use crate::tools::{TEMPLATES, lead, offer, write_call};
use crate::wire::{function, said, text};

fn template(name: &str) -> String {
    fs::read_to_string(templates().join(name).with_extension("jinja")).unwrap()
}

/// A model with `template`, whose files `edit` has changed.
fn edited(template: &str, edit: impl FnOnce(&std::path::Path)) -> Model {
    let folder = folder(template);
    edit(folder.path());
    Model::load(folder.path(), &verbatim_engine::Options::for_gpu(8192), &Options::default())
}

#[test]
fn a_stop_may_be_a_special_token_or_hold_one() {
    let model = Model::new("plain");
    model.says("one\n<|user|>two");
    for (stop, expected) in [("<|user|>", "one\n"), ("\n<|user|>t", "one")] {
        for skip in [true, false] {
            let request = json!({"stop": [stop], "skip_special_tokens": skip});
            assert_eq!(model.ok(CHAT, &ask(request))["choices"][0]["message"]["content"], expected);
        }
    }
}

#[test]
fn a_new_turn_has_no_space_that_the_decoder_drops() {
    let tokenizer = json!({
        "decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
        "model": {"type": "BPE", "vocab": {"▁": 0, "a": 1, "▁a": 2}, "merges": [["▁", "a"]]},
    });
    let model = edited("{{ messages[0].content }}", |folder| {
        fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    });
    let request = json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 2});
    assert_eq!(model.follows(|_| 2).ok(CHAT, &request)["choices"][0]["message"]["content"], "a a");
    assert_eq!(model.ok(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 2}))["choices"][0]["text"], " a a");
}

#[test]
fn a_token_that_only_the_config_lists_is_read_and_printed() {
    let model = edited(&template("plain"), |folder| {
        let config = json!({"eos_token": "<|end|>", "added_tokens_decoder": {"274": {"content": "<new>"}}});
        fs::write(folder.join("tokenizer_config.json"), config.to_string()).unwrap();
    });
    assert_eq!(model.ok("/tokenize", &json!({"prompt": "<new>", "add_special_tokens": false}))["tokens"], json!([274]));
    assert_eq!(said(model.picks(vec![274]), &ask(json!({}))).text, "<new>");
}

#[test]
fn calls_follow_the_tool_use_template() {
    let model = edited(&template("plain"), |folder| {
        fs::create_dir(folder.join("additional_chat_templates")).unwrap();
        fs::write(folder.join("additional_chat_templates/tool_use.jinja"), template("gemma")).unwrap();
    });
    assert_eq!(model.prompt(CHAT, &offer()), Model::new("gemma").prompt(CHAT, &offer()));
    assert_eq!(said(model.says(&write_call("gemma", "x")), &offer()).arguments(0), json!({"text": "x"}));
}

#[test]
fn replies_are_read_as_models_write_them() {
    let unmarked = format!("{}{}", lead("xml"), write_call("xml", "x").replace("<tool_call>\n", ""));
    assert_eq!(said(Model::new("xml").says(&unmarked), &offer()).arguments(0), json!({"text": "x"}));

    let joined = [write_call("bare", "x"), write_call("bare", "y")].join("; ");
    assert_eq!(said(Model::new("bare").says(&joined), &offer()).arguments(1), json!({"text": "y"}));

    let off = ask(json!({"chat_template_kwargs": {"enable_thinking": false}}));
    let open_ended = edited("{{ messages[0].content }}<|assistant|>{# <|channel> #}", |_| {});
    assert_eq!(
        open_ended.says("<|channel>thought\n<channel|>Hi").ok(CHAT, &off)["choices"][0]["message"]["content"],
        "Hi"
    );

    let always_thinks = edited("{{ messages[0].content }}<|assistant|><think>{{ '\\n' }}", |_| {});
    assert_eq!(always_thinks.prompt(CHAT, &off), "hi<|assistant|><think>\n\n</think>\n\n");
}

fn object(properties: Value) -> Value {
    let required: Vec<&String> = properties.as_object().unwrap().keys().collect();
    json!({"type": "object", "properties": properties, "required": required})
}

#[test]
fn a_generated_schema_is_enforced_as_far_as_its_tool_asks() {
    let pet =
        |kind: &str| json!({"type": "object", "properties": {"kind": {"const": kind}}, "additionalProperties": false});
    let schema = object(json!({
        "file": {"type": "string", "format": "path", "maxLength": 0},
        "map": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": false},
        "pet": {"oneOf": [pet("cat"), pet("dog")], "discriminator": {"propertyName": "kind"}},
        "to": {"type": "string", "pattern": "^(?!x)", "maxLength": 0},
    }));
    for template in TEMPLATES {
        let model = Model::new(template);
        let mut request = ask(json!({"tools": [function("send", schema.clone())], "parallel_tool_calls": false}));
        let forced = with(&request, json!({"tool_choice": "required"}));
        let mut arguments = said(model.says(lead(template)), &forced).arguments(0);
        assert!(["cat", "dog"].contains(&text(&arguments["pet"].take()["kind"]).as_str()), "{template}");
        assert_eq!(arguments, json!({"file": "", "map": {}, "pet": null, "to": ""}), "{template}");

        request["tools"][0]["function"]["strict"] = true.into();
        let message = text(&model.refusal(CHAT, &request)["message"]);
        let expected = "`send` cannot be enforced: `pattern` at #/properties/to/pattern: look-around";
        assert!(message.contains(expected), "{template}: {message}");
    }
}

#[test]
fn a_grammars_own_fault_gets_a_400_that_names_it() {
    let model = Model::new("plain");
    let optional: Value = (0..499).map(|index| (format!("p{index}"), json!({"type": "string"}))).collect();
    for (request, cause) in [
        (json!({"guided_json": {"type": "object", "properties": optional}}), "499 optional properties"),
        (json!({"guided_regex": "a{1000000}"}), "very large repetitions"),
        (json!({"guided_grammar": "start: \"a\" start"}), "it can never end"),
    ] {
        let message = text(&model.refusal(CHAT, &ask(request))["message"]);
        assert!(message.contains(cause), "{message}");
    }
}
