//! Unrolls loops in WGSL, which has no way to ask for that. Arrays stay in registers only if every index is a constant.

const MARK: &str = "++) { // unrolled";

/// Replaces each loop that is written `for (var i = 0u; i < COUNT; i++) { // unrolled` by a block for each turn, in
/// which `i` is a constant. The loop ends at the next line that is indented as it is. `COUNT` is a number, or a name
/// that `value_of` knows.
pub fn unroll(source: &str, value_of: &dyn Fn(&str) -> Option<usize>) -> String {
    let mut text = String::with_capacity(2 * source.len());
    append(&source.lines().collect::<Vec<_>>(), value_of, &mut text);
    text
}

fn append(mut lines: &[&str], value_of: &dyn Fn(&str) -> Option<usize>, text: &mut String) {
    while let Some((line, rest)) = lines.split_first() {
        lines = rest;
        if !line.ends_with(MARK) {
            text.extend([line, "\n"]);
            continue;
        }
        let condition = line.split(';').nth(1).and_then(|condition| condition.trim().split_once(" < "));
        let (counter, count) = condition.unwrap_or_else(|| panic!("{line:?} does not count up"));
        let count = count.parse().ok().or_else(|| value_of(count)).unwrap_or_else(|| panic!("{count} is no constant"));
        let end = format!("{}}}", &line[..line.len() - line.trim_start().len()]);
        let length = rest.iter().position(|line| *line == end).unwrap_or_else(|| panic!("{line:?} has no end"));
        for turn in 0..count {
            text.push_str(&format!("{{ const {counter} = {turn}u;\n"));
            append(&rest[..length], value_of, text);
            text.push_str("}\n");
        }
        lines = &rest[length + 1..];
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn nested_loops_become_blocks() {
        let source = "for (var i = 0u; i < N; i++) { // unrolled\n  for (var j = 0u; j < 1; j++) { // unrolled\n    f();\n  }\n}\ng();";
        let turn = |i: usize| format!("{{ const i = {i}u;\n{{ const j = 0u;\n    f();\n}}\n}}\n");
        assert_eq!(super::unroll(source, &|name| (name == "N").then_some(2)), turn(0) + &turn(1) + "g();\n");
    }
}
