//! The regular expressions of schemas.

use serde_json::Value;

const DATE: &str = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)";
const HOST: &str = r"[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*)*";
const OCTET: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
const DURATION: &str =
    r"P(\d+W|(\d+Y\d+M\d+D|\d+Y\d+M|\d+M\d+D|\d+[YMD])(T\d+[HMS])?|T(\d+H\d+M\d+S|\d+H\d+M|\d+M\d+S|\d+[HMS]))";

/// For each `format` that llguidance enforces, a pattern of its usual spellings. Any other is an annotation.
pub(super) fn format_pattern(format: &str) -> Option<String> {
    let body = match format {
        "date" => DATE.to_owned(),
        "time" => TIME.to_owned(),
        "date-time" => format!("{DATE}T{TIME}"),
        "duration" => DURATION.to_owned(),
        "email" => format!(r"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{HOST}"),
        "hostname" => HOST.to_owned(),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => "(G:){7}G|(G(:G){0,2})?::(G(:G){0,3})?".replace('G', "[0-9a-fA-F]{1,4}"),
        "uuid" => "X{8}(-X{4}){3}-X{12}".replace('X', "[0-9a-fA-F]"),
        "uri" => "[a-zA-Z][a-zA-Z0-9+.-]*:C*(#C*)?".replace('C', "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})"),
        _ => return None,
    };
    Some(format!("^({body})$"))
}

/// Whether it is one of pydantic's for a `Decimal` in a string, which look ahead. Its schema also takes a number.
pub(super) fn is_decimal(pattern: &Value) -> bool {
    pattern.as_str().is_some_and(|pattern| pattern.starts_with("^(?!^[-+.]*$)"))
}

/// A pattern in the syntax of Rust's `regex`, where some characters are operators that ECMAScript and Python take as
/// they are.
pub(super) fn from_ecmascript(pattern: &str) -> String {
    let (mut translated, mut rest, mut in_class) = (String::new(), pattern, false);
    while let Some(first) = rest.chars().next() {
        let leading = |characters| &rest[..rest.chars().take(characters).map(char::len_utf8).sum()];
        let (read, replacement) = match (first, leading(2)) {
            (_, r"\<") => (leading(2), Some("<")),
            (_, r"\>") => (leading(2), Some(">")),
            (_, r"\Z") => (leading(2), Some("$")),
            (_, r"\p" | r"\P" | r"\u" | r"\x") if leading(3).ends_with('{') => (leading(3), None),
            ('\\', escape) => (escape, None),
            ('[', "[:") if in_class => (rest.split_inclusive(']').next().unwrap_or(rest), None),
            ('[', _) if in_class => ("[", Some(r"\[")),
            ('[', _) if leading(3) == "[^]" && !rest[3..].starts_with(']') => (leading(3), Some(r"[\s\S]")),
            ('{', _) if !rest[1..].starts_with(|next: char| next.is_ascii_digit() || next == ',') => ("{", Some(r"\{")),
            _ => (leading(1), None),
        };
        in_class = if in_class { read != "]" } else { read == "[" };
        translated.push_str(replacement.unwrap_or(read));
        rest = &rest[read.len()..];
    }
    translated
}
