//! gpt-oss's channels and calls: reading them, enforcing them, and sending them back.

use std::sync::Arc;

use serde_json::json;
use verbatim_chat::{Chat, Conversation, Effort, Ending, Format, Guide, Message, Thinking, Tool, ToolChoice};

use crate::reading::read_text;
use crate::support::{accepts, allows, calling, conversation, tool, with_marks};

const THOUGHT: &str = "<|channel|>analysis<|message|>use to=functions.g<|end|><|start|>assistant";
const PREAMBLE: &str = "<|channel|>commentary<|message|>Now:<|end|><|start|>assistant";
const FINAL: &str = "<|channel|>final<|message|>";
const CALL_HEADERS: [&str; 4] = [
    "<|channel|>commentary to=functions.f <|constrain|>json<|message|>",
    " to=functions.f<|channel|>commentary json<|message|>",
    " to=functions.f<|channel|>commentary<|message|>",
    "<|channel|>analysis to=functions.f<|message|>",
];

/// Its settings name the end of a message as the end token, as a converter's do.
fn harmony() -> Arc<Chat> {
    with_marks(
        "harmony",
        &["<|end|>", "<|return|>", "<|call|>", "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"],
    )
}

fn asking() -> Conversation {
    let schema = json!({"properties": {"a": {"type": "integer"}}, "required": ["a"]});
    Conversation { tools: vec![Tool { strict: true, ..tool("f", schema) }], ..conversation([Message::user("hi")]) }
}

fn guide(chat: &Chat, conversation: &Conversation) -> Guide {
    chat.guide(&chat.prompt(conversation).unwrap().rules).unwrap().unwrap()
}

#[test]
fn a_reply_ends_at_a_return_or_a_call_and_not_with_its_first_message() {
    let chat = harmony();
    assert_eq!(chat.decode(chat.end_tokens()), "<|return|><|call|>");
}

#[test]
fn each_header_says_what_its_body_is() {
    let chat = harmony();
    let rules = chat.prompt(&asking()).unwrap().rules;
    let arguments = r#"{"a": "<|end|>}\""}"#;
    for header in CALL_HEADERS {
        let read = read_text(&chat, &rules, &[], false, &format!("{THOUGHT}{PREAMBLE}{header}{arguments}"));
        assert_eq!([read.reasoning, read.text], ["use to=functions.g", "Now:"], "{header}");
        assert_eq!(read.calls, [format!("f{arguments}")], "{header}");
    }
    let twice = format!("{0}{{}}<|end|><|start|>assistant{0}<|end|>", CALL_HEADERS[0]);
    for (reply, reasoning, text, calls) in [
        (format!("{THOUGHT}{THOUGHT}{FINAL}\nHi <"), "use to=functions.g\nuse to=functions.g", "\nHi <", vec![]),
        (format!("{PREAMBLE}{FINAL}Hi<|end|>"), "", "Now:\nHi", vec![]),
        (format!("{THOUGHT}<|channel|>fin"), "use to=functions.g", "", vec![]),
        ("to be plain".into(), "", "to be plain", vec![]),
        (twice, "", "", vec!["f{}", "f{}"]),
        ("<|channel|>analysis to=python code<|message|>print(1)".into(), "", "", vec!["pythonprint(1)"]),
    ] {
        let read = read_text(&chat, &rules, &[], false, &reply);
        assert_eq!([read.reasoning, read.text], [reasoning, text], "{reply}");
        assert_eq!(read.calls, calls, "{reply}");
    }
    let raw = format!("{THOUGHT}{FINAL}Hi");
    assert_eq!(read_text(&chat, &Default::default(), &[], false, &raw).text, raw);
    assert_eq!(read_text(&chat, &rules, &["use", "i"], false, &raw).text, "H");
}

