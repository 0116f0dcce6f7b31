//! Splits a program between ranks, without changing a bit.
//!
//! A rank computes some of a product's outputs, some heads, and some whole experts. Each of those sums is made on one
//! rank from all of its terms, and ranks exchange only copies of the results.

mod cut;
mod heads;
mod placement;
mod writer;

use std::sync::Arc;

use self::heads::Heads;
use self::placement::Splitting;
use self::writer::write_share;
use crate::{DraftOp, Error, Node, Op, Program, Result};

impl Program {
    /// A share for each of `ranks` ranks. Every share takes the steps that the program would, and ends in all of its
    /// logits. Products that no heads decide are cut at multiples of `tile` outputs.
    ///
    /// A share's pages and slots follow from the cuts, so a change to those raises [`STATE_LAYOUT`](crate::STATE_LAYOUT).
    pub fn split(&self, ranks: usize, tile: usize) -> Result<Vec<Self>> {
        if ranks == 0 || tile == 0 || self.rank().is_some() {
            return Err(Error::InvalidProgram("a split takes a whole program, a rank and a tile".to_owned()));
        }
        let drafts = |node: &Node| matches!(&node.op, Op::Draft(op) if !matches!(op, DraftOp::Spread { .. }));
        if self.draft_pass.is_some() || self.selector.is_some() || self.nodes.iter().any(drafts) {
            let cause = "a draft network (an MTP head, DFlash or an assistant) on several ranks; use --no-drafts";
            return Err(Error::Unsupported(cause.to_owned()));
        }
        let scarcest = self.nodes.iter().filter_map(|node| self.indivisible_parts(node)).min();
        if let Some((most, parts)) = scarcest.filter(|&(most, _)| most < ranks) {
            let counts = if most == 1 { "only 1".to_owned() } else { format!("1 to {most}") };
            return Err(Error::Unsupported(format!(
                "{ranks} ranks for this model, which takes {counts}: each needs one of a layer's {parts}"
            )));
        }
        let (splitting, whole) = (Splitting { program: self, ranks, tile }, Arc::new(self.clone()));
        let placements = splitting.placements();
        (0..ranks).map(|rank| write_share(splitting, &placements, &whole, rank)).collect()
    }

    /// How many parts a node has that no rank may divide, and their name.
    fn indivisible_parts(&self, node: &Node) -> Option<(usize, &'static str)> {
        if let Op::Experts(experts) = &node.op {
            return Some((experts.up.len(), "experts"));
        }
        let name = if matches!(node.op, Op::Attend(_)) { "attention heads" } else { "recurrent heads" };
        Heads::of(self, node).map(|heads| (heads.outputs, name))
    }
}
