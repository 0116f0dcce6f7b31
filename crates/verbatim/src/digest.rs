//! Hashes, and the fingerprint that is made of them.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use verbatim_chat::Chat;
use verbatim_checkpoint::{Config, ModelFiles, TextFile};
use verbatim_core::{Profile, Provenance};
use verbatim_image::Preprocessor;

/// The version of Verbatim. It is in fingerprints, for its template engine, grammar compiler and parsers.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// Ends the fingerprint of a model whose rows were found to depend on their batch.
pub const ROW_CHECK_FAILED: &str = "_row-check-failed";
/// Among [`TextDigests`], the name of a template that replaces the model's.
pub const TEMPLATE_FLAG: &str = "--chat-template";
/// Among [`TextDigests`], the name of the settings for images. Only a model that takes images has it.
pub const IMAGE_SETTINGS: &str = "preprocessor_config.json";

/// Of all that turns a request into ids and settings, and ids into text, by the name of its file.
pub type TextDigests = BTreeMap<String, String>;

pub fn hex(bytes: &[u8]) -> String {
    const_hex::encode(bytes)
}

pub fn sha256<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    hex(&parts.into_iter().fold(Sha256::new(), Digest::chain_update).finalize())
}

/// Of the tokenizer, templates and generation defaults, each by its name, however an editor has saved them.
pub fn of_text_files(files: &ModelFiles, template: Option<&TextFile>) -> Result<TextDigests> {
    let own = files.text_side()?;
    let named = own.iter().map(|(name, file)| (*name, &**file)).chain(template.map(|file| (TEMPLATE_FLAG, file)));
    Ok(named.map(|(name, file)| (name.to_owned(), of_text(file))).collect())
}

/// Of the settings on the text side that `config.json` may give. Its file is not hashed, since most of it is about how
/// the weights are stored.
pub fn of_defaults(chat: &Chat, context: usize) -> String {
    sha256([json!([chat.end_tokens(), chat.sampling_defaults(), chat.suppressed_tokens(), context]).to_string()])
}

/// Of all that turns a file into pixels, whichever files gave the settings.
pub fn of_image_settings(preprocessor: &Preprocessor) -> String {
    sha256([json!([verbatim_image::REVISION, preprocessor]).to_string()])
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

/// Names everything but the request that a reply depends on. `model_context` is what the model was made for.
pub fn fingerprint(profile: &Profile, model_context: usize, row_check_failed: bool) -> String {
    let Profile { provenance, sampling, context, .. } = profile;
    let Provenance { weights_digest, arithmetic, release, text_digests, load, adapter, .. } = provenance;
    let text_side = sha256([json!([text_digests, sampling, context, release]).to_string()]);
    let context = if *context == model_context { String::new() } else { format!("_ctx{context}") };
    let random = if load.random_weights { "_random-weights" } else { "" };
    let failed = if row_check_failed { ROW_CHECK_FAILED } else { "" };
    let adapter = adapter.as_ref().map(|adapter| format!("_lora-{:.16}", adapter.digest)).unwrap_or_default();
    format!("fp_{weights_digest:.16}_{text_side:.8}_{arithmetic}{adapter}{context}{random}{failed}")
}

#[cfg(test)]
mod tests {
    use verbatim_checkpoint::TextFile;

    use super::{Chat, Profile, fingerprint};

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
        let empty = tempfile::tempdir().unwrap();
        let mut profile = Profile::new(Chat::load(empty.path(), None, 8).unwrap(), 512, 8);
        (profile.provenance.weights_digest, profile.provenance.arithmetic) =
            ("0123456789abcdef0123".into(), "cpu-1".into());
        let plain = fingerprint(&profile, 512, false);
        assert!(plain.starts_with("fp_0123456789abcdef_") && plain.ends_with("_cpu-1"), "{plain}");
        profile.provenance.load.random_weights = true;
        assert_eq!(fingerprint(&profile, 4096, true), format!("{plain}_ctx512_random-weights_row-check-failed"));
    }
}
