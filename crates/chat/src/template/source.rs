//! Changes to a template's text that leave what it prints as it is.

use std::ops::Range;

/// The text that is compiled in place of `source`, with the same numbers of lines.
pub(super) fn prepared(source: &str) -> String {
    // Python's Jinja reads every kind of line end as a line feed.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let tags = tags(&source);
    let (mut prepared, mut copied) = (String::new(), 0);
    for (index, tag) in tags.iter().enumerate() {
        let text = &source[tag.span.clone()];
        prepared += &source[copied..tag.span.start];
        prepared += &match (tag.word, tag.rest) {
            // `{% generation %}` marks text for training and prints its body, as a block that is always taken does.
            ("generation", "") => text.replacen("generation", "if true", 1),
            ("endgeneration", "") => text.replacen("endgeneration", "endif", 1),
            // A slice is lazy here, so each look into it would walk it from its start.
            ("set", rest) if is_slice_of_messages(rest) => text.replacen(']', "] | list", 1),
            _ => match finished_flag(&source, &tags[index..]) {
                Some(flag) => format!("{text}{{%- if {flag} -%}}{{%- break -%}}{{%- endif -%}}"),
                None => text.to_owned(),
            },
        };
        copied = tag.span.end;
    }
    prepared + &source[copied..]
}

/// `{% WORD REST %}`
struct Tag<'a> {
    span: Range<usize>,
    word: &'a str,
    rest: &'a str,
    /// Whether the template prints nothing between this tag and the next.
    touches_next: bool,
}

fn tags(source: &str) -> Vec<Tag<'_>> {
    let tag = |(start, _)| {
        let after: &str = source[start + 2..].split("{%").next()?;
        let (inside, gap) = after.split_once("%}")?;
        let statement = inside.trim_matches(['-', '+']).trim();
        let (word, rest) = statement.split_once(char::is_whitespace).unwrap_or((statement, ""));
        let touches_next = gap.is_empty() || (inside.ends_with('-') && gap.trim().is_empty());
        Some(Tag { span: start..start + inside.len() + 4, word, rest: rest.trim(), touches_next })
    };
    source.match_indices("{%").filter_map(tag).collect()
}

/// Whether `assignment` is as in `rest = messages[1:]`.
fn is_slice_of_messages(assignment: &str) -> bool {
    let bounds = assignment.split_once(" = messages[").and_then(|(_, bounds)| bounds.strip_suffix(":]"));
    bounds.is_some_and(|start| start.parse::<usize>().is_ok())
}

/// If `tags` begin with a loop that does nothing once a flag of a namespace is set: that flag.
///
/// Gemma's templates search on from each message in this way, for want of `break`. Run to its end each time, such a loop
/// makes a prompt's cost quadratic in the number of messages.
fn finished_flag<'a>(source: &str, tags: &[Tag<'a>]) -> Option<&'a str> {
    let [each @ Tag { word: "for", touches_next: true, .. }, test @ Tag { word: "if", .. }, inner @ ..] = tags else {
        return None;
    };
    let (mut depth, mut has_other_arms) = (1, false);
    let end = inner.iter().position(|tag| {
        match tag.word {
            "if" | "for" => depth += 1,
            "endif" | "endfor" => depth -= 1,
            "elif" | "else" => has_other_arms |= depth == 1,
            _ => {}
        }
        depth == 0
    })?;
    let is_whole_body = inner[end].touches_next && inner.get(end + 1)?.word == "endfor";
    let flag = match test.rest.strip_prefix("not ") {
        Some(flag) => Some(flag).filter(|_| !has_other_arms),
        None => Some(test.rest).filter(|_| test.touches_next && matches!(inner[0].word, "elif" | "else")),
    }?;
    let (namespace, field) = flag.split_once('.')?;
    let is_namespace = source.contains(&format!("set {namespace} = namespace(")) && !each.rest.contains(namespace);
    let is_field = field.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
    (is_whole_body && is_namespace && is_field).then_some(flag)
}
