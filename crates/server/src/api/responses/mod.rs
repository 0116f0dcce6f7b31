//! OpenAI's `/v1/responses`, with no stored state: the request's side.

mod items;
mod output;
mod tools;

use verbatim_chat::{Conversation, Ending, Message};
use verbatim_core::{Profile, Shown};

use self::items::Input;
use self::output::Items;
use super::read::formats::Formats;
use super::read::{Fields, conversation, settings};
use super::{Header, Understood};
use crate::Result;

pub(super) fn read(profile: &Profile, body: &mut Fields) -> Result<Understood> {
    // The table refuses those that would add to the reply.
    body.list("include")?.into_iter().try_for_each(|included| included.open_word().map(drop))?;
    let mut formats = Formats::read(body)?;
    if let Some(mut text) = body.object("text")? {
        formats.add_typed(&mut text, "format")?;
    }
    let conversation = Conversation { format: formats.0, ..conversation::begin(body, Ending::NewTurn)? };
    let mut input = Input { conversation, ..Input::default() };
    tools::declare_all(body, None, &mut input.toolbox)?;
    input.toolbox.begin_updates();
    let instructions: String = body.or_default("instructions")?;
    if !instructions.is_empty() {
        input.history.messages.push(Message::system(instructions));
    }
    input.read(body)?;
    let Input { mut conversation, history, toolbox } = input;
    conversation.messages = history.finish()?;
    let tools = toolbox.finish(body, &mut conversation)?;

    let settings = settings::settings(profile, body, "max_output_tokens", None)?;
    let logprobs = body.or_default("logprobs")?;
    let repeated = output::repeated_fields(body, &profile.sampler(&settings, 0))?;
    Ok(Understood {
        shown: Shown { logprobs, prompt_ids: false },
        wire: Box::new(Items::new(Header::read(profile, body, "resp_", logprobs)?, repeated, tools)),
        job: profile.chat_job(&conversation, settings, "input"),
    })
}
