//! Tools that the client runs and declares by type alone, since the hosted models were trained on them. Any other model
//! has to be told what they are, so each is shown as a function.

use serde_json::{Value, json};
use verbatim_chat::Tool;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Builtin {
    /// Anthropic's.
    Bash,
    TextEditor,
    Memory,
    /// OpenAI's, whose calls are items of their own types.
    ApplyPatch,
    Shell,
    LocalShell,
}

fn typed(name: &str, description: &str) -> Value {
    json!({"type": name, "description": description})
}

fn list_of(name: &str, description: &str) -> Value {
    json!({"type": "array", "items": {"type": name}, "description": description})
}

fn one_of(words: &[&str]) -> Value {
    json!({"type": "string", "enum": words})
}

impl Builtin {
    /// The function that the model sees.
    pub(super) fn function(self, name: String) -> Tool {
        let (description, properties, required) = self.definition();
        let parameters =
            json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
        // An item of OpenAI's own types has no room for arguments that break its schema.
        let strict = matches!(self, Self::ApplyPatch | Self::Shell | Self::LocalShell);
        Tool { name, description: Some(description.to_owned()), parameters: Some(parameters), strict }
    }

    /// The description, the parameters, and which of them are required.
    fn definition(self) -> (&'static str, Value, &'static [&'static str]) {
        let mut editing = json!({
            "command": one_of(&["view", "create", "str_replace", "insert"]),
            "path": typed("string", "The file or folder."),
            "view_range": list_of("integer", "For view: the first and last line, from 1."),
            "file_text": typed("string", "For create: the whole file."),
            "old_str": typed("string", "For str_replace: text that occurs exactly once."),
            "new_str": typed("string", "For str_replace: the text to put in its place."),
            "insert_line": typed("integer", "For insert: the line to insert after, or 0."),
            "insert_text": typed("string", "For insert: the text."),
        });
        let timeout = typed("integer", "The time limit, in milliseconds.");
        match self {
            Self::Bash => (
                "Runs a command in a Bash session that keeps its state between calls.",
                json!({
                    "command": typed("string", "The command."),
                    "restart": typed("boolean", "Start a new session instead."),
                }),
                &[],
            ),
            Self::TextEditor => ("Views, creates and edits text files.", editing, &["command", "path"]),
            Self::Memory => {
                editing["command"] = one_of(&["view", "create", "str_replace", "insert", "delete", "rename"]);
                editing["old_path"] = typed("string", "For rename: the present path.");
                editing["new_path"] = typed("string", "For rename: the new path.");
                ("Keeps notes between conversations, as files under /memories.", editing, &["command"])
            }
            Self::ApplyPatch => (
                "Creates, changes or deletes one file.",
                json!({
                    "type": one_of(&["create_file", "update_file", "delete_file"]),
                    "path": typed("string", "The file."),
                    "diff": typed(
                        "string",
                        "Hunks that each begin with a line `@@`, whose lines begin with a space, - or +. For a new \
                         file, all its lines, each after a +. Empty to delete.",
                    ),
                }),
                &["type", "path", "diff"],
            ),
            Self::Shell => (
                "Runs shell commands, in order.",
                json!({
                    "commands": list_of("string", "The command lines."),
                    "timeout_ms": timeout,
                    "max_output_length": typed("integer", "The most characters of output to return."),
                }),
                &["commands"],
            ),
            Self::LocalShell => (
                "Runs a program.",
                json!({
                    "command": list_of("string", "The program and its arguments."),
                    "working_directory": typed("string", "Where to run it."),
                    "timeout_ms": timeout,
                }),
                &["command"],
            ),
        }
    }
}
