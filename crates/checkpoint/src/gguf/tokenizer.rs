//! A GGUF's vocabulary as the `tokenizer.json` that it came from.
//!
//! Files do not hold how text is split before merging, only a name for it. [`SPLITTERS`] has the publishers' own rules.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::Gguf;
use super::header::List;
use crate::{Config, Error, Result};

const PREFIX: &str = "tokenizer.ggml.";
const MODEL: &str = "tokenizer.ggml.model";
/// The values of `token_type` that are not plain pieces of text.
const UNKNOWN: f64 = 2.0;
const CONTROL: f64 = 3.0;
const ADDED: f64 = 4.0;
const UNUSED: f64 = 5.0;
const BYTE: f64 = 6.0;
/// Real pieces have under 100 bytes, and real vocabularies under a million merges. These bound the search for them.
const MAX_PIECE_BYTES: usize = 256;
const MAX_MERGES: usize = 1 << 21;

/// A file names one end token or two, and its template may end a turn with any of these.
#[rustfmt::skip]
const END_TOKENS: [&str; 12] = [
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "</s>", "<eos>", "<end_of_turn>",
    "<turn|>", "<|tool_response>", "<|return|>", "<|call|>",
];

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN3_5: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const GPT_4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);

/// How a byte-level tokenizer treats text before it merges.
#[derive(Clone, Copy)]
struct Splitter {
    /// The values of `tokenizer.ggml.pre`.
    names: &'static [&'static str],
    words: Words,
    /// Whether a word that is a token is taken whole, whatever the merges would make of it.
    ignores_merges: bool,
    composes: bool,
    /// Whether text starts with the start token, if the file does not say.
    adds_start: bool,
}

#[derive(Clone, Copy)]
enum Words {
    Pattern(&'static str),
    Gpt2,
    DigitsThenGpt2,
}

const fn splitter(names: &'static [&'static str], words: Words) -> Splitter {
    Splitter { names, words, ignores_merges: false, composes: false, adds_start: false }
}

const SPLITTERS: [Splitter; 9] = [
    Splitter {
        ignores_merges: true,
        adds_start: true,
        ..splitter(&["llama-bpe", "llama3", "llama-v3"], Words::Pattern(LLAMA3))
    },
    Splitter { ignores_merges: true, ..splitter(&["smaug-bpe", "glm4", "glm5"], Words::Pattern(LLAMA3)) },
    splitter(&["dbrx"], Words::Pattern(LLAMA3)),
    Splitter { composes: true, ..splitter(&["qwen2", "deepseek-r1-qwen"], Words::Pattern(QWEN2)) },
    Splitter { composes: true, ..splitter(&["qwen35"], Words::Pattern(QWEN3_5)) },
    Splitter { ignores_merges: true, adds_start: true, ..splitter(&["tekken", "pixtral"], Words::Pattern(TEKKEN)) },
    Splitter { ignores_merges: true, ..splitter(&["gpt-4o"], Words::Pattern(GPT_4O)) },
    splitter(&["smollm"], Words::DigitsThenGpt2),
    splitter(&["gpt-2"], Words::Gpt2),
];

pub(super) struct Vocabulary<'a> {
    keys: &'a Config,
    lists: &'a HashMap<String, List>,
    tokens: &'a [String],
    /// Empty, or one for each token.
    types: &'a [f64],
}

impl<'a> Vocabulary<'a> {
    pub fn is_in(gguf: &Gguf) -> bool {
        gguf.keys.value(MODEL).is_some_and(|model| model != "none" && model != "no_vocab")
    }

    pub fn of(gguf: &'a Gguf) -> Result<Self> {
        let mut vocabulary = Self { keys: &gguf.keys, lists: &gguf.lists, tokens: &[], types: &[] };
        vocabulary.tokens = vocabulary.texts("tokens")?;
        if gguf.lists.contains_key("token_type") {
            vocabulary.types = vocabulary.for_each_token("token_type")?;
        }
        Ok(vocabulary)
    }

