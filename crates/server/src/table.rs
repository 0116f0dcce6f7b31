//! The table that says what becomes of every field and type of a request. `table.txt` holds it, and explains its syntax.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde_json::Value;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Read,
    Ignore,
    Refuse,
    /// Shown to the model as JSON. Only for types.
    Quote,
    /// Refused where the sender can still take it out, and otherwise a placeholder. Only for types.
    Media,
}

/// What becomes of one field, or of the objects of one type.
#[derive(Debug, Clone)]
pub struct Rule {
    pub name: &'static str,
    pub verdict: Verdict,
    /// The name of the [`Object`] that the field holds, alone or in a list.
    pub holds: Option<&'static str>,
    /// The only values with which a refused field passes. If there are none, it passes when it is false, 0 or empty.
    pub neutral: Vec<Value>,
    pub reason: &'static str,
}

/// What the table has under one heading.
#[derive(Debug, Default)]
pub struct Section {
    pub object: &'static str,
    /// The types that have these fields. Empty if all do.
    pub of_types: Vec<&'static str>,
    pub like: Vec<&'static str>,
    pub untyped: Option<&'static str>,
    pub fields: Vec<Rule>,
    pub types: Vec<Rule>,
}

pub type Rules = HashMap<&'static str, &'static Rule>;

/// All the rules of an object, gathered from its sections and from those that it is like.
#[derive(Debug, Default)]
pub struct Object {
    pub name: &'static str,
    pub untyped: Option<&'static str>,
    /// Those of every type.
    pub fields: Rules,
    /// Empty for an object that has no `type`.
    pub types: Vec<Type>,
}

#[derive(Debug, Clone)]
pub struct Type {
    pub rule: Rule,
    /// Beside the object's own.
    pub fields: Rules,
}

pub static SECTIONS: LazyLock<Vec<Section>> = LazyLock::new(|| parse(include_str!("table.txt")));

static OBJECTS: LazyLock<HashMap<&str, Object>> = LazyLock::new(|| gather(&SECTIONS));

impl Object {
    /// Panics if the table has no such object.
    pub fn named(name: &str) -> &'static Self {
        OBJECTS.get(name).unwrap_or_else(|| panic!("the table has no object {name}"))
    }

    pub fn type_named(&self, name: &str) -> Option<&Type> {
        let is_date = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'_');
        self.types.iter().find(|known| match known.rule.name.strip_suffix('*') {
            Some(stem) => name.strip_prefix(stem).is_some_and(is_date),
            None => known.rule.name == name,
        })
    }
}

impl Rule {
    /// `word` is `NAME`, `NAME:OBJECT`, `NAME:*` or `NAME=VALUE|VALUE`.
    fn parse(word: &'static str, verdict: Verdict, reason: &'static str) -> Self {
        let (head, neutral) = word.split_once('=').unwrap_or((word, ""));
        let (name, holds) = head.split_once(':').unwrap_or((head, "*"));
        let value = |json| serde_json::from_str(json).unwrap_or_else(|error| panic!("{word} in the table: {error}"));
        let neutral = neutral.split_terminator('|').map(value).collect();
        Self { name, verdict, holds: (holds != "*").then_some(holds), neutral, reason }
    }
}

fn parse(text: &'static str) -> Vec<Section> {
    let mut sections: Vec<Section> = Vec::new();
    for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if let Some(heading) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            let (object, types) = heading.split_once(':').unwrap_or((heading, ""));
            sections.push(Section { object, of_types: types.split_whitespace().collect(), ..Section::default() });
            continue;
        }
        let section = sections.last_mut().expect("the table begins with a heading");
        let (statement, reason) = line.split_once(" -- ").unwrap_or((line, ""));
        let (rules, statement) = match statement.strip_prefix("types ") {
            Some(rest) => (&mut section.types, rest),
            None => (&mut section.fields, statement),
        };
        let mut words = statement.split_whitespace();
        let verdict = match words.next() {
            Some("like") => {
                section.like.extend(words);
                continue;
            }
            Some("untyped") => {
                section.untyped = words.next();
                continue;
            }
            Some("read") => Verdict::Read,
            Some("ignore") => Verdict::Ignore,
            Some("refuse") => Verdict::Refuse,
            Some("quote") => Verdict::Quote,
            Some("media") => Verdict::Media,
            _ => panic!("the table cannot say: {line}"),
        };
        rules.extend(words.map(|word| Rule::parse(word, verdict, reason)));
    }
    sections
}

fn gather(sections: &'static [Section]) -> HashMap<&'static str, Object> {
    let mut objects: HashMap<&str, Object> = HashMap::new();
    for section in sections {
        let mut fields: Rules = section.fields.iter().map(|rule| (rule.name, rule)).collect();
        let mut types: Vec<Type> =
            section.types.iter().map(|rule| Type { rule: rule.clone(), fields: Rules::new() }).collect();
        for like in section.like.iter().map(|name| &objects[name]) {
            like.fields.values().for_each(|&rule| _ = fields.entry(rule.name).or_insert(rule));
            types.extend(like.types.iter().cloned());
        }
        let object = objects.entry(section.object).or_default();
        if section.of_types.is_empty() {
            *object = Object { name: section.object, untyped: section.untyped, fields, types };
        } else {
            let with_fields = |&name| Type { rule: Rule::parse(name, Verdict::Read, ""), fields: fields.clone() };
            object.types.extend(section.of_types.iter().map(with_fields));
        }
    }
    objects
}
