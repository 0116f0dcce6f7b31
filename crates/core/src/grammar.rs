//! A compiled grammar, in the form that the engine takes.

use std::sync::{Arc, Mutex};

use verbatim_chat::{Chat, Guide, Rules};
use verbatim_engine::Constraint;

use crate::lock;

/// The engine's form of what enforces `rules`, or `None` if they leave the reply free. This compiles.
pub(crate) fn constraint(chat: &Chat, rules: &Rules) -> verbatim_chat::Result<Option<Box<dyn Constraint>>> {
    let guided = |guide| Box::new(Guided { compiled: Arc::new(Mutex::new(guide)), own: None }) as Box<dyn Constraint>;
    Ok(chat.guide(rules)?.map(guided))
}

/// A guide that is copied when it is first used, so that prompts and choices cost nothing while they wait.
struct Guided {
    compiled: Arc<Mutex<Guide>>,
    own: Option<Guide>,
}

impl Guided {
    fn guide(&mut self) -> &mut Guide {
        self.own.get_or_insert_with(|| lock(&self.compiled).clone())
    }
}

impl Constraint for Guided {
    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(Self { compiled: self.compiled.clone(), own: self.own.clone() })
    }

    fn allowed(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        self.guide().allowed()
    }

    fn consume(&mut self, token: u32) -> Result<(), String> {
        self.guide().consume(token)
    }

    fn forced(&mut self) -> Vec<u32> {
        self.guide().forced()
    }
}
