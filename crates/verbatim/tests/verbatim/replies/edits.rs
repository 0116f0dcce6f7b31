//! A reply as it was is confirmed, and any single edit to it is refuted, on each API, whole or streamed.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, ask, events, reasoning_model, replay, with};
use crate::support::Server;

/// How many edits are tried of each kind of field in each reply.
const EDITS_OF_A_KIND: usize = 2;

/// What differs between two sendings of a request, and the marks by which events are told apart and put together. A `*`
/// is any index.
const NOT_CHECKED: [&str; 17] = [
    "/id",
    "/object",
    "/created",
    "/created_at",
    "/completed_at",
    "/model",
    "/speculative",
    "/verbatim/time_to_first_token",
    "/verbatim/tokens_per_second",
    "/usage/prompt_tokens_details",
    "/usage/input_tokens_details/cached_tokens",
    "/usage/cache_read_input_tokens",
    "/output/*/id",
    "/item/id",
    "/item_id",
    "/sequence_number",
    "/type",
];

/// A request on each API, with all that the API can show, under a seed.
fn requests(seed: u64) -> Vec<(&'static str, Value)> {
    let schema = json!({"type": "object", "properties": {"river": {"enum": ["Nile", "Ob"]}}, "required": ["river"],
                        "additionalProperties": false});
    let shared = json!({"seed": seed, "return_token_ids": true, "receipt": true, "temperature": 1});
    let thinking = json!({"thinking": {"type": "enabled", "budget_tokens": 4}, "max_tokens": 120});
    let function = json!({"name": "look_up", "parameters": schema, "strict": true});
    let calling = |more: Value| with(with(ask(thinking.clone()), json!({"parallel_tool_calls": false})), more);
    let mut in_responses = calling(json!({"tools": [with(function.clone(), json!({"type": "function"}))]}));
    in_responses.as_object_mut().unwrap().retain(|name, _| !["messages", "max_tokens"].contains(&name.as_str()));
    let requests = [
        (CHAT, ask(json!({"n": 2, "logprobs": true, "top_logprobs": 2, "stop": "e"}))),
        (CHAT, calling(json!({"tools": [{"type": "function", "function": function}], "tool_choice": "required"}))),
        (COMPLETIONS, json!({"prompt": ["One", "Two é"], "n": 2, "echo": true, "logprobs": 2, "max_tokens": 6})),
        (COMPLETIONS, json!({"prompt": "Scores alone", "echo": true, "logprobs": 1, "max_tokens": 0})),
        (CHAT, ask(json!({"prompt_logprobs": 1, "max_tokens": 2}))),
        (COMPLETIONS, json!({"prompt": ["One", "Two"], "prompt_logprobs": 0, "max_tokens": 2})),
        ("/v1/messages", ask(json!({}))),
        (
            "/v1/messages",
            calling(json!({"tools": [{"name": "look_up", "input_schema": schema}], "tool_choice": {"type": "any"}})),
        ),
        ("/v1/responses", json!({"input": "Name three rivers.", "max_output_tokens": 16})),
        (
            "/v1/responses",
            with(in_responses, json!({"input": "Hi", "tool_choice": "required", "max_output_tokens": 120})),
        ),
    ];
    requests.into_iter().map(|(route, body)| (route, with(body, shared.clone()))).collect()
}

/// A whole reply, or the list of a stream's events.
fn saved(server: &Server, route: &str, body: &Value, is_stream: bool) -> Value {
    if !is_stream {
        return server.post(route, body);
    }
    events(&server.post_for_text(route, &with(body.clone(), json!({"stream": true})))).into()
}