#[test]
fn the_choice_of_tools_and_the_format_bind_the_last_message() {
    let chat = harmony();
    let (good, answer) = (format!(r#"{}{{"a": 1}}"#, CALL_HEADERS[0]), format!("{FINAL}Hi"));
    let (formatted, announced) = (format!("{FINAL}yes"), format!("{PREAMBLE}{good}"));
    let format = Some(Format::Choice(vec!["yes".into()]));
    for (conversation, accepted) in [
        (asking(), [true, true, true, true]),
        (Conversation { tool_choice: ToolChoice::Required, ..asking() }, [true, false, false, false]),
        (Conversation { tool_choice: ToolChoice::None, ..asking() }, [false, false, true, true]),
        (Conversation { format: format.clone(), ..asking() }, [true, false, false, true]),
        (Conversation { format, tools: vec![], ..asking() }, [false, false, false, true]),
    ] {
        let guide = guide(&chat, &conversation);
        for lead in ["", THOUGHT] {
            let takes = |reply: &String| accepts(&chat, &guide, &format!("{lead}{reply}"));
            assert_eq!([&good, &announced, &answer, &formatted].map(takes), accepted, "{conversation:?}");
            assert!(![good.replace('1', "true"), good.replace(".f ", ".g "), String::new()].iter().any(takes));
            for header in CALL_HEADERS {
                assert_eq!(takes(&format!(r#"{header}{{"a": 1}}"#)), accepted[0], "{header}");
                assert!(!takes(&format!("{header}{{}}")), "{header}");
            }
        }
    }
}

#[test]
fn a_budget_closes_the_analysis_for_good() {
    let (chat, thinking) = (harmony(), Thinking { budget: Some(2), ..Thinking::default() });
    let mut guide = guide(&chat, &Conversation { thinking, ..conversation([Message::user("hi")]) });
    let thought = "<|channel|>analysis<|message|>hm\n<|end|><|start|>assistant";
    assert!(accepts(&chat, &guide, &format!("{thought}{FINAL}Hi")));
    assert!(!accepts(&chat, &guide, &format!("{THOUGHT}{FINAL}Hi")));
    assert!(!accepts(&chat, &guide, &format!("{thought}{thought}{FINAL}Hi")));

    // No token is forced past the start of a free body.
    chat.encode_with("<|channel|>a", false).unwrap().into_iter().for_each(|token| guide.consume(token));
    assert_eq!(chat.decode(&guide.forced()), "nalysis");
    chat.encode_with("nalysis<|message|>", false).unwrap().into_iter().for_each(|token| guide.consume(token));
    assert!(guide.forced().is_empty() && allows(&guide.allowed().unwrap(), b'x'.into()));
}

#[test]
fn thinking_is_switched_off_by_an_empty_analysis() {
    let (chat, thinking) = (harmony(), Thinking { enabled: Some(false), ..Thinking::default() });
    let off = Conversation { thinking, ..asking() };
    assert!(chat.render(&off).unwrap().ends_with("assistant<|channel|>analysis<|message|><|end|><|start|>assistant"));
    assert!(
        accepts(&chat, &guide(&chat, &off), FINAL)
            && !accepts(&chat, &guide(&chat, &off), &format!("{THOUGHT}{FINAL}"))
    );
    let thinking = Thinking { effort: Some(Effort::Max), ..Thinking::default() };
    assert!(chat.render(&Conversation { thinking, ..asking() }).unwrap().contains("Reasoning: high"));
}

#[test]
fn an_answer_that_is_continued_has_no_header() {
    let (chat, messages) = (harmony(), vec![Message::user("hi"), Message::assistant("Well")]);
    let continued = Conversation { messages, ending: Ending::Continue, ..asking() };
    assert!(accepts(&chat, &guide(&chat, &continued), ", no"));
    let format = Some(Format::Choice(vec!["yes".into()]));
    assert!(accepts(&chat, &guide(&chat, &Conversation { format, ..continued.clone() }), "yes"));
    let forced = Conversation { tool_choice: ToolChoice::Required, ..continued };
    let call = format!(r#"<|end|><|start|>assistant{}{{"a": 1}}"#, CALL_HEADERS[0]);
    assert!(accepts(&chat, &guide(&chat, &forced), &call));
    assert_eq!(read_text(&chat, &chat.prompt(&forced).unwrap().rules, &[], false, &call).calls, [r#"f{"a": 1}"#]);
}

#[test]
fn parallel_calls_and_their_text_all_reach_the_prompt() {
    let calls = Message { text: "Now:".into(), reasoning: "hm".into(), ..calling(&[("1", "f"), ("2", "g")]) };
    let messages = vec![Message::user("hi"), calls, Message::tool("2", "two"), Message::tool("1", "one")];
    let prompt = harmony().render(&Conversation { messages, ..asking() }).unwrap();
    let parts = [
        "analysis<|message|>hm\n\nNow:",
        "to=functions.f",
        "functions.f<|message|>one",
        "to=functions.g",
        "g<|message|>two",
    ];
    let places = parts.map(|part| prompt.find(part));
    assert!(places[0].is_some() && places.is_sorted(), "{prompt}");
}

#[test]
fn the_default_of_a_choice_reaches_the_template_as_text() {
    let tools = vec![tool("f", json!({"properties": {"a": {"enum": [1, 2], "default": 1}, "b": {"default": 2}}}))];
    let prompt = harmony().render(&Conversation { tools, ..asking() }).unwrap();
    assert!(prompt.contains(r#""default": "1"}, "b": {"default": 2}"#), "{prompt}");
}
