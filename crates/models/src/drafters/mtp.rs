//! Multi-token-prediction heads. One more decoder layer reads a token beside the hidden state that predicted it, and
//! predicts the token after. Its own hidden state then stands in for the target's.

use verbatim_checkpoint::Result;
use verbatim_program::{DraftPass, DraftStyle, Sight, Value};

use super::Target;
use crate::blocks::{Attention, Net};

/// The module that holds a checkpoint's head.
pub(crate) const ROOT: &str = "mtp";

/// No hidden state predicted the token at position 0.
const SIGHT: Sight = Sight { first: 1, ..Sight::CAUSAL };

/// A family's names for the modules that every head has.
pub(crate) struct Layout {
    pub embedding_norm: &'static str,
    pub hidden_norm: &'static str,
    pub projection: &'static str,
    pub attention_norm: &'static str,
    pub attention: &'static str,
    pub final_norm: &'static str,
}

impl Layout {
    /// `layer` is the family's decoder layer, which starts with the attention that it is given.
    pub fn build(
        &self,
        net: &mut Net,
        target: &Target,
        attention: Attention,
        layer: impl FnOnce(&mut Net, &Attention, Value) -> Result<Value>,
    ) -> Result<DraftPass> {
        let (ends, width) = (target.ends, target.width());
        let projection = net.joining(self.projection, [width; 2], 2)?;
        let input = |net: &mut Net, embedded: Value, hidden: Value| -> Result<Value> {
            let parts = [net.norm(self.embedding_norm, embedded)?, net.norm(self.hidden_norm, hidden)?];
            Ok(net.join(&projection, &parts))
        };

        // A convolution whose only tap is the older one delays the rows by one.
        let previous = net.ops.conv(ends.hidden, 2, [1.0, 0.0].repeat(width).into(), None);
        let h = input(net, ends.embedding.rows, previous)?;
        let x = net.norm(self.attention_norm, h)?;
        let attention = attention.store(net, self.attention, x, SIGHT)?;
        net.ops.carry(ends.hidden);

        target.pass(net, DraftStyle::Chain { advances: true }, |net| {
            let (embedded, hidden) = (net.look_up(&ends.embedding.table, ends.embedding.scale), net.ops.carried(width));
            let h = input(net, embedded, hidden)?;
            let h = layer(net, &attention, h)?;
            let h = net.norm(self.final_norm, h)?;
            net.ops.carry(h);
            Ok((net.score(h, &ends.head)?, None))
        })
    }
}
