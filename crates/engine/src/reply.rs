//! A request's events, gathered.

use crate::event::{DraftCounts, Event, Finish, Scored};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Reply {
    pub cached_tokens: usize,
    /// From the prompt's second token on.
    pub prompt_scores: Vec<Scored>,
    pub choices: Vec<Choice>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Choice {
    pub tokens: Vec<Scored>,
    /// [`Finish::Stopped`] until it has ended.
    pub reason: Finish,
    pub drafts: DraftCounts,
}

impl Choice {
    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|scored| scored.token).collect()
    }
}

impl Reply {
    pub fn record(&mut self, event: Event) {
        match event {
            Event::Started { cached_tokens } => self.cached_tokens = cached_tokens,
            Event::PromptScores(scores) => self.prompt_scores.extend(scores),
            Event::Tokens { choice, tokens } => self.choice(choice).tokens.extend(tokens),
            Event::Finished { choice, reason, drafts } => {
                let choice = self.choice(choice);
                choice.reason = reason;
                choice.drafts = drafts;
            }
        }
    }

    fn choice(&mut self, index: usize) -> &mut Choice {
        let empty = || Choice { tokens: Vec::new(), reason: Finish::Stopped, drafts: DraftCounts::default() };
        self.choices.resize_with(self.choices.len().max(index + 1), empty);
        &mut self.choices[index]
    }
}