    /// The text of `tokenizer.json`.
    pub fn tokenizer(&self) -> Result<String> {
        let architecture: String = self.keys.get("general.architecture")?;
        let (mut file, adds_start) = match self.keys.get::<String>(MODEL)?.as_str() {
            "gpt2" => self.byte_level(self.splitter(&architecture)?)?,
            "gemma4" => (self.pieces(self.listed_merges()?, false)?, true),
            // Ollama's label for the same.
            "llama" if architecture == "gemma4" && self.lists.contains_key("merges") => {
                (self.pieces(self.listed_merges()?, false)?, true)
            }
            "llama" => (self.pieces(self.merges_by_score()?, true)?, true),
            _ => return Err(self.keys.unsupported(MODEL, &["gpt2", "llama", "gemma4"])),
        };
        // Phi-3's markers swallow the white space after them, which only its original files say.
        let strips = architecture == "phi3" && file["model"]["byte_fallback"] == true;
        let added = self.entries().filter(|&(_, text, kind)| is_added(text, kind)).map(|(id, text, kind)| {
            let rstrip = strips && !["<s>", "<unk>", "<|endoftext|>"].contains(&text);
            json!({"id": id, "content": text, "special": kind != ADDED, "single_word": false, "lstrip": false,
                "rstrip": rstrip, "normalized": false})
        });
        file["added_tokens"] = added.collect();
        file["post_processor"] = self.post_processor(adds_start)?;
        // Padding stands for rows that the original tokenizer has no token for.
        let real = self.entries().filter(|&(_, text, kind)| !(kind == UNUSED && text.starts_with("[PAD")));
        file["model"]["vocab"] = Value::Object(real.map(|(id, text, _)| (text.to_owned(), id.into())).collect());
        file["model"]["type"] = json!("BPE");
        Ok(file.to_string())
    }

