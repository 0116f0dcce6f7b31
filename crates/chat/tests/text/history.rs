//! Every part of a conversation reaches the model, whatever the template prints.

use serde_json::json;
use verbatim_chat::{Conversation, Ending, Error, Message, Opening, Thinking, Tool, ToolChoice};

use crate::support::{accepts, calling, chat, conversation, tool, with_source};

const TEMPLATES: [&str; 6] = ["plain", "tagged", "xml", "gemma", "bare", "glm"];

fn named(name: &str, message: Message) -> Message {
    Message { name: name.into(), ..message }
}

fn assert_in_order(prompt: &str, texts: &[&str]) {
    let mut rest = prompt;
    for text in texts {
        rest = rest.split_once(text).unwrap_or_else(|| panic!("no {text:?} in its place in {prompt:?}")).1;
    }
}

#[test]
fn a_speakers_name_is_written_into_the_text_unless_the_template_prints_it() {
    let talk = conversation([
        named("Host", Message::system("rules")),
        named("Ada", Message::user("hi")),
        named("Bob", Message::assistant("yo")),
    ]);
    assert_eq!(
        chat("plain").render(&talk).unwrap(),
        "<s><|system|>Host: rules<|end|><|user|>Ada: hi<|end|><|assistant|>Bob: yo<|end|><|assistant|>"
    );
    let prints_names = with_source("{% for m in messages %}[{{ m.name }}]{{ m.content }}{% endfor %}");
    assert_eq!(prints_names.render(&talk).unwrap(), "[]Host: rules[Ada]hi[Bob]yo");
}

#[test]
fn a_failed_call_and_the_text_beside_a_call_are_shown() {
    let asking = Message { text: "Let me look.".into(), ..calling(&[("1", "f")]) };
    let talk = conversation([Message::user("hi"), asking, Message { is_error: true, ..Message::tool("1", "no disk") }]);
    for template in TEMPLATES {
        assert_in_order(&chat(template).render(&talk).unwrap(), &["Let me look.", "f", "Error: no disk"]);
    }
}

#[test]
fn documents_go_to_the_template_or_into_the_system_message() {
    let documents = vec![json!({"title": "Moon", "text": "It is far."})];
    let mut talk = Conversation { documents, ..conversation([Message::user("hi")]) };
    let listed = "<s><|system|>Documents:\n{\"title\": \"Moon\", \"text\": \"It is far.\"}<|end|><|user|>hi";
    assert!(chat("plain").render(&talk).unwrap().starts_with(listed));
    let own = with_source("{% if documents %}{{ documents[0].text }}{% endif %}{{ messages[0].content }}");
    assert_eq!(own.render(&talk).unwrap(), "It is far.hi");
    talk.template_arguments.insert("documents".into(), json!([]));
    assert_eq!(own.render(&talk), Err(Error::ReservedArgument("documents".into())));
}

#[test]
fn results_come_in_the_order_of_their_calls() {
    let (by_id, by_name) = (calling(&[("a", "one"), ("b", "two")]), calling(&[("", "one"), ("", "two")]));
    let result = |id: &str, name: &str, text: &str| named(name, Message::tool(id, text));
    for template in TEMPLATES {
        let chat = chat(template);
        let prompt = |calls: &Message, results: &[Message]| {
            chat.render(&conversation([&[Message::user("hi"), calls.clone()], results].concat())).unwrap()
        };
        let right = prompt(&by_id, &[result("a", "", "FIRST"), result("b", "", "SECOND")]);
        assert_in_order(&right, &["FIRST", "SECOND"]);
        assert_eq!(prompt(&by_id, &[result("b", "", "SECOND"), result("a", "one", "FIRST")]), right);
        assert_eq!(prompt(&by_name, &[result("", "two", "SECOND"), result("", "one", "FIRST")]), right);
        assert_eq!(prompt(&by_name, &[result("", "", "FIRST"), result("", "", "SECOND")]), right);
        assert_in_order(&prompt(&by_id, &[result("b", "", "SECOND")]), &["[no result]", "SECOND"]);
        assert_in_order(&prompt(&by_id, &[Message::user("so?"), result("b", "", "LATE")]), &["so?", "two: LATE"]);
    }
}

