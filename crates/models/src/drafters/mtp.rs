//! Multi-token-prediction heads. One more decoder layer reads a token beside the hidden state that predicted it, and
//! predicts the token after. Its own hidden state then stands in for the target's.

use verbatim_checkpoint::{Config, Result};
use verbatim_program::{DraftPass, DraftStyle, Sight, Value};

use super::Target;
use crate::blocks::{Attention, Net};

/// No hidden state predicted the token at position 0.
pub(crate) const HIDDEN_KEYS: usize = 1;

/// The module that holds the head in most checkpoints.
pub(crate) fn usual_root(_: &Config) -> Result<String> {
    Ok("mtp".to_owned())
}

/// Makes the input of a head's layer from a token's embedding and the hidden state before it.
pub(crate) trait Entry: Fn(&mut Net, Value, Value) -> Result<Value> {}

impl<F: Fn(&mut Net, Value, Value) -> Result<Value>> Entry for F {}

/// What a step of a head ends in.
pub(crate) struct Ending {
    /// The hidden state of the next step.
    pub carried: Value,
    /// The input of the target's output matrix.
    pub scored: Value,
}

/// The usual entry: the `projection` of the embedding and the hidden state side by side, each after its norm.
pub(crate) fn joined(
    net: &mut Net,
    target: &Target,
    norms: [String; 2],
    projection: &str,
) -> Result<impl Entry + use<>> {
    let projection = net.joining(projection, [target.width(); 2], 2)?;
    Ok(move |net: &mut Net, embedded: Value, hidden: Value| {
        let parts = [net.norm(&norms[0], embedded)?, net.norm(&norms[1], hidden)?];
        Ok(net.join(&projection, &parts))
    })
}

/// The head's input at each row that the target runs, given the target's `hidden` state.
///
/// The family then fills the head's caches from that. It may build the whole of the attention to do so, since ops that feed
/// no state are dropped.
pub(crate) fn context(net: &mut Net, target: &Target, hidden: Value, enter: impl Entry) -> Result<Value> {
    // A convolution whose only tap is the older one delays the rows by one.
    let previous = net.ops.conv(hidden, 2, [1.0, 0.0].repeat(net.ops.width(hidden)).into(), None);
    enter(net, target.ends.embedding.rows, previous)
}

/// Carries the target's `hidden` state to the head, and builds the pass that takes each step's input through `layer`.
pub(crate) fn pass(
    net: &mut Net,
    target: &Target,
    hidden: Value,
    enter: impl Entry,
    layer: impl FnOnce(&mut Net, Value) -> Result<Ending>,
) -> Result<DraftPass> {
    let (ends, width) = (target.ends, net.ops.width(hidden));
    net.ops.carry(hidden);
    target.pass(net, DraftStyle::Chain { advances: true }, |net| {
        let (embedded, hidden) = (net.look_up(&ends.embedding.table, ends.embedding.scale), net.ops.carried(width));
        let h = enter(net, embedded, hidden)?;
        let Ending { carried, scored } = layer(net, h)?;
        net.ops.carry(carried);
        Ok((net.score(scored, &ends.head)?, None))
    })
}

/// A family's names for the modules of a head with the usual entry and plain attention.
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
        let enter = joined(net, target, [self.embedding_norm, self.hidden_norm].map(str::to_owned), self.projection)?;
        let h = context(net, target, target.hidden(), &enter)?;
        let x = net.norm(self.attention_norm, h)?;
        let attention = attention.store(net, self.attention, x, Sight { first: HIDDEN_KEYS, ..Sight::CAUSAL })?;
        pass(net, target, target.hidden(), &enter, |net, h| {
            let h = layer(net, &attention, h)?;
            let h = net.norm(self.final_norm, h)?;
            Ok(Ending { carried: h, scored: h })
        })
    }
}
