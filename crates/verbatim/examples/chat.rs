use std::ops::ControlFlow;

use verbatim::{Conversation, Message, Model, Options, Piece, Settings};

fn main() -> verbatim::Result<()> {
    let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct", &Options::default())?;
    let conversation = Conversation { messages: vec![Message::user("Name three rivers.")], ..Conversation::default() };
    let settings = Settings { seed: Some(7), max_tokens: Some(64), ..Settings::default() };
    model.chat(&conversation, &settings, |piece| {
        if let Piece::Text(text) = piece {
            print!("{text}");
        }
        ControlFlow::Continue(())
    })?;
    println!("\nThe same every time on {}", model.fingerprint());
    Ok(())
}