/// Like Gemma 4's, it prints results only after their call, under their names.
const RESULTS_BY_NAME: &str = "{% for m in messages %}\
    {% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}\
    {% if m.role != 'tool' %}[{{ m.content }}]\
    {% elif loop.previtem.tool_calls %}response:{{ m.name or 'unknown' }}={{ m.content }}{% endif %}{% endfor %}";

#[test]
fn a_result_has_its_tools_name_and_needs_no_call() {
    let (chat, hi) = (with_source(RESULTS_BY_NAME), Message::user("hi"));
    let answered = conversation([hi.clone(), calling(&[("", "clock")]), Message::tool("", "noon")]);
    assert_eq!(chat.render(&answered).unwrap(), "[hi]<|tool_call>call:clock{}[]response:clock=noon");
    let unasked = conversation([hi, named("clock", Message::tool("", "noon"))]);
    assert_eq!(chat.render(&unasked).unwrap(), "[hi][<tool_response>\nclock: noon\n</tool_response>]");
}

#[test]
fn a_template_that_lists_tools_but_prints_no_calls_gets_them_as_text() {
    let chat = with_source(
        r#"{% if tools %}{{ tools | tojson }} <tool_call>{"arguments"}{% endif %}{% for m in messages %}[{{ m.content }}]{% endfor %}"#,
    );
    let talk = conversation([Message::user("hi"), calling(&[("1", "f")]), Message::tool("1", "r")]);
    assert_eq!(chat.render(&talk).unwrap(), "[hi][<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>][r]");
}

#[test]
fn a_template_with_no_system_turn_gets_its_text_from_the_user() {
    let talk = conversation([Message::system("Be brief."), Message::user("hi")]);
    for otherwise in ["", "{{ raise_exception('no system turn') }}"] {
        let source =
            "{% for m in messages %}{% if m.role != 'system' %}[{{ m.content }}]{% else %}ELSE{% endif %}{% endfor %}";
        assert_eq!(with_source(&source.replace("ELSE", otherwise)).render(&talk).unwrap(), "[Be brief.\n\nhi]");
    }
}

#[test]
fn a_template_that_insists_on_alternating_turns_gets_them() {
    let chat = with_source(
        "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('alternate') }}\
         {% endif %}[{{ m.content }}]{% endfor %}",
    );
    let talk = [Message::assistant("a"), Message::assistant("b"), Message::system("c"), Message::user("d")];
    assert_eq!(chat.render(&conversation(talk)).unwrap(), "[][a\n\nb][c\n\nd]");
}

#[test]
fn a_system_message_is_kept_by_a_template_that_prints_it_only_with_a_question() {
    let chat = with_source(
        "{% for m in messages if m.role != 'system' %}\
         [{% if loop.last and m.role == 'user' %}{{ messages[0].content if messages[0].role == 'system' }}{% endif %}\
         {{ m.content }}]{% endfor %}",
    );
    assert_eq!(chat.render(&conversation([Message::system("S")])).unwrap(), "[S]");
    let answered = conversation([Message::system("S"), Message::user("q"), Message::assistant("a")]);
    assert_eq!(chat.render(&answered).unwrap(), "[S\n\nq][a]");
}

#[test]
fn a_tool_needs_no_description_and_no_parameters() {
    let chat = with_source(
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{{ t.function.parameters.properties }}\
         {% endfor %}<tool_call><parameter={{ messages[0].content }}",
    );
    let tools = vec![Tool { parameters: None, ..tool("f", json!({})) }];
    let prompt = chat.render(&Conversation { tools, ..conversation([Message::user("hi")]) }).unwrap();
    assert_eq!(prompt, "f{}<tool_call><parameter=hi");
}

/// As Gemma 4's do, it searches on from each message with no `break`, in a slice.
const SEARCHING: &str = "{%- set rest = messages[1:] -%}{%- for m in rest -%}\
    {%- set next = namespace(role='end', found=false) -%}{%- set scan = namespace(stopped=false) -%}\
    {%- for j in range(loop.index, rest | length) -%} {%- if not next.found -%}\
        {%- set next.role = rest[j].role -%}{%- set next.found = true -%}{%- endif -%} {%- endfor -%}\
    {%- for k in range(loop.index, rest | length) -%} {%- if scan.stopped -%} {%- else -%}\
        {%- set scan.stopped = true -%}+{%- endif -%} {%- endfor -%}\
    {{ m.content }}{{ next.role[0] }}{%- endfor -%}";

