//! Schemas as generators write them, and what is said of those that cannot be enforced.

use serde_json::{Value, json};
use verbatim_chat::{Chat, Format, Guide, Rules, Tool, ToolChoice};

use crate::support::{accepts, chat, tool};

fn object(properties: Value) -> Value {
    let required: Vec<&String> = properties.as_object().unwrap().keys().collect();
    json!({"type": "object", "properties": properties, "required": required})
}

fn formatted(chat: &Chat, format: Format) -> Result<Guide, String> {
    let guide = chat.guide(&Rules { format: Some(format), ..Rules::default() });
    guide.map(Option::unwrap).map_err(|error| error.to_string())
}

fn forced(tool: Tool) -> Rules {
    Rules { tools: vec![tool], tool_choice: ToolChoice::Required, ..Rules::default() }
}

fn strict(parameters: Value) -> Tool {
    Tool { strict: true, ..tool("f", parameters) }
}

fn gemma_value(value: &Value) -> String {
    match value {
        Value::String(text) => format!("<|\"|>{text}<|\"|>"),
        Value::Object(fields) => {
            let mut fields: Vec<String> =
                fields.iter().map(|(key, item)| format!("{key}:{}", gemma_value(item))).collect();
            fields.sort();
            format!("{{{}}}", fields.join(","))
        }
        Value::Array(items) => format!("[{}]", items.iter().map(gemma_value).collect::<Vec<_>>().join(",")),
        other => other.to_string(),
    }
}

/// A call to `f` in the syntax of a template.
fn call(template: &str, arguments: &Value) -> String {
    let parameter = |(key, value): (&String, &Value)| {
        let value = value.as_str().map_or(value.to_string(), str::to_owned);
        match template {
            "glm" => format!("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"),
            _ => format!("<parameter={key}>\n{value}\n</parameter>\n"),
        }
    };
    let parameters: String = arguments.as_object().unwrap().iter().map(parameter).collect();
    match template {
        "xml" => format!("<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"),
        "glm" => format!("<tool_call>f{parameters}</tool_call>"),
        "gemma" => format!("<|tool_call>call:f{}<tool_call|>", gemma_value(arguments)),
        _ => format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>"),
    }
}

fn pets() -> Value {
    let pet = |kind: &str, key: &str| {
        let properties = json!({key: {"type": "integer"}, "kind": {"const": kind, "default": kind, "type": "string"}});
        json!({"type": "object", "properties": properties})
    };
    let branches = json!([{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}]);
    let mut schema = object(json!({"v": {"oneOf": branches, "discriminator": {"propertyName": "kind"}}}));
    schema["$defs"] = json!({"Cat": pet("cat", "lives"), "Dog": pet("dog", "legs")});
    schema
}

/// The schema of one parameter, `v`.
fn of(value: Value) -> Value {
    object(json!({"v": value}))
}

fn with_definitions(mut schema: Value, definitions: Value) -> Value {
    schema["$defs"] = definitions;
    schema
}

