//! `/tokenize`, `/detokenize` and `/tokenizer_info`, with vLLM's fields.

use serde_json::{Value, json};

use super::{Fields, chat};
use crate::{Result, Service, Settings};

pub(crate) fn tokenize(service: &Service, body: &mut Fields) -> Result<Value> {
    let tokens = if body.peek("messages").is_null() {
        let (text, add_special) = (body.require::<String>("prompt")?, body.take("add_special_tokens")?.unwrap_or(true));
        service.chat.encode_with(&text, add_special).map_err(|error| service.refusal(error, "prompt"))?
    } else {
        service.job(&chat::conversation(body)?, Settings::default(), "messages")?.prompts.remove(0)
    };
    let texts = || tokens.iter().map(|&token| service.chat.token_text(token)).collect::<Vec<_>>();
    let texts = body.or_default::<bool>("return_token_strs")?.then(texts);
    Ok(json!({"count": tokens.len(), "max_model_len": service.context(), "tokens": tokens, "token_strs": texts}))
}

pub(crate) fn detokenize(service: &Service, body: &mut Fields) -> Result<Value> {
    let (tokens, vocabulary) = (body.require::<Vec<u32>>("tokens")?, service.engine.facts().vocabulary);
    match tokens.iter().find(|&&token| token as usize >= vocabulary) {
        Some(token) => Err(body.invalid("tokens", format!("{token} is not in the vocabulary of {vocabulary}"))),
        None => Ok(json!({"prompt": service.chat.decode(&tokens)})),
    }
}

pub(crate) fn tokenizer_info(service: &Service) -> Value {
    service.chat.named_tokens().clone().into()
}
