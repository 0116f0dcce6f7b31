//! A compiled grammar, in the form that the engine takes.

use std::sync::Arc;

use verbatim_chat::{Chat, Guide, Rules};
use verbatim_engine::Constraint;

/// The engine's form of what enforces `rules`, or `None` if they leave the reply free. This compiles.
pub(crate) fn constraint(chat: &Chat, rules: &Rules) -> verbatim_chat::Result<Option<Box<dyn Constraint>>> {
    Ok(chat.guide(rules)?.map(|guide| Box::new(Guided(guide)) as Box<dyn Constraint>))
}

struct Guided(Guide);

impl Constraint for Guided {
    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(Self(self.0.clone()))
    }

    fn allowed(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        self.0.allowed()
    }

    fn consume(&mut self, token: u32) -> Result<(), String> {
        self.0.consume(token);
        Ok(())
    }

    fn forced(&mut self) -> Vec<u32> {
        self.0.forced()
    }

    fn takes_drafts(&self) -> bool {
        self.0.takes_drafts()
    }
}
