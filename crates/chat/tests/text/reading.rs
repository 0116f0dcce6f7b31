//! Replies as models really write them, stop strings, and where tokens stand in the text.

use std::sync::Arc;

use serde_json::json;
use verbatim_chat::{
    Chat, Conversation, Ending, Format, Message, Opening, Piece, Reader, Rules, TextOffsets, Thinking,
};

use crate::support::{Random, calling, chat, conversation, load, sentence_piece, template, tool};

#[derive(Debug, Default, PartialEq)]
pub struct Read {
    pub reasoning: String,
    pub text: String,
    /// Each as its name and then its arguments.
    pub calls: Vec<String>,
    pub stop: Option<String>,
}

fn read(mut reader: Reader, tokens: &[u32], end: u32) -> Read {
    let mut pieces = Vec::new();
    for &token in tokens {
        if !reader.is_stopped() {
            reader.push(token, &mut pieces);
        }
    }
    reader.push_end(end);
    let mut read = Read { stop: reader.finish(true, &mut pieces).stop, ..Read::default() };
    for piece in pieces {
        match piece {
            Piece::Reasoning(text) => read.reasoning += &text,
            Piece::Text(text) => read.text += &text,
            Piece::Call(name) => read.calls.push(name),
            Piece::Arguments(text) => *read.calls.last_mut().unwrap() += &text,
        }
    }
    read
}

pub fn read_text(chat: &Arc<Chat>, rules: &Rules, stops: &[&str], show_special: bool, text: &str) -> Read {
    let stops: Vec<String> = stops.iter().map(|&stop| stop.to_owned()).collect();
    let reader = Reader::new(chat.clone(), rules, &stops, show_special).sibling();
    read(reader, &chat.encode_with(text, false).unwrap(), chat.end_tokens()[0])
}

fn with_tools() -> Rules {
    let tools = vec![tool("f", json!({"properties": {"a": {"type": "integer"}}}))];
    Rules { tools, opening: Opening::MayThink, ..Rules::default() }
}

#[test]
fn the_stop_that_ends_first_cuts_the_text_and_only_its_beginnings_are_held() {
    let (chat, mut random) = (chat("plain"), Random(7));
    let word = |random: &mut Random, most| (0..=random.below(most)).map(|_| random.pick(&['a', 'b', 'é'])).collect();
    let mut stopped = 0;
    for _ in 0..3000 {
        let stops: Vec<String> = (0..=random.below(4)).map(|_| word(&mut random, 6)).collect();
        let text: String = word(&mut random, 20);
        let (mut reader, mut pieces) = (Reader::new(chat.clone(), &Rules::default(), &stops, false), Vec::new());
        for (at, character) in text.char_indices() {
            let so_far = &text[..at + character.len_utf8()];
            so_far[at..].bytes().for_each(|byte| reader.push(byte.into(), &mut pieces));
            let hit = stops.iter().filter(|stop| so_far.ends_with(*stop)).map(String::len).max();
            let mut starts = so_far.char_indices().map(|(at, _)| at);
            let undecided = starts.find(|&at| stops.iter().any(|stop| stop.starts_with(&so_far[at..])));
            let expected = &so_far[..hit.map(|length| so_far.len() - length).or(undecided).unwrap_or(so_far.len())];
            let given = pieces.iter().map(|piece| if let Piece::Text(text) = piece { text.as_str() } else { "?" });
            assert_eq!(
                (given.collect::<String>().as_str(), reader.is_stopped()),
                (expected, hit.is_some()),
                "{stops:?}"
            );
            if hit.is_some() {
                stopped += 1;
                break;
            }
        }
    }
    assert!((500..2900).contains(&stopped), "{stopped}");
}

#[test]
fn the_longest_list_of_stops_is_followed_through_a_long_reply() {
    let stops: Vec<String> = (0..256).map(|number| format!("{}{number:04}", "a".repeat(1019))).collect();
    let (chat, text) = (chat("plain"), format!("{}0255 and on", "a".repeat(100_000)));
    let read = read_text(&chat, &Rules::default(), &stops.iter().map(String::as_str).collect::<Vec<_>>(), false, &text);
    assert_eq!((read.text.len(), read.stop.as_ref()), (100_000 - 1019, stops.last()));
}