#[test]
fn ordinary_strings_and_numbers_are_enforced_in_every_syntax() {
    let text = |keyword: &str, value: Value| of(json!({"type": "string", keyword: value}));
    let decimal = json!([{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]);
    let ends = json!({"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "z$"}]});
    let short = with_definitions(of(json!({"$ref": "#/$defs/S", "maxLength": 2})), json!({"S": {"type": "string"}}));
    let many: Vec<String> = (0..3000).map(|number| format!("v{number}")).collect();
    assert_enforced(vec![
        (of(json!({"type": "string", "format": "path", "maxLength": 3})), json!("a/b"), json!("a/bc")),
        (of(json!({"type": "string", "format": "uuid4", "minLength": 2.0})), json!("ab"), json!("a")),
        (text("format", json!("date-time")), json!("2031-04-05T06:07:08Z"), json!("soon")),
        (text("format", json!("uri")), json!("https://a.test/b?c=1#d"), json!("a b")),
        (text("pattern", json!(r"^[^][a[\]]{x}\<$")), json!("?[{x}<"), json!("?b{x}<")),
        (text("pattern", json!("(?i)^ab$")), json!("AB"), json!("cab")),
        (text("enum", json!(["a", 3])), json!("a"), json!(3)),
        (of(json!({"enum": ["a", "bc"], "minLength": 2})), json!("bc"), json!("a")),
        (text("enum", json!(many)), json!("v2999"), json!("v3000")),
        (of(json!({"type": "string", "minLength": 1, "maxLength": 500_000})), json!("a"), json!("")),
        (of(json!({"type": "string", "minLength": 1, "maxLength": 1_u64 << 53, "enum": null})), json!("a"), json!("")),
        (of(ends), json!("abz"), json!("ab")),
        (short, json!("ab"), json!("abc")),
        (of(json!({"anyOf": decimal})), json!(1.5), json!("x")),
        (of(json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX})), json!(-7), json!(0.5)),
        (of(json!({"type": "number", "minimum": 0, "maximum": f64::MAX})), json!(0.5), json!(-1)),
        (of(json!({"minimum": 3})), json!(3), json!(2)),
        (of(json!({"anyOf": [{"not": {}}, {"type": "integer"}]})), json!(1), json!(true)),
        (of(json!({"allOf": [{"type": "integer"}], "description": "x"})), json!(1), json!(true)),
    ]);
}

#[test]
fn ordinary_maps_tuples_and_references_are_enforced_in_every_syntax() {
    let (whole, flag) = (json!({"type": "integer"}), json!({"type": "boolean"}));
    let record = |names: Value| of(json!({"type": "object", "propertyNames": names, "additionalProperties": whole}));
    let by_enum =
        with_definitions(record(json!({"$ref": "#/$defs/Key"})), json!({"Key": {"enum": ["a"], "title": "K"}}));
    let by_reference =
        with_definitions(json!({"$ref": "#/$defs/Root", "title": "Root"}), json!({"Root": of(whole.clone())}));
    let generic = with_definitions(of(json!({"$ref": "#/$defs/Box%3Cint%3E"})), json!({"Box<int>": whole}));
    let mut older = of(json!({"type": "array", "items": [whole, flag], "additionalItems": false}));
    older["$schema"] = "https://json-schema.org/draft-07/schema".into();
    let both = json!({"allOf": [object(json!({"a": whole})), object(json!({"b": flag}))]});
    assert_enforced(vec![
        (record(json!({"type": "string"})), json!({"a": 1}), json!({"a": "x"})),
        (record(json!({"type": "string", "enum": ["a", "b"]})), json!({"b": 1}), json!({"c": 1})),
        (record(json!({"pattern": "^a-[0-9]$"})), json!({"a-1": 1}), json!({"a": 1})),
        (record(json!({"format": "date"})), json!({"2031-04-05": 1}), json!({"a": 1})),
        (record(json!({"type": "string", "maxLength": 2})), json!({"ab": 1}), json!({"abc": 1})),
        (by_enum, json!({"a": 1}), json!({"b": 1})),
        (of(json!({"type": "object", "minProperties": 1})), json!({"a": 1}), json!({})),
        (of(json!({"type": "object", "required": ["a"]})), json!({"a": 1}), json!({})),
        (of(json!({"type": "object", "properties": {"a": {"not": {}}}, "required": null})), json!({}), json!({"a": 1})),
        (of(json!({"type": "array", "items": whole, "uniqueItems": false})), json!([1, 1]), json!([true])),
        (of(json!({"type": "array", "prefixItems": [flag], "items": whole})), json!([true, 1, 2]), json!([1])),
        (older, json!([1, true]), json!([1, true, 1])),
        (of(both), json!({"a": 1, "b": true}), json!({"a": 1})),
        (of(json!({"type": "array", "items": {"$ref": "#"}})), json!([{"v": []}]), json!([[]])),
        (by_reference, json!(1), json!(true)),
        (generic, json!(1), json!(true)),
    ]);
}

#[test]
fn ordinary_unions_are_enforced_in_every_syntax() {
    let whole = json!({"type": "integer"});
    let tagged = |tags: Value| json!({"type": "object", "properties": tags});
    let cats = ["black", "white"].map(|colour| tagged(json!({"colour": {"const": colour}, "kind": {"const": "cat"}})));
    let nested = json!({"oneOf": [{"oneOf": cats}, tagged(json!({"kind": {"const": "dog"}}))]});
    let by_keys = json!({"oneOf": [object(json!({"a": whole})), object(json!({"b": whole}))]});
    let mut either = tagged(json!({"a": whole, "b": whole}));
    either["oneOf"] = json!([{"required": ["a"]}, {"required": ["b"]}]);
    let child =
        json!({"oneOf": [{"$ref": "#/$defs/Leaf"}, {"$ref": "#/$defs/Fork"}], "discriminator": {"propertyName": "t"}});
    let tree =
        json!({"Leaf": tagged(json!({"t": {"const": 1}})), "Fork": tagged(json!({"c": child, "t": {"const": 2}}))});
    assert_enforced(vec![
        (pets(), json!({"legs": 4, "kind": "dog"}), json!({"legs": 4})),
        (of(nested), json!({"colour": "white", "kind": "cat"}), json!({"kind": "cat"})),
        (of(by_keys), json!({"b": 1}), json!({"a": 1, "b": 1})),
        (of(either), json!({"a": 1}), json!({"a": 1, "b": 1})),
        (with_definitions(of(child), tree), json!({"c": {"t": 1}, "t": 2}), json!({"c": {}, "t": 2})),
        (json!({"anyOf": [of(whole.clone()), of(json!({"type": "null"}))]}), json!(null), json!(true)),
    ]);
}

/// Each case is a schema, a value of `v` that it allows, and one that it does not.
fn assert_enforced(cases: Vec<(Value, Value, Value)>) {
    let chats = ["tagged", "xml", "gemma", "glm"].map(|template| (template, chat(template)));
    for (schema, valid, invalid) in cases {
        let values = [valid, invalid].map(|value| json!({"v": value}));
        let plain = &chats[0].1;
        let guide =
            formatted(plain, Format::JsonSchema(schema.clone())).unwrap_or_else(|error| panic!("{schema}: {error}"));
        assert_eq!(
            values.each_ref().map(|value| accepts(plain, &guide, &value.to_string())),
            [true, false],
            "{schema}"
        );
        for (template, chat) in &chats {
            let guide =
                chat.guide(&forced(strict(schema.clone()))).unwrap_or_else(|error| panic!("{template}: {error}"));
            let verdicts =
                values.each_ref().map(|value| accepts(chat, guide.as_ref().unwrap(), &call(template, value)));
            assert_eq!(verdicts, [true, false], "{template}: {schema}");
        }
    }
}

fn with_look_ahead() -> Value {
    object(json!({"n": {"type": "integer"}, "to": {"type": "string", "pattern": "^(?!x).*$", "maxLength": 2}}))
}

#[test]
fn a_forced_call_loses_only_the_keyword_that_cannot_be_enforced() {
    for template in ["tagged", "xml", "gemma", "glm"] {
        let mut schema = with_look_ahead();
        schema["properties"]["set"] = json!({"type": "array", "uniqueItems": true, "items": {"type": "integer"}});
        let chat = chat(template);
        let guide = chat.guide(&forced(tool("f", schema))).unwrap().unwrap();
        let calls =
            [json!({"n": 1, "to": "xx"}), json!({"n": 1, "to": "long"}), json!({"n": true, "to": "a"}), json!({})];
        assert_eq!(calls.map(|value| accepts(&chat, &guide, &call(template, &value))), [true, false, false, false]);
    }
}

#[test]
fn rules_from_released_receipts_keep_their_meaning() {
    let stored = json!({
        "opening": "answer", "thinking_budget": null, "format": null, "tool_choice": "required", "single_call": false,
        "tools": [{"name": "f", "description": null, "parameters": with_look_ahead(), "strict": false}],
    });
    let (chat, rules) = (chat("tagged"), serde_json::from_value::<Rules>(stored).unwrap());
    assert!(accepts(&chat, &chat.guide(&rules).unwrap().unwrap(), &call("tagged", &json!({"any": "thing"}))));
    let glm = crate::support::chat("glm");
    assert!(accepts(&glm, &glm.guide(&rules).unwrap().unwrap(), &call("tagged", &json!({}))));
    for rules in [rules, Rules::default()] {
        assert_eq!(serde_json::from_value::<Rules>(json!(rules)).unwrap(), rules);
    }
}

#[test]
fn a_strict_call_with_no_marker_is_bound_too() {
    let chat = chat("xml");
    let rules = Rules { tools: vec![strict(object(json!({"v": {"type": "integer"}})))], ..Rules::default() };
    let guide = chat.guide(&rules).unwrap().unwrap();
    let unmarked =
        |value: Value| accepts(&chat, &guide, &call("xml", &json!({"v": value})).replacen("<tool_call>", "So:", 1));
    assert_eq!([unmarked(json!(1)), unmarked(json!("x"))], [true, false]);
}

fn optional(count: usize) -> Value {
    let properties: Value = (0..count).map(|index| (format!("p{index}"), json!({"type": "string"}))).collect();
    json!({"type": "object", "properties": properties})
}

fn at_least_one(count: usize) -> Value {
    json!({"properties": optional(count)["properties"], "minProperties": 1, "additionalProperties": false})
}

#[test]
fn a_refusal_names_the_tool_the_keyword_its_place_and_the_reason() {
    let mut inside_a_union = pets();
    inside_a_union["properties"]["v"]["oneOf"][1] = json!({"type": "string", "pattern": "(a"});
    let of = |value: Value| object(json!({"a/b": value}));
    for template in ["tagged", "xml", "gemma", "glm"] {
        let chat = chat(template);
        for (schema, expected) in [
            (with_look_ahead(), "`pattern` at #/properties/to/pattern: look-around, including look-ahead"),
            (inside_a_union.clone(), "`pattern` at #/properties/v/oneOf/1/pattern: unclosed group"),
            (
                of(json!({"type": "integer", "minimum": "1"})),
                "`minimum` at #/properties/a~1b/minimum: it must be a number",
            ),
            (of(json!({"type": "text"})), "`type` at #/properties/a~1b/type: Invalid type: text"),
            (of(json!({"$ref": "#/$defs/none"})), "`$ref` at #/properties/a~1b/$ref: it names no part of this schema"),
            (of(json!({"oneOf": [{"type": "number"}, {"type": "integer"}]})), "`oneOf` at #/properties/a~1b/oneOf: "),
            (of(optional(499)), "`properties` at #/properties/a~1b/properties: the object has 499 optional properties"),
        ] {
            let message = chat.guide(&forced(strict(schema))).err().unwrap().to_string();
            let start = format!("the schema of the strict tool `f` cannot be enforced: {expected}");
            assert!(message.starts_with(&start) && !message.contains('\n'), "{template}: {message}");
        }
    }
}

#[test]
fn a_grammars_own_fault_is_found_before_the_reply_begins() {
    let chat = chat("plain");
    let (regex, lark) = (|text: &str| Format::Regex(text.into()), |text: &str| Format::Lark(text.into()));
    let merged = json!({"allOf": [optional(300), {"properties": optional(600)["properties"]}]});
    let many: Value = (0..60).map(|index| (index.to_string(), optional(400))).collect();
    let link = |to: usize| json!({"$ref": format!("#/$defs/{to}"), "type": "object"});
    let mut doubling: Value =
        (0..30).map(|at| (at.to_string(), object(json!({"a": link(at + 1), "b": link(at + 1)})))).collect();
    doubling["30"] = json!({});
    let patterns: Value = (0..600).map(|index| (format!("^{index}-"), json!({}))).collect();
    for (format, expected) in [
        (Format::JsonSchema(with_definitions(link(0), doubling)), "with its references merged in"),
        (Format::JsonSchema(json!({"patternProperties": patterns})), "#/patternProperties: over 4096 pairs"),
        (regex(r"\bword"), "enforced: word boundaries"),
        (Format::JsonSchema(optional(4000)), "4000 optional properties"),
        (Format::JsonSchema(merged), "600 optional properties"),
        (Format::JsonSchema(object(many)), "over 20000 subschemas"),
        (Format::JsonSchema(object(json!({"next": {"$ref": "#"}}))), "it can never end"),
        (lark(&format!("start: %json {}", optional(4000))), "4000 optional properties"),
        (Format::JsonSchema(at_least_one(31)), "31 optional properties of which some must be given"),
        (lark(&format!("start: {}", (0..2500).map(|n| format!("\"{n},\"? ")).collect::<String>())), "very many"),
        (lark("start: \"a\" start"), "it can never end"),
        (lark("start: /[a-z]/ more\nmore: start | \"(\" more \")\""), "it can never end"),
        (lark("start: \"a\"\nstart2: (\n"), "line 2, column"),
        (regex("a{1000000}"), "very large repetitions"),
        (regex("a(?=b)"), "enforced: look-around"),
        (regex("[^\\s\\S]"), "no text can complete it"),
        (regex(&"a".repeat(300_000)), "the limit is 131072"),
    ] {
        let message = formatted(&chat, format).err().unwrap_or_else(|| panic!("not refused: {expected}"));
        assert!(message.contains(expected) && !message.contains('\n'), "{message}");
    }
}

#[test]
fn schemas_at_the_limits_are_enforced() {
    let chat = chat("tagged");
    let guide = formatted(&chat, Format::JsonSchema(optional(498))).unwrap();
    assert!(accepts(&chat, &guide, r#"{"p0":"a","p497":"b"}"#));
    let guide = formatted(&chat, Format::JsonSchema(at_least_one(30))).unwrap();
    assert!(accepts(&chat, &guide, r#"{"p0":"a","p1":"b","p29":"c"}"#));

    let link = |index: usize| {
        (format!("d{index}"), json!({"type": "array", "items": {"$ref": format!("#/$defs/d{}", index + 1)}}))
    };
    let mut definitions: Value = (0..3000).map(link).collect();
    definitions["d3000"] = json!({"type": "null"});
    let chain = formatted(&chat, Format::JsonSchema(json!({"$ref": "#/$defs/d0", "$defs": definitions}))).unwrap();
    assert!(accepts(&chat, &chain, "[[[]]]"));

    let too_large = chat.guide(&forced(tool("f", optional(4000)))).unwrap().unwrap();
    assert!(accepts(&chat, &too_large, &call("tagged", &json!({"any": 1}))));
}