    /// The tokens that templates print, as in `tokenizer_config.json`.
    pub fn named_tokens(&self) -> Result<Value> {
        let mut named = Map::new();
        for (key, name) in
            [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")]
        {
            // Some files give a start token to a model that has none, and choose a comma.
            let is_own = |&id: &usize| self.types.get(id).is_none_or(|&kind| is_added(&self.tokens[id], kind));
            named.extend(self.id(key)?.filter(is_own).map(|id| (name.to_owned(), json!(self.tokens[id]))));
        }
        Ok(Value::Object(named))
    }

    pub fn end_tokens(&self) -> Result<Vec<usize>> {
        let mut ids = self.ids("eos_token_ids")?;
        for key in ["eos", "eot", "eom"] {
            ids.extend(self.id(key)?);
        }
        // To Gemma `</s>` is HTML. In Harmony `<|end|>` ends one message of a turn, and for Phi the turn.
        let is_harmony = self.tokens.iter().any(|text| text == "<|call|>");
        let ends = |&(_, text, kind): &(usize, &str, f64)| match text {
            "</s>" => kind == CONTROL,
            "<|end|>" => is_added(text, kind) && !is_harmony,
            _ => is_added(text, kind) && END_TOKENS.contains(&text),
        };
        ids.extend(self.entries().filter(ends).map(|(id, ..)| id));
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    /// A list of token ids, which is empty if it is absent.
    pub fn ids(&self, list: &str) -> Result<Vec<usize>> {
        match self.lists.get(list) {
            None => Ok(Vec::new()),
            Some(List::Numbers(ids)) if ids.iter().all(|&id| (0.0..self.tokens.len() as f64).contains(&id)) => {
                Ok(ids.iter().map(|&id| id as usize).collect())
            }
            Some(_) => Err(self.error(list, "must list token ids")),
        }
    }

    /// The id of an added token.
    pub fn id_of(&self, token: &str) -> Option<usize> {
        self.entries().find(|&(_, text, kind)| text == token && is_added(text, kind)).map(|(id, ..)| id)
    }

    /// Converters write -1, signed or not, for a token that there is not.
    fn id(&self, name: &str) -> Result<Option<usize>> {
        let key = format!("{PREFIX}{name}_token_id");
        match self.keys.optional::<f64>(&key)?.filter(|&id| id >= 0.0 && id != f64::from(u32::MAX)) {
            Some(id) if id >= self.tokens.len() as f64 => {
                Err(self.keys.wrong(&key, format!("but there are {} tokens", self.tokens.len())))
            }
            id => Ok(id.map(|id| id as usize)),
        }
    }

    /// Each token's id, text and type.
    fn entries(&self) -> impl Iterator<Item = (usize, &'a str, f64)> {
        let types = self.types;
        self.tokens.iter().enumerate().map(move |(id, text)| (id, text.as_str(), types.get(id).copied().unwrap_or(1.0)))
    }

    fn splitter(&self, architecture: &str) -> Result<Splitter> {
        const KEY: &str = "tokenizer.ggml.pre";
        let name = match (self.keys.optional::<String>(KEY)?.filter(|name| name != "default"), architecture) {
            (Some(name), _) => name,
            // Ollama's own files leave it out.
            (None, "llama") if self.tokens.iter().any(|text| text == "<|begin_of_text|>") => "llama3".to_owned(),
            (None, "qwen2" | "qwen3" | "qwen3moe") => "qwen2".to_owned(),
            (None, "gptoss") => "gpt-4o".to_owned(),
            (None, "mistral3") => "tekken".to_owned(),
            (None, _) => return Err(self.keys.error(KEY, "names no way to split text: convert the model again")),
        };
        let found = SPLITTERS.into_iter().find(|splitter| splitter.names.contains(&name.as_str()));
        found.ok_or_else(|| self.keys.unsupported(KEY, &SPLITTERS.map(|splitter| splitter.names).concat()))
    }

    /// Also says whether text starts with the start token by default.
    fn byte_level(&self, splitter: Splitter) -> Result<(Value, bool)> {
        let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits});
        let stages = match splitter.words {
            Words::Pattern(pattern) => json!([
                {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false},
                bytes(false),
            ]),
            Words::Gpt2 => json!([bytes(true)]),
            Words::DigitsThenGpt2 => json!([{"type": "Digits", "individual_digits": true}, bytes(true)]),
        };
        for key in ["normalizer.lowercase", "normalizer.strip_accents", "add_space_prefix"] {
            self.keys.only(&format!("{PREFIX}{key}"), &[false])?;
        }
        let composes = self.keys.or("tokenizer.ggml.normalizer.nfc", splitter.composes)?;
        let file = json!({
            "normalizer": composes.then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": stages},
            "decoder": bytes(true),
            "model": {"ignore_merges": splitter.ignores_merges},
        });
        Ok((with_merges(file, self.listed_merges()?), splitter.adds_start))
    }

