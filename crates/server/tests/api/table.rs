//! The table of request fields, against the server and against the API page.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use serde_json::{Value, json};
use verbatim_server::api::{GENERATING, IMMEDIATE};
use verbatim_server::table::{Object, Rule, Rules, SECTIONS, Section, Verdict};

use crate::model::{Model, with};
use crate::wire::text;

/// The fields that hold a list of objects, and not one.
const LISTS: &str =
    "messages input tools tool_calls content system output summary include replace add remove tool_changes";

/// A way from a route's body down to an object of the table: the object above, with its type, and its field.
type Way = Vec<(&'static Object, Option<&'static str>, &'static str)>;

/// Paths and objects. `count_tokens` shares its object, and reads only the conversation in it.
fn routes() -> Vec<(&'static str, &'static str)> {
    let generating = GENERATING.iter().map(|route| (route.path, route.object));
    let immediate = IMMEDIATE.iter().filter(|route| route.object != "messages");
    generating.chain(immediate.map(|route| (route.path, route.object))).collect()
}

/// The object's fields for each type that is read.
fn variants(object: &'static Object) -> Vec<(Option<&'static str>, Rules)> {
    let read = object.types.iter().filter(|known| known.rule.verdict == Verdict::Read);
    let typed = read
        .map(|known| (Some(known.rule.name), object.fields.clone().into_iter().chain(known.fields.clone()).collect()));
    if object.types.is_empty() { vec![(None, object.fields.clone())] } else { typed.collect() }
}

/// A shortest way to each object that a route's body can hold.
fn ways(root: &'static str) -> BTreeMap<&'static str, Way> {
    let (mut found, mut queue) = (BTreeMap::from([(root, Way::new())]), std::collections::VecDeque::from([root]));
    while let Some(object) = queue.pop_front().map(Object::named) {
        for (type_name, fields) in variants(object) {
            let fields: BTreeMap<_, _> = fields.into_iter().collect();
            for (name, inner) in fields.into_iter().filter_map(|(name, rule)| Some((name, rule.holds?))) {
                // Anthropic's blocks act only in the turns of a Messages request.
                let is_quoted = object.name == "part" && root != "messages" && inner != "document_source";
                if !found.contains_key(inner) && !is_quoted {
                    found.insert(inner, [found[object.name].clone(), vec![(object, type_name, name)]].concat());
                    queue.push_back(inner);
                }
            }
        }
    }
    found
}

/// A valid object of this type, to which a field can be added.
fn sample(object: &Object, type_name: Option<&str>, holding: &str) -> Value {
    let question = json!([{"role": "user", "content": "hi"}]);
    let mut sample = match (object.name, type_name.unwrap_or_default()) {
        ("chat" | "messages" | "tokenize", _) => json!({"messages": question}),
        ("completions", _) => json!({"prompt": "hi"}),
        ("responses", _) => json!({"input": question}),
        ("detokenize", _) => json!({"tokens": [1]}),
        ("chat_message", _) if matches!(holding, "tool_calls" | "function_call") => json!({"role": "assistant"}),
        ("chat_message" | "turn", _) | ("item", "message") => json!({"role": "user"}),
        ("tool_choice", _) if matches!(holding, "allowed_tools" | "tools") => return json!({"type": "allowed_tools"}),
        _ => json!({"name": "f"}),
    };
    if let Some(name) = type_name {
        sample["type"] = name.replace('*', "20250124").into();
    }
    sample
}

/// The body that has `inner` at the end of `way`, and the path there.
fn body_with(way: &Way, inner: Value) -> (Value, String) {
    way.iter().rev().fold((inner, String::new()), |(inner, path), &(object, type_name, name)| {
        let is_list = LISTS.split(' ').any(|list| list == name) && (object.name, name) != ("item", "tools");
        let (inner, step) = if is_list { (json!([inner]), format!("{name}[0].")) } else { (inner, format!("{name}.")) };
        (with(&sample(object, type_name, name), json!({name: inner})), step + &path)
    })
}

#[test]
fn all_that_the_table_refuses_gets_a_400_that_names_it() {
    let (model, mut refusals) = (Model::new("tagged"), 0);
    for (route, root) in routes() {
        for (name, way) in ways(root) {
            let object = Object::named(name);
            let mut expect = |inner: Value, field: &str| {
                let (body, path) = body_with(&way, inner);
                let message = text(&model.refusal(route, &body)["message"]);
                assert!(message.starts_with(&format!("{path}{field}: ")), "{route} {body}: {message}");
                assert!(message.contains("is not supported"), "{route} {body}: {message}");
                refusals += 1;
            };
            for (type_name, fields) in variants(object) {
                for rule in fields.values().filter(|rule| rule.verdict == Verdict::Refuse) {
                    expect(with(&sample(object, type_name, ""), json!({rule.name: "set"})), rule.name);
                }
            }
            for known in object.types.iter().filter(|known| known.rule.verdict == Verdict::Refuse) {
                expect(sample(object, Some(known.rule.name), ""), "type");
            }
        }
    }
    assert!(refusals > 500, "{refusals}");
}

#[test]
fn neutral_values_and_harmless_fields_change_nothing() {
    let model = Model::new("tagged");
    for route in &GENERATING {
        let object = Object::named(route.object);
        let plain = with(&sample(object, None, ""), json!({"max_tokens": 3}));
        let outcome = |body: &Value| {
            let reply = model.follows(|so_far| so_far.len() as u32).ok(route.path, body);
            let usage = &reply["usage"];
            json!([reply["verbatim"]["token_sha256"], usage["total_tokens"], usage["output_tokens"]])
        };
        let value = |rule: &Rule| match rule.verdict {
            Verdict::Ignore => Some(json!({"anything": [1]})),
            Verdict::Refuse => Some(rule.neutral.last().cloned().unwrap_or(false.into())),
            _ => None,
        };
        let fields = object.fields.values().filter_map(|rule| Some((rule.name, value(rule)?))).collect();
        assert_eq!(outcome(&with(&plain, fields)), outcome(&plain), "{}", route.path);
    }
}

/// Were the table to call a field honoured that no code takes, the request would be refused as a whole.
#[test]
fn every_field_of_a_body_that_the_table_honours_is_read() {
    let model = Model::new("tagged");
    for route in &GENERATING {
        let object = Object::named(route.object);
        for rule in object.fields.values().filter(|rule| rule.verdict == Verdict::Read) {
            let is_any_json = matches!(rule.name, "documents");
            let junk = if is_any_json { json!(1) } else { json!([[[true]]]) };
            let body = with(&sample(object, None, ""), json!({rule.name: junk}));
            let message = text(&model.refusal(route.path, &body)["message"]);
            assert!(message.starts_with(rule.name) && message.contains(": must be "), "{body}: {message}");
        }
    }
}

fn names(rules: &[Rule], verdicts: &[Verdict], prefix: &str) -> String {
    let name = |rule: &Rule| {
        let neutral: Vec<String> = rule.neutral.iter().map(|value| format!("`{value}`")).collect();
        let unless = if neutral.is_empty() { String::new() } else { format!(" (unless {})", neutral.join(" or ")) };
        let inner =
            rule.holds.filter(|&inner| inner != rule.name).map(|inner| format!(" ({})", inner.replace('_', " ")));
        let how = match rule.verdict {
            Verdict::Quote => " (quoted)",
            Verdict::Media => " (media)",
            _ => "",
        };
        format!("`{}`{unless}{}{how}", rule.name, inner.unwrap_or_default())
    };
    let names: Vec<String> = rules.iter().filter(|rule| verdicts.contains(&rule.verdict)).map(name).collect();
    if names.is_empty() { String::new() } else { format!("{prefix}{}. ", names.join(", ")) }
}

fn row(section: &Section) -> String {
    let mut place = section.object.replace('_', " ");
    if !section.of_types.is_empty() {
        write!(place, " of type `{}`", section.of_types.join("`, `")).unwrap();
    }
    if !section.like.is_empty() {
        write!(place, ", with those of {}", section.like.join(" and ").replace('_', " ")).unwrap();
    }
    let cell = |verdicts: &[Verdict]| {
        (names(&section.fields, verdicts, "") + &names(&section.types, verdicts, "Types "))
            .trim_end_matches(". ")
            .to_owned()
    };
    let (honoured, refused) = (cell(&[Verdict::Read, Verdict::Quote]), cell(&[Verdict::Refuse, Verdict::Media]));
    format!("| {place} | {honoured} | {} | {refused} |\n", cell(&[Verdict::Ignore]))
}

#[test]
fn the_manual_has_the_table() {
    let rows: String = SECTIONS.iter().map(row).collect();
    let expected = format!("| Object | Honoured | Harmless | Refused |\n|---|---|---|---|\n{rows}");
    let page = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/fields.md")).unwrap();
    if !page.ends_with(&expected) {
        let right = Path::new(env!("CARGO_TARGET_TMPDIR")).join("api-table.md");
        std::fs::write(&right, expected).unwrap();
        panic!("docs/fields.md should end with the table in {}", right.display());
    }
}