#[test]
fn a_stop_that_holds_a_control_token_fires_whether_or_not_it_is_printed() {
    let chat = chat("tagged");
    for (reply, stop, text) in [
        ("one<|user|>two", "<|user|>", "one"),
        ("<|user|>two", "<|user|>", ""),
        ("one\n<|user|>two three", "\n<|user|>two", "one"),
        ("one<<|user|>two", "<<|user|>", "one"),
        ("one.", ".<|end|>", "one"),
        ("<think>hm<|user|>on</think>two", "<|user|>", ""),
        ("<think>hm</think>two", "</think>", ""),
        ("one<tool_call>{\"name\": \"f\"}</tool_call>", "<tool_call>", "one"),
    ] {
        for show_special in [false, true] {
            let read = read_text(&chat, &with_tools(), &["never", stop], show_special, reply);
            assert_eq!((read.text.as_str(), read.stop.as_deref(), read.calls.len()), (text, Some(stop), 0), "{reply}");
        }
    }
    let unmatched = read_text(&chat, &with_tools(), &["user", "<|user|>x"], false, "a<|user|>b");
    assert_eq!(unmatched, Read { text: "ab".into(), ..Read::default() });
    let in_a_file = r#"<tool_call>{"name": "f", "arguments": {"a": "<|user|>"}}</tool_call>"#;
    assert_eq!(read_text(&chat, &with_tools(), &["<|user|>"], false, in_a_file).calls, [r#"f{"a": "<|user|>"}"#]);
}

#[test]
fn an_empty_thought_is_not_part_of_the_answer_when_thinking_is_off() {
    let (chat, thinking) = (chat("gemma"), Thinking { enabled: Some(false), ..Thinking::default() });
    let messages = [Message::user("hi"), calling(&[("1", "f")]), Message::tool("1", "r")];
    let rules = chat.prompt(&Conversation { thinking, ..conversation(messages) }).unwrap().rules;
    let read = read_text(&chat, &rules, &[], false, "<|channel>thought\n<channel|>Hi");
    assert_eq!(read, Read { text: "Hi".into(), ..Read::default() });
}

#[test]
fn an_xml_call_needs_no_marker_if_its_tool_is_on_offer() {
    let (chat, call) = (chat("xml"), "<function=f>\n<parameter=a>\n1\n</parameter>\n</function>");
    let other = call.replace("=f>", "=g>");
    for (reply, text, calls) in [
        (format!("Now:\n{call}\n</tool_call>"), "Now:", 1),
        (format!("{call}\n{call}"), "", 2),
        (format!("<think>so {call}"), "", 1),
        (format!("<think>{call}</think>no"), "no", 0),
        (other.clone(), &other, 0),
        ("a <function=\n<function=f".into(), "a <function=\n<function=f", 0),
    ] {
        let read = read_text(&chat, &with_tools(), &[], false, &reply);
        assert_eq!((read.text.as_str(), read.calls), (text, vec![r#"f{"a": 1}"#.to_owned(); calls]), "{reply}");
    }
    assert_eq!(read_text(&chat, &Rules::default(), &[], false, call).text, call);
}

#[test]
fn a_value_has_the_type_that_its_schema_gives_it() {
    let parameters =
        json!({"properties": {"n": {"type": "number"}, "any": {}}, "additionalProperties": {"type": "string"}});
    let rules = Rules { tools: vec![tool("f", parameters)], ..Rules::default() };
    let values = [("n", "1e999"), ("any", "1e999"), ("other", "12")];
    let xml: String = values.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).collect();
    let read = read_text(&chat("xml"), &rules, &[], false, &format!("<function=f>\n{xml}</function>"));
    assert_eq!(read.calls, [r#"f{"n": 1e999, "any": "1e999", "other": "12"}"#]);
}

#[test]
fn glms_calls_are_read_with_or_without_line_breaks() {
    let (chat, rules) = (chat("glm"), Rules { opening: Opening::Thinking, ..with_tools() });
    let call = "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>";
    let spaced = call.replace("<arg_", "\n<arg_").replace("</tool", "\n</tool");
    let (one, mention) = (r#"f{"a": 1}"#, "the <tool_call> tag, <tool_call></tool_call> or <tool_call>this<b>");
    for (reply, reasoning, text, calls) in [
        (format!("hm</think>So:{call}{spaced}<tool_call>g</tool_call>"), "hm", "So:", vec![one, one, "g{}"]),
        (format!("hm{call}"), "hm", "", vec![one]),
        (format!("{call}</think>{mention}"), call, mention, vec![]),
        (format!("</think>{}", call.replace('1', "\n</arg_value>x\n")), "", "", vec![r#"f{"a": "\n</arg_value>x\n"}"#]),
    ] {
        let read = read_text(&chat, &rules, &[], false, &reply);
        assert_eq!([read.reasoning, read.text], [reasoning, text], "{reply}");
        assert_eq!(read.calls, calls, "{reply}");
    }
}

#[test]
fn bare_calls_may_be_joined_by_a_separator() {
    let (chat, call) = (chat("bare"), r#"{"name": "f", "parameters": {"a": 1}}"#);
    for (reply, text, calls) in [
        (format!("{call}; {call};\n{call};"), "", 3),
        (format!("{call} , {call}"), "", 2),
        (format!("{call}; that is all"), "; that is all", 1),
        (format!("{call}; {{\"name\": \"Ada\"}}"), "; {\"name\": \"Ada\"}", 1),
    ] {
        let read = read_text(&chat, &with_tools(), &[], false, &reply);
        assert_eq!((read.text.as_str(), read.calls), (text, vec![r#"f{"a": 1}"#.to_owned(); calls]), "{reply}");
    }
}

fn sentence_piece_chat() -> Arc<Chat> {
    Arc::new(load(&[("tokenizer.json", sentence_piece()), ("chat_template.jinja", template("plain").into())]).unwrap())
}

#[test]
fn a_new_turn_begins_as_the_decoder_begins_it() {
    let text = |chat: &Arc<Chat>, rules: &Rules, reply: &str| read_text(chat, rules, &[], false, reply).text;
    let (pieces, talk) = (sentence_piece_chat(), conversation([Message::user("a"), Message::assistant("b")]));
    let rules = |talk: &Conversation| pieces.prompt(talk).unwrap().rules;
    // The tokenizer puts a space before the text that it encodes.
    assert_eq!([text(&pieces, &rules(&talk), "a b"), text(&pieces, &rules(&talk), " a")], ["a b", " a"]);
    assert_eq!(text(&pieces, &rules(&Conversation { ending: Ending::Continue, ..talk.clone() }), "a b"), " a b");
    assert_eq!(text(&pieces, &Rules::default(), "a b"), " a b");
    let format = Some(Format::Regex(" a b".into()));
    assert_eq!(text(&pieces, &rules(&Conversation { format, ..talk.clone() }), "a b"), " a b");
    assert_eq!(text(&chat("plain"), &rules(&talk), " a"), " a");
}

#[test]
fn offsets_point_into_the_text() {
    let (bytes, pieces) = (chat("plain"), sentence_piece_chat());
    let of_text = |chat: &Chat, text: &str| chat.text_offsets(text, &chat.encode(text).unwrap());
    assert_eq!(of_text(&bytes, "a鱻 b"), [0, 0, 1, 1, 1, 2, 3]);
    assert_eq!(of_text(&bytes, "<s>a<|end|>b"), [0, 3, 4, 11]);
    assert_eq!(of_text(&pieces, "a b鱻a"), [0, 0, 1, 3, 3, 3, 4]);
    assert_eq!(bytes.decode_with_offsets(&bytes.encode("a鱻b").unwrap()), ("<s>a鱻b".into(), vec![0, 3, 4, 4, 4, 5]));
    assert_eq!(pieces.decode_with_offsets(&pieces.encode_with("a b", false).unwrap()), ("a b".into(), vec![0, 1]));

    // `é`, a special token, a lead byte that nothing continues, and `b`.
    let generated = [0xC3, 0xA9, 256, 0xE9, 98];
    for (show_special, expected) in [(false, [5, 5, 6, 6, 7]), (true, [5, 5, 6, 9, 10])] {
        let mut offsets = TextOffsets::new(5, show_special);
        assert_eq!(generated.map(|token| offsets.push(&bytes, token)), expected);
    }
}