/// A template's work is limited, so quadratic work would be an error.
#[test]
fn a_template_that_searches_on_from_each_message_takes_a_long_conversation() {
    let turns = (0..5000).flat_map(|_| [Message::user("q"), Message::assistant("!")]);
    let talk = conversation([Message::user("first")].into_iter().chain(turns).collect::<Vec<_>>());
    assert!(with_source(SEARCHING).render(&talk).unwrap().ends_with("+qa+!u+qa!e"));

    let prints_after_the_flag = "{%- set ns = namespace(done=false) -%}{%- for m in messages -%}\
        {%- if not ns.done -%}{%- set ns.done = true -%}{%- endif -%}{{ m.content }}{%- endfor -%}";
    let talk = conversation([Message::user("a"), Message::assistant("b")]);
    assert_eq!(with_source(prints_after_the_flag).render(&talk).unwrap(), "ab");
}

#[test]
fn a_finished_assistant_turn_is_continued_only_on_request() {
    let (chat, talk) = (chat("plain"), conversation([Message::user("hi"), Message::assistant("one, ")]));
    assert!(chat.render(&talk).unwrap().ends_with("one, <|end|><|assistant|>"));
    for ending in [Ending::Auto, Ending::Continue] {
        assert!(chat.render(&Conversation { ending, ..talk.clone() }).unwrap().ends_with("<|assistant|>one, "));
    }
    let calls = Conversation { ending: Ending::Continue, ..conversation([calling(&[("1", "f")])]) };
    assert_eq!(chat.render(&calls), Err(Error::ContinuedCalls));
}

#[test]
fn thinking_is_switched_off_where_the_template_always_opens_it() {
    let thinking = Thinking { enabled: Some(false), ..Thinking::default() };
    let off = Conversation { thinking, ..conversation([Message::user("hi")]) };
    for (opening, closed) in [("<think>\\n", "<think>\n\n</think>\n\n"), ("<think>", "<think></think>")] {
        let chat = with_source(&format!("{{{{ messages[0].content ~ '{opening}' }}}}"));
        assert_eq!(chat.render(&off).unwrap(), format!("hi{closed}"));
        assert_eq!(chat.prompt(&off).unwrap().rules.opening, Opening::Answer);
        assert_eq!(chat.prompt(&conversation([Message::user("hi")])).unwrap().rules.opening, Opening::Thinking);
    }
}

#[test]
fn only_allowed_tools_can_be_called_and_the_prompt_lists_all() {
    let (chat, tools) = (chat("tagged"), vec![tool("f", json!({})), tool("g", json!({}))]);
    let all = Conversation { tools, ..conversation([Message::user("hi")]) };
    let allowing = |names: &[&str]| {
        let allowed_tools = Some(names.iter().map(|&name| name.to_owned()).collect());
        chat.prompt(&Conversation { allowed_tools, ..all.clone() })
    };
    let prompt = allowing(&["g"]).unwrap();
    assert_eq!(prompt.tokens, chat.prompt(&all).unwrap().tokens);
    let guide = chat.guide(&prompt.rules).unwrap().unwrap();
    let calls = |name| {
        accepts(&chat, &guide, &format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {{}}}}\n</tool_call>"))
    };
    assert_eq!([calls("f"), calls("g"), accepts(&chat, &guide, "prose")], [false, true, true]);
    assert_eq!(allowing(&[]).unwrap().rules.tool_choice, ToolChoice::None);
    assert_eq!(allowing(&["h"]).unwrap_err().to_string(), "`h` is not among the tools");
}

#[test]
fn a_prompt_that_prints_the_time_can_be_made_again() {
    let (dated, talk) = (with_source("{{ strftime_now('%F') }}"), conversation([Message::user("hi")]));
    let prompt = dated.prompt_at(&talk, 86_400).unwrap();
    assert_eq!((dated.decode(&prompt.tokens).as_str(), prompt.clock), ("1970-01-02", Some(86_400)));
    assert_eq!(chat("plain").prompt(&talk).unwrap().clock, None);
}
