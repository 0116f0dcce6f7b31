//! Splits a program between ranks, without changing a bit.
//!
//! A rank computes some of each product's outputs, every expert's included, and some heads. Each of those sums is made on one
//! rank from all of its terms, and ranks exchange only copies of the results.

mod cut;
mod heads;
mod placement;
mod writer;

use self::heads::Heads;
use self::placement::Splitting;
use self::writer::write_share;
use crate::{Error, Program, Result};

impl Program {
    /// A share for each of `ranks` ranks. Every share takes the steps that the program would, and ends in all of its
    /// logits. Products that no heads decide are cut at multiples of `tile` outputs.
    ///
    /// A share's pages and slots follow from the cuts, so a change to those raises [`STATE_LAYOUT`](crate::STATE_LAYOUT).
    pub fn split(&self, ranks: usize, tile: usize) -> Result<Vec<Self>> {
        (0..ranks).map(|rank| self.share(rank, ranks, tile)).collect()
    }

    /// One of the shares that [`split`](Self::split) gives. A draft pass is split with its target.
    pub fn share(&self, rank: usize, ranks: usize, tile: usize) -> Result<Self> {
        if rank >= ranks || tile == 0 || self.rank().is_some() || !self.makes_picks() {
            return Err(Error::InvalidProgram("a split takes a whole language model, a rank and a tile".to_owned()));
        }
        self.check_heads(ranks)?;
        write_share(Splitting { program: self, ranks, tile }, rank)
    }

    /// Refuses more ranks than some layer has heads.
    fn check_heads(&self, ranks: usize) -> Result<()> {
        let fewest =
            |pass: &Self| pass.nodes.iter().filter_map(|node| Heads::of(pass, node)).map(|it| it.outputs).min();
        let drafting = self.draft_pass().and_then(|pass| fewest(&pass.program));
        let Some(most) = fewest(self).into_iter().chain(drafting).min().filter(|&most| most < ranks) else {
            return Ok(());
        };
        let counts = if most == 1 { "only 1".to_owned() } else { format!("1 to {most}") };
        let whose = match fewest(self) == Some(most) {
            true => "a layer's heads",
            false => "its drafter's heads, unless you use --no-drafts",
        };
        Err(Error::Unsupported(format!(
            "{ranks} ranks for this model, which takes {counts}: each needs one of {whose}"
        )))
    }
}
