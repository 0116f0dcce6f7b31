//! `/tokenize`, `/detokenize` and `/tokenizer_info`, with vLLM's fields.

use serde_json::{Value, json};
use verbatim_core::{Profile, Settings};

use super::{Fields, chat};
use crate::Result;

pub(crate) fn tokenize(profile: &Profile, body: &mut Fields) -> Result<Value> {
    let tokens = if body.peek("messages").is_null() {
        let (text, add_special) = (body.require::<String>("prompt")?, body.take("add_special_tokens")?.unwrap_or(true));
        profile.chat.encode_with(&text, add_special).map_err(|error| profile.refusal(error, "prompt"))?
    } else {
        profile.chat_job(&chat::conversation(body)?, Settings::default(), "messages")?.prompts.remove(0).tokens
    };
    let texts = || tokens.iter().map(|&token| profile.chat.token_text(token)).collect::<Vec<_>>();
    let texts = body.or_default::<bool>("return_token_strs")?.then(texts);
    Ok(json!({"count": tokens.len(), "max_model_len": profile.context, "tokens": tokens, "token_strs": texts}))
}

pub(crate) fn detokenize(profile: &Profile, body: &mut Fields) -> Result<Value> {
    let (tokens, vocabulary) = (body.require::<Vec<u32>>("tokens")?, profile.vocabulary);
    match tokens.iter().find(|&&token| token as usize >= vocabulary) {
        Some(token) => Err(body.invalid("tokens", format!("{token} is not in the vocabulary of {vocabulary}"))),
        None => Ok(json!({"prompt": profile.chat.decode(&tokens)})),
    }
}

pub(crate) fn tokenizer_info(profile: &Profile) -> Value {
    profile.chat.named_tokens().clone().into()
}
