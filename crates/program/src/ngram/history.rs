//! The last few tokens of the stream in one slot. They are rolled back as its folded state is.

use crate::Segment;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct History {
    /// The oldest first.
    tokens: Vec<u32>,
    /// How many of the last of those may be taken back.
    tentative: usize,
}

impl History {
    /// Takes in a segment and its `tokens`, and returns those after up to `remembered` earlier ones.
    pub fn advance(&mut self, segment: &Segment, tokens: &[u32], remembered: usize) -> Vec<u32> {
        let forgotten = self.tentative.saturating_sub(segment.folded.map_or(0, |folded| folded.kept));
        let end = self.tokens.len() - forgotten;
        // A slot may hold anything before position 0.
        let first = end.saturating_sub(remembered.min(segment.start));
        let known = [&self.tokens[first..end], tokens].concat();
        self.tokens = known[known.len().saturating_sub(remembered + segment.tentative)..].to_vec();
        self.tentative = segment.tentative;
        known
    }

    /// The length of [`to_bytes`](Self::to_bytes).
    pub fn saved_bytes(capacity: usize) -> usize {
        (2 + capacity) * size_of::<u32>()
    }

    /// Little-endian words: the count of tokens, how many are tentative, and room for `capacity` tokens.
    pub fn to_bytes(&self, capacity: usize) -> Vec<u8> {
        let counts = [self.tokens.len() as u32, self.tentative as u32];
        let mut bytes: Vec<u8> = counts.iter().chain(&self.tokens).flat_map(|word| word.to_le_bytes()).collect();
        bytes.resize(Self::saved_bytes(capacity), 0);
        bytes
    }

    /// `None` if the counts do not fit.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let words: Vec<u32> = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        let (&[count, tentative], room) = words.split_first_chunk()?;
        let tokens = room.get(..count as usize)?.to_vec();
        (tentative <= count).then_some(Self { tokens, tentative: tentative as usize })
    }
}
