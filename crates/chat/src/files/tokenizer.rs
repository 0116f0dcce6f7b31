//! `tokenizer.json`, with what the files beside it add to it or change in it, as transformers puts them together.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, Tokenizer};

use super::{Configs, file_error, token_text};
use crate::Result;

impl Configs<'_> {
    /// `None` if there is no `tokenizer.json`.
    pub(crate) fn tokenizer(&self, vocabulary: usize) -> Result<Option<Tokenizer>> {
        let Some(file) = self.files.text("tokenizer.json")? else { return Ok(None) };
        let fault = |error: tokenizers::Error| file_error(&file.path, error);
        let mut tokenizer = Tokenizer::from_bytes(&file.text).map_err(fault)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(fault)?;
        if matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.dropout.is_some_and(|rate| rate > 0.0)) {
            return Err(file_error(&file.path, "`model.dropout` cuts a text differently each time; set it to null"));
        }
        let decoder = serde_json::to_string(&tokenizer.get_decoder()).unwrap_or_default();
        if let Some(kind) = ["\"WordPiece\"", "\"BPEDecoder\"", "\"CTC\""].iter().find(|&&kind| decoder.contains(kind))
        {
            return Err(file_error(&file.path, format!("`decoder` is of type {kind}, which is not supported")));
        }
        self.refuse_unsupported(&tokenizer)?;
        if self.class().starts_with("Llama") && !self.is_mistral() && decoder.contains("\"ByteFallback\"") {
            let (adds_space, is_legacy) = (self.tokenizer.flag("add_prefix_space")?, self.tokenizer.flag("legacy")?);
            place_spaces(&mut tokenizer, adds_space.unwrap_or(true), is_legacy.unwrap_or(false)).map_err(fault)?;
        }
        let listed = self.listed_tokens(&tokenizer)?;
        add_tokens(&mut tokenizer, listed, vocabulary).map_err(fault)?;
        let known = tokenizer.get_added_vocabulary().get_vocab();
        let unlisted = self.special_entries().filter_map(|token| {
            // One character is text that replies need, whatever else it stands for.
            let is_special = token_text(token)?.chars().nth(1).is_some();
            added_token(token, is_special).filter(|token| !known.contains_key(&token.content))
        });
        let unlisted = unlisted.collect();
        add_tokens(&mut tokenizer, unlisted, vocabulary).map_err(fault)?;
        Ok(Some(tokenizer))
    }

    fn class(&self) -> &str {
        self.tokenizer.get("tokenizer_class").as_str().unwrap_or_default()
    }

    /// transformers takes these models' `tokenizer.json` as it is, whatever class is named.
    fn is_mistral(&self) -> bool {
        self.model.get("model_type").as_str().is_some_and(|kind| kind.trim_end_matches('3').ends_with("stral"))
    }

    fn refuse_unsupported(&self, tokenizer: &Tokenizer) -> Result<()> {
        let splitter = serde_json::to_string(&tokenizer.get_pre_tokenizer()).unwrap_or_default();
        let class_adds_space = ["GPT2", "Qwen"].iter().any(|family| self.class().starts_with(family));
        let is_bpe = matches!(tokenizer.get_model(), ModelWrapper::BPE(_));
        // With each switch, whether turning it on would make transformers depart from `tokenizer.json`.
        for (key, departs) in [
            ("split_special_tokens", true),
            ("clean_up_tokenization_spaces", !is_bpe),
            ("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", true),
            ("add_prefix_space", class_adds_space && !splitter.contains("\"add_prefix_space\":true")),
            ("fix_mistral_regex", self.is_mistral() && !splitter.contains("p{Lu}")),
        ] {
            if departs && self.tokenizer.flag(key)? == Some(true) {
                return Err(self.tokenizer.unsupported(key));
            }
        }
        Ok(())
    }

    /// The added tokens that are listed beside `tokenizer.json`, in the order of their ids.
    fn listed_tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<AddedToken>> {
        const KEY: &str = "added_tokens_decoder";
        const EXPECTED: &str = "an object of tokens by their ids";
        if let Some(listed) = self.tokenizer.parse::<BTreeMap<u32, Value>>(KEY, EXPECTED)? {
            let token = |token: &Value| added_token(token, token["special"] == true);
            return listed
                .values()
                .map(token)
                .collect::<Option<_>>()
                .ok_or_else(|| self.tokenizer.invalid(KEY, EXPECTED));
        }
        let special: Vec<&str> = self.special_entries().filter_map(token_text).collect();
        let mut listed = BTreeMap::new();
        let known = tokenizer.get_added_vocabulary().get_vocab();
        for text in self.added_tokens.entries.keys().filter(|&text| !known.contains_key(text)) {
            let id: Option<u32> = self.added_tokens.parse(text, "a token id")?;
            listed.extend(id.map(|id| (id, AddedToken::from(text, special.contains(&text.as_str())))));
        }
        Ok(listed.into_values().collect())
    }

    /// The tokens that the settings call special, whether by a name or in a list.
    fn special_entries(&self) -> impl Iterator<Item = &Value> {
        let lists = ["additional_special_tokens", "extra_special_tokens"].map(|key| self.token_setting(key));
        let listed = lists.into_iter().flat_map(|list| {
            list.as_array().into_iter().flatten().chain(list.as_object().into_iter().flat_map(|named| named.values()))
        });
        self.token_names().into_iter().map(|name| self.token_setting(name)).chain(listed)
    }
}

/// A token that is given as its text, or as an object with its text and flags.
fn added_token(token: &Value, special: bool) -> Option<AddedToken> {
    let flag = |name: &str| token[name] == true;
    let added = AddedToken::from(token_text(token)?, special);
    let added = added.single_word(flag("single_word")).lstrip(flag("lstrip")).rstrip(flag("rstrip"));
    Some(added.normalized(token["normalized"].as_bool().unwrap_or(!special)))
}

/// A token that the tokenizer lacks takes the next free id. If the model has no such id, it stays ordinary text.
fn add_tokens(tokenizer: &mut Tokenizer, mut tokens: Vec<AddedToken>, vocabulary: usize) -> tokenizers::Result<()> {
    let added_end = tokenizer.get_added_vocabulary().get_vocab().values().map(|&id| id as usize + 1).max();
    let mut free_ids = added_end.unwrap_or(0).max(tokenizer.get_vocab_size(false))..vocabulary;
    tokens.retain(|token| tokenizer.token_to_id(&token.content).is_some() || free_ids.next().is_some());
    tokenizer.add_tokens(tokens).map(drop)
}

/// Llama's tokenizer class does not take from `tokenizer.json` where a space is put before a text: before each run
/// between control tokens if it `is_legacy`, and otherwise only at the very start.
fn place_spaces(tokenizer: &mut Tokenizer, adds_space: bool, is_legacy: bool) -> tokenizers::Result<()> {
    let scheme = match (adds_space, is_legacy) {
        (false, _) => PrependScheme::Never,
        (true, false) => PrependScheme::First,
        (true, true) => PrependScheme::Always,
    };
    let decoder: DecoderWrapper = serde_json::from_value(json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": usize::from(adds_space), "stop": 0},
    ]}))?;
    tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
    tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false))).with_decoder(Some(decoder));
    Ok(())
}
