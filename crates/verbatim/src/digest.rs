//! Hashes, and the fingerprint that is made of them.

use anyhow::Result;
use serde_json::Value;
use sha2::{Digest, Sha256};
use verbatim_chat::SamplingDefaults;
use verbatim_checkpoint::{Config, ModelFiles, TextFile};

pub fn hex(bytes: &[u8]) -> String {
    const_hex::encode(bytes)
}

pub fn sha256<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    hex(&parts.into_iter().fold(Sha256::new(), Digest::chain_update).finalize())
}

/// Of the tokenizer, templates and generation defaults, however an editor has saved them.
pub fn of_text_files(files: &ModelFiles, template: Option<&TextFile>) -> Result<String> {
    let own = files.text_side()?;
    let named = own.iter().map(|(name, file)| (*name, &**file)).chain(template.map(|file| ("--chat-template", file)));
    Ok(sha256(named.map(|(name, file)| format!("{name:?} {}\n", of_text(file)))))
}

/// Of all that lies between a request and its tokens. The release counts, for its templates, grammars and parsers.
pub fn of_text_side(text_files: &str, end_tokens: &[u32], sampling: SamplingDefaults) -> String {
    sha256([format!("{text_files} {end_tokens:?} {sampling:?} {}", env!("CARGO_PKG_VERSION"))])
}

/// JSON is hashed compact and with its keys sorted, and other text with plain line ends.
pub fn of_text(file: &TextFile) -> String {
    sha256([canonical(file)])
}

fn canonical(file: &TextFile) -> String {
    match Config::parse(file) {
        Ok(settings) => {
            let mut json = Value::Object(settings.into_entries());
            json.sort_all_objects();
            json.to_string()
        }
        Err(_) => file.text.replace("\r\n", "\n"),
    }
}

/// Everything but the request that a reply depends on.
pub struct Fingerprint<'a> {
    pub weights: &'a str,
    pub text_side: &'a str,
    pub arithmetic: &'a str,
    pub random_weights: bool,
    pub row_check_failed: bool,
}

impl std::fmt::Display for Fingerprint<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let random = if self.random_weights { "_random-weights" } else { "" };
        let failed = if self.row_check_failed { "_row-check-failed" } else { "" };
        write!(f, "fp_{:.16}_{:.8}_{}{random}{failed}", self.weights, self.text_side, self.arithmetic)
    }
}

#[cfg(test)]
mod tests {
    use verbatim_checkpoint::TextFile;

    use super::Fingerprint;

    fn canonical(text: &str) -> String {
        super::canonical(&TextFile { path: "file".into(), text: text.to_owned() })
    }

    #[test]
    fn how_a_file_was_saved_does_not_count() {
        assert_eq!(canonical("{\"b\": 1,\r\n \"a\": 2}"), canonical(r#"{"a":2,"b":1}"#));
        assert_eq!(canonical("{{ x }}\r\n"), canonical("{{ x }}\n"));
        assert_ne!(canonical(r#"{"a":2}"#), canonical(r#"{"a":3}"#));
    }

    #[test]
    fn the_fingerprint_shows_its_marks() {
        let hash = "0123456789abcdef0123";
        let marked = Fingerprint {
            weights: hash,
            text_side: hash,
            arithmetic: "cpu-1",
            random_weights: true,
            row_check_failed: true,
        };
        assert_eq!(marked.to_string(), "fp_0123456789abcdef_01234567_cpu-1_random-weights_row-check-failed");
    }
}
