//! Mistral's two syntaxes of calls, its reasoning, and what its templates insist on.

use std::sync::Arc;

use serde_json::json;
use verbatim_chat::{Chat, Conversation, Message, Tool, ToolChoice};

use crate::reading::read_text;
use crate::support::{accepts, calling, conversation, tool, with_marks};

const NAMED: &str = r#"[TOOL_CALLS]f[ARGS]{"a": 1}"#;
const LISTED: &str = r#"{"name": "f", "arguments": {"a": 1}}"#;

fn mistral(template: &str) -> Arc<Chat> {
    with_marks(template, &["<|end|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"])
}

fn asking() -> Conversation {
    let schema = json!({"properties": {"a": {"type": "integer"}}, "required": ["a"]});
    Conversation { tools: vec![Tool { strict: true, ..tool("f", schema) }], ..conversation([Message::user("hi")]) }
}

/// Each template with a reply of two calls, of which the second has an id.
fn two_calls() -> [(&'static str, String); 2] {
    [
        ("mistral", format!("{NAMED}{}", NAMED.replace("[ARGS]", "[CALL_ID]abcDEF123[ARGS]"))),
        ("mistral-list", format!("[TOOL_CALLS] [{LISTED}, {}]", LISTED.replace("}}", r#"}, "id": "abcDEF123"}"#))),
    ]
}

#[test]
fn several_calls_are_read_and_enforced() {
    for (template, calls) in two_calls() {
        let chat = mistral(template);
        let rules = |conversation| chat.prompt(&conversation).unwrap().rules;
        let read = read_text(&chat, &rules(asking()), &["]"], false, &format!("So: {calls}"));
        assert_eq!((read.text.as_str(), read.calls), ("So:", vec![r#"f{"a": 1}"#.to_owned(); 2]), "{template}");

        let takes =
            |conversation, reply: &str| accepts(&chat, &chat.guide(&rules(conversation)).unwrap().unwrap(), reply);
        let choosing = |tool_choice| Conversation { tool_choice, ..asking() };
        assert!(
            takes(asking(), &format!("So: {calls}")) && takes(choosing(ToolChoice::Required), &calls),
            "{template}"
        );
        assert!(!takes(asking(), &calls.replace(": 1", ": true")) && !takes(choosing(ToolChoice::Required), "No"));
        assert!(!takes(Conversation { single_call: true, ..asking() }, &calls), "{template}");
        assert!(!takes(choosing(ToolChoice::None), &calls) && takes(choosing(ToolChoice::None), "[1]"));
    }
}

#[test]
fn reasoning_and_what_is_no_call() {
    let chat = mistral("mistral");
    let rules = chat.prompt(&asking()).unwrap().rules;
    for (reply, reasoning, text, calls) in [
        (format!("[THINK]hm[/THINK]{NAMED}"), "hm", "", vec![r#"f{"a": 1}"#]),
        ("[TOOL_CALLS]f[ARGS][TOOL_CALLS]g[ARGS]{\"a\": \"}\n\"}".into(), "", "", vec!["f{}", r#"g{"a": "}\n"}"#]),
        ("[1] [TOOL_CALLS] is\na mark".into(), "", "[1] [TOOL_CALLS] is\na mark", vec![]),
        ("[TOOL_CALLS][ARGS]{}".into(), "", "[TOOL_CALLS][ARGS]{}", vec![]),
    ] {
        let read = read_text(&chat, &rules, &[], false, &reply);
        assert_eq!([read.reasoning, read.text], [reasoning, text], "{reply}");
        assert_eq!(read.calls, calls, "{reply}");
    }
}

#[test]
fn any_ids_and_a_question_after_a_result_are_taken() {
    let (long, short) = ("call_0123456789abcdef", "é-1");
    let turns = [calling(&[(long, "f"), (short, "f")]), Message::tool(short, "two"), Message::tool(long, "one")];
    let messages = [&[Message::user("hi")], &turns[..], &[Message::user("stop")]].concat();
    let render = |template| mistral(template).render(&Conversation { messages: messages.clone(), ..asking() }).unwrap();
    assert!(
        render("mistral-list").contains(r#""000000001"}]<|end|><|tool|>789abcdef: one<|end|><|tool|>000000001: two"#)
    );
    assert!(render("mistral").ends_with("two<|end|><|assistant|>...<|end|><|user|>stop<|end|><|assistant|>"));
}