    /// SentencePiece's BPE, with `▁` for a space, no splitting, and bytes for what no piece spells.
    fn pieces(&self, merges: Vec<[&str; 2]>, usually_adds_space: bool) -> Result<Value> {
        const SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";
        let adds_space = self.keys.or("tokenizer.ggml.add_space_prefix", usually_adds_space)?;
        self.keys.only("tokenizer.ggml.remove_extra_whitespaces", &[false])?;
        self.keys.only(SCHEME, &["first", "always", "never"])?;
        let scheme = self.keys.value(SCHEME).filter(|_| adds_space);
        let mut normalizers = vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})];
        normalizers.extend((adds_space && scheme.is_none()).then(|| json!({"type": "Prepend", "prepend": "▁"})));
        let metaspace =
            |scheme| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
        let file = json!({
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": scheme.map(metaspace),
            "decoder": {"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": usize::from(adds_space), "stop": 0},
            ]},
            "model": {
                "byte_fallback": true,
                "fuse_unk": true,
                "unk_token": self.entries().find(|&(.., kind)| kind == UNKNOWN).map(|(_, text, _)| text),
            },
        });
        Ok(with_merges(file, merges))
    }

    /// Each is two tokens with a space between them. The first may be a space itself.
    fn listed_merges(&self) -> Result<Vec<[&'a str; 2]>> {
        let cut = |merge: &'a String| {
            let (space, _) = merge.char_indices().skip(1).find(|&(_, letter)| letter == ' ')?;
            Some([&merge[..space], &merge[space + 1..]])
        };
        let merges = self.texts("merges")?.iter().map(cut).collect::<Option<_>>();
        merges.ok_or_else(|| self.error("merges", "holds an entry that is not two tokens"))
    }

    /// Every cut of a piece into two pieces, with the best scores first. No merge makes a control token out of text.
    fn merges_by_score(&self) -> Result<Vec<[&'a str; 2]>> {
        let scores = self.for_each_token("scores")?;
        let is_piece = |&(_, text, kind): &(usize, &str, f64)| {
            ![UNKNOWN, CONTROL, UNUSED, BYTE].contains(&kind) && text.len() <= MAX_PIECE_BYTES
        };
        let ids: HashMap<&str, usize> = self.entries().filter(is_piece).map(|(id, text, _)| (text, id)).collect();
        let mut merges = Vec::new();
        for (id, text, _) in self.entries().filter(is_piece) {
            let cuts = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
            let known = cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right));
            merges.extend(known.map(|(left, right)| (scores[id], [left, right])));
            if merges.len() > MAX_MERGES {
                return Err(self.error("tokens", "make more merges than any model has"));
            }
        }
        merges.sort_by(|(first, _), (second, _)| second.total_cmp(first));
        Ok(merges.into_iter().map(|(_, merge)| merge).collect())
    }

    /// Puts the start and end tokens around a text, if the file asks for them.
    fn post_processor(&self, usually_adds_start: bool) -> Result<Value> {
        let wanted = |name: &str, usually| -> Result<Option<usize>> {
            let is_wanted = self.keys.or(&format!("{PREFIX}add_{name}_token"), usually)?;
            Ok(self.id(name)?.filter(|_| is_wanted))
        };
        let (start, end) = (wanted("bos", usually_adds_start)?, wanted("eos", false)?);
        let token = |id: usize| json!({"SpecialToken": {"id": self.tokens[id], "type_id": 0}});
        let text = |name: &str| json!({"Sequence": {"id": name, "type_id": 0}});
        let single: Vec<Value> = start.map(token).into_iter().chain([text("A")]).chain(end.map(token)).collect();
        let described = start.into_iter().chain(end).map(|id| {
            (self.tokens[id].clone(), json!({"id": self.tokens[id], "ids": [id], "tokens": [self.tokens[id]]}))
        });
        Ok(json!({
            "type": "TemplateProcessing",
            "single": single,
            "pair": [text("A"), text("B")],
            "special_tokens": Map::from_iter(described),
        }))
    }

    fn texts(&self, list: &str) -> Result<&'a [String]> {
        match self.lists.get(list) {
            Some(List::Texts(texts)) => Ok(texts),
            Some(List::Numbers(_)) => Err(self.error(list, "must be a list of strings")),
            None => Err(self.error(list, "is missing")),
        }
    }

    fn for_each_token(&self, list: &str) -> Result<&'a [f64]> {
        match self.lists.get(list) {
            Some(List::Numbers(numbers)) if numbers.len() == self.tokens.len() => Ok(numbers),
            _ => Err(self.error(list, format!("must have a number for each of the {} tokens", self.tokens.len()))),
        }
    }

    fn error(&self, list: &str, cause: impl std::fmt::Display) -> Error {
        self.keys.error(&format!("{PREFIX}{list}"), cause)
    }
}

/// Whether a token is found in raw text, before anything else is done to it. Spaces are then not yet `▁`.
fn is_added(text: &str, kind: f64) -> bool {
    !text.is_empty() && (kind == UNKNOWN || kind == CONTROL || (kind == ADDED && !text.contains('▁')))
}

fn with_merges(mut file: Value, merges: Vec<[&str; 2]>) -> Value {
    file["model"]["merges"] = json!(merges);
    file
}
