//! A model's input, and the identity that decides who may share the state computed for it.

use std::fmt;
use std::sync::Arc;

/// A request's input. Cloning it does not copy the tokens.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Prompt {
    pub tokens: Arc<[u32]>,
    pub identity: Identity,
}

impl Prompt {
    pub(crate) fn as_prefix(&self) -> Prefix<'_> {
        Prefix { tokens: &self.tokens, identity: self.identity }
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens: tokens.into(), identity: Identity::default() }
    }
}

/// A hash of everything besides its tokens that sets a prompt apart.
///
/// Prompts share cached state, in memory and on disk, only if their identities are equal. So a caller learns nothing
/// about the prompts of another identity, from `cached_tokens` or from the time that a prompt takes.
///
/// ```
/// use verbatim_engine::Identity;
///
/// let customer = Identity::default().within("api key", b"sk-1");
/// assert_ne!(customer.within("cache salt", b"tenant 7"), customer);
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Identity(pub(crate) [u8; Self::BYTES]);

impl Identity {
    pub(crate) const BYTES: usize = blake3::OUT_LEN;

    /// A narrower identity: that of the prompts which have this one, and also this `value` for `kind`.
    #[must_use]
    pub fn within(self, kind: &str, value: &[u8]) -> Self {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        // The length keeps the end of the kind from passing for the start of the value.
        hasher.update(&(kind.len() as u64).to_le_bytes()).update(kind.as_bytes()).update(value);
        Self(hasher.finalize().into())
    }
}

/// Shows none of the hash, against which guesses at an API key could be tested.
impl fmt::Debug for Identity {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("Identity(..)")
    }
}

/// The first tokens of a prompt, or of a prompt and its reply, borrowed. It is what the prompt cache is asked about.
#[derive(Debug, Clone, Copy)]
pub struct Prefix<'a> {
    pub tokens: &'a [u32],
    pub identity: Identity,
}

impl Prefix<'_> {
    pub fn len(self) -> usize {
        self.tokens.len()
    }

    pub fn first(self, length: usize) -> Self {
        Self { tokens: &self.tokens[..length], ..self }
    }

    /// How many leading tokens the two have in common. Different identities have none.
    pub fn shared_with(self, other: Prefix) -> usize {
        if self.identity == other.identity { common_length(self.tokens, other.tokens) } else { 0 }
    }

    pub fn to_prompt(self) -> Prompt {
        Prompt { tokens: self.tokens.into(), identity: self.identity }
    }
}

/// The length of the longest common prefix.
pub fn common_length(left: &[u32], right: &[u32]) -> usize {
    left.iter().zip(right).take_while(|(left, right)| left == right).count()
}