/// SplitMix64.
fn draw(state: &mut u64, below: usize) -> usize {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*state ^ (*state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((mixed ^ (mixed >> 31)) % below as u64) as usize
}

/// Every way to change one value under `value`, as its pointer, its kind and its replacement.
fn edits(value: &Value, pointer: &str, kind: &str, found: &mut Vec<(String, String, Value)>) {
    let mut add =
        |how: &str, replacement: Value| found.push((pointer.to_owned(), format!("{kind} {how}"), replacement));
    match value {
        Value::Null => add("set", json!("set")),
        Value::Bool(flag) => add("flipped", json!(!flag)),
        Value::Number(number) => match number.as_u64() {
            Some(whole) => add("changed", json!(whole ^ 1)),
            None => add("changed by a bit", json!((number.as_f64().unwrap() as f32).next_down())),
        },
        Value::String(text) => {
            add("lengthened", json!(format!("{text}!")));
            if !text.is_empty() {
                add("shortened", json!(text.chars().skip(1).collect::<String>()));
            }
        }
        Value::Array(items) => {
            if let Some((last, rest)) = items.split_last().filter(|_| !pointer.is_empty()) {
                add("shortened", json!(rest));
                add("lengthened", items.iter().chain([last]).cloned().collect());
            }
            for (index, item) in items.iter().enumerate() {
                edits(item, &format!("{pointer}/{index}"), &format!("{kind}/*"), found);
            }
        }
        Value::Object(fields) => {
            for (name, field) in fields {
                let step = name.replace('~', "~0").replace('/', "~1");
                let kind = format!(
                    "{kind}/{}",
                    if kind.ends_with("top_logprobs/*") && field.is_number() { "token" } else { name }
                );
                edits(field, &format!("{pointer}/{step}"), &kind, found);
            }
        }
    }
}

/// Edits to the receipts themselves have tests of their own, since some rightly make them uncheckable.
fn is_checked(kind: &str) -> bool {
    let path = kind.split(' ').next().unwrap();
    let path = ["/*/message", "/*/response", "/*"].iter().find_map(|holder| path.strip_prefix(holder)).unwrap_or(path);
    let is_under = |top: &str| path.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
    !path.starts_with("/verbatim/receipt") && !NOT_CHECKED.into_iter().any(is_under)
}

#[test]
fn any_single_edit_is_refuted_and_the_reply_as_it_was_is_confirmed() {
    let seed = std::env::var("VERBATIM_SEED").map_or(1, |seed| seed.parse().unwrap());
    let scratch = tempfile::tempdir().unwrap();
    let (server, mut random) = (Server::start(&[&reasoning_model(scratch.path())]), seed);
    // Each line of the input, with the edit that was made to it.
    let (mut lines, mut made, mut kinds) = (String::new(), Vec::new(), Vec::new());
    for ((route, body), is_stream) in requests(seed).iter().flat_map(|request| [(request, false), (request, true)]) {
        let original = saved(&server, route, body, is_stream);
        lines += &format!("{original}\n");
        made.push(None);
        let mut possible = Vec::new();
        edits(&original, "", "", &mut possible);
        possible.retain(|(_, kind, _)| is_checked(kind));
        let mut tried = HashMap::new();
        while !possible.is_empty() {
            let (pointer, kind, replacement) = possible.swap_remove(draw(&mut random, possible.len()));
            if *tried.entry(kind.clone()).and_modify(|count| *count += 1).or_insert(1) <= EDITS_OF_A_KIND {
                let mut edited = original.clone();
                *edited.pointer_mut(&pointer).unwrap() = replacement;
                lines += &format!("{edited}\n");
                made.push(Some(format!("{route} {pointer}: {kind}")));
                kinds.push(kind);
            }
        }
    }
    let shown = [
        "reasoning_content",
        "function/arguments",
        "/thinking ",
        "input/river",
        "partial_json",
        "/output/*/arguments",
        "text_offset",
        "prompt_logprobs",
        "/seeds",
    ];
    for field in shown {
        assert!(kinds.iter().any(|kind| kind.contains(field)), "no reply had {field}");
    }

    let mut verdicts: HashMap<u64, Vec<Value>> = HashMap::new();
    for finding in replay(&lines, &["-", "--json"]).findings() {
        verdicts
            .entry(finding["line"].as_u64().unwrap())
            .or_default()
            .push(json!([finding["verdict"], finding["reason"]]));
    }
    let is_wrong = |(line, edit): &(u64, &Option<String>)| match edit {
        None => verdicts[line].iter().any(|verdict| verdict[0] != "confirmed"),
        Some(_) => verdicts[line].iter().all(|verdict| verdict[0] != "refuted"),
    };
    let wrong: Vec<String> =
        (1..).zip(&made).filter(is_wrong).map(|(line, edit)| format!("{edit:?} {:?}", verdicts[&line])).collect();
    assert!(wrong.is_empty(), "{} of {} under seed {seed}:\n{}", wrong.len(), made.len(), wrong.join("\n"));
}
