//! A model's input, and the identity that decides who may share the state computed for it.

use std::fmt;
use std::sync::Arc;

use crate::picture::{PromptPicture, has_more_of_its_picture};

/// A request's input. Cloning it does not copy the tokens.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Prompt {
    pub tokens: Arc<[u32]>,
    /// In the order of their positions.
    pub pictures: Arc<[PromptPicture]>,
    pub identity: Identity,
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens: tokens.into(), pictures: Arc::default(), identity: Identity::default() }
    }
}

/// A prompt as caches know it, in memory and on disk. A picture's rows have keys in place of their tokens.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CacheKey {
    pub tokens: Arc<[u32]>,
    pub identity: Identity,
}

impl CacheKey {
    pub fn as_prefix(&self) -> Prefix<'_> {
        Prefix { tokens: &self.tokens, identity: self.identity }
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

/// The start of a [`CacheKey`], or of one and its reply, borrowed. It is what the prompt cache is asked about.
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

    /// `length`, or if that divides a picture, the picture's start. Only all of its keys tell a picture from others.
    pub fn outside_pictures(self, length: usize) -> usize {
        self.tokens[..length].iter().rposition(|&key| !has_more_of_its_picture(key)).map_or(0, |last| last + 1)
    }

    /// How many leading tokens the two have in common. Different identities have none.
    pub fn shared_with(self, other: Prefix) -> usize {
        if self.identity == other.identity { common_length(self.tokens, other.tokens) } else { 0 }
    }

    pub fn to_key(self) -> CacheKey {
        CacheKey { tokens: self.tokens.into(), identity: self.identity }
    }
}

/// The length of the longest common prefix.
pub fn common_length(left: &[u32], right: &[u32]) -> usize {
    left.iter().zip(right).take_while(|(left, right)| left == right).count()
}
