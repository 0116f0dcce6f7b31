//! The two kinds of drafter.

use super::chain::{Chain, Reach};
use super::network::Network;
use super::small_model::SmallModel;

/// In any round a small model must read the anchor, and often the last draft that was kept. More rows are backlog.
const ROWS_PER_ROUND: usize = 2;

/// Guesses the target's picks, for all streams in one pass. Its guesses change only speed.
pub enum Drafter {
    Small(Box<SmallModel>),
    Network(Network),
}

impl Drafter {
    pub fn reach(&self, chain: &Chain) -> Reach {
        if !chain.wants_guesses || chain.room() == 0 {
            return Reach::default();
        }
        match self {
            Self::Small(model) => {
                let lag = model.lag(chain.stream.id, chain.stream.tokens.len() + chain.drafts.len());
                Reach { drafts: 1, rows: lag.min(ROWS_PER_ROUND), backlog: lag.saturating_sub(ROWS_PER_ROUND) }
            }
            Self::Network(network) => network.reach(chain),
        }
    }
}
