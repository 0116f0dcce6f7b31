//! `/tokenize` and `/detokenize`, with vLLM's fields.

use serde_json::json;
use verbatim_core::{Profile, Settings};

use super::write::{Field, List, merge, to_bytes};
use super::{Fields, chat};
use crate::Result;

/// Unless the context is longer. The tokenizer makes a string for each id.
const MAX_DECODED_IDS: usize = 1 << 18;

pub(super) fn tokenize(profile: &Profile, body: &mut Fields) -> Result<Vec<u8>> {
    let tokens = match body.take::<String>("prompt")? {
        Some(text) => {
            let add_special = body.take("add_special_tokens")?.unwrap_or(true);
            profile.chat.encode_with(&text, add_special).map_err(|error| profile.refusal(error, "prompt"))?
        }
        None => {
            let (conversation, _) = chat::conversation(body)?;
            if conversation.messages.is_empty() {
                return Err(body.invalid("prompt", "is required, unless there are messages"));
            }
            profile.chat_job(&conversation, Settings::default(), "messages")?.prompts.remove(0).tokens
        }
    };
    let texts = List(tokens.iter().map(|&token| profile.chat.token_text(token)));
    let texts = body.or_default::<bool>("return_token_strs")?.then_some(texts);
    let sizes = json!({"count": tokens.len(), "max_model_len": profile.context});
    Ok(to_bytes(&merge(sizes, merge(Field("tokens", &tokens), Field("token_strs", texts)))))
}

pub(super) fn detokenize(profile: &Profile, body: &mut Fields) -> Result<Vec<u8>> {
    let (tokens, most) = (body.require::<Vec<u32>>("tokens")?, profile.context.max(MAX_DECODED_IDS));
    if tokens.len() > most {
        return Err(body.invalid("tokens", format_args!("takes up to {most} ids")));
    }
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= profile.vocabulary) {
        return Err(body.invalid("tokens", format_args!("{token} is not in the vocabulary of {}", profile.vocabulary)));
    }
    Ok(to_bytes(&Field("prompt", profile.chat.decode(&tokens))))
}
