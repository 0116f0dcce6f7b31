//! The names and the contents of the cache's files. Numbers are little-endian.
//!
//! A file is [`MAGIC`], the version in 4 bytes, the BLAKE3 hash of its name and its payload, and the payload. That of a
//! `.state` file is one page or slot, as the back end saved it. That of an `.entry` file is a [`SavedEntry`].

use std::fmt;

use blake3::Hasher;
use verbatim_program::STATE_LAYOUT;

use crate::picture::{TELLING_KEYS, has_more_of_its_picture};
use crate::prompt::{CacheKey, Identity};
use crate::store::{EntryLabel, UnitLabel};

const MAGIC: &[u8] = b"verbatim prompt cache\n";
const VERSION: u32 = 2;
pub const HEADER_BYTES: usize = MAGIC.len() + size_of::<u32>() + blake3::OUT_LEN;
const CUT_SHORT: &str = "it is cut short";

/// A hash of all that fixes the meaning and the layout of saved state. Files of another owner are never read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Owner(u128);

impl Owner {
    pub fn new(description: &str) -> Self {
        let versions = [VERSION, STATE_LAYOUT].map(u32::to_le_bytes);
        Self(short_hash(Hasher::new().update(versions.as_flattened()).update(description.as_bytes())))
    }
}

/// The name of a file. A row's bits depend only on the tokens up to it, so those tokens and their identity name a
/// `.state` file, and entries share the files of a common prefix.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileName {
    pub owner: Owner,
    pub is_entry: bool,
    hash: u128,
}

impl FileName {
    /// `None` for any file that is not the cache's.
    pub fn parse(text: &str) -> Option<Self> {
        let (stem, extension) = text.split_once('.')?;
        let (owner, hash) = stem.split_once('-')?;
        let name = Self {
            owner: Owner(u128::from_str_radix(owner, 16).ok()?),
            is_entry: extension == "entry",
            hash: u128::from_str_radix(hash, 16).ok()?,
        };
        (name.to_string() == text).then_some(name)
    }

    fn checksum(self, payload: &[u8]) -> blake3::Hash {
        Hasher::new().update(self.to_string().as_bytes()).update(payload).finalize()
    }

    /// What stands before `payload` in the file of this name.
    pub fn header(self, payload: &[u8]) -> Vec<u8> {
        [MAGIC, &VERSION.to_le_bytes(), self.checksum(payload).as_bytes()].concat()
    }

    /// The payload of the file of this name, if its header is right.
    pub fn payload(self, file: &[u8]) -> Result<&[u8], String> {
        let (checksum, payload) = split_header(file)?;
        if self.checksum(payload) == checksum { Ok(payload) } else { Err("its checksum is wrong".to_owned()) }
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:032x}-{:032x}.{}", self.owner.0, self.hash, if self.is_entry { "entry" } else { "state" })
    }
}

/// An entry of the prompt cache. It is stored as the stamp in 8 bytes, the identity in 32, and then the model, the
/// number of journaled rows and each token in 4.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SavedEntry {
    /// Larger for an entry that was used later.
    pub stamp: u64,
    /// 0 is the target, and 1 the drafter.
    pub model: usize,
    pub label: EntryLabel,
}

impl SavedEntry {
    pub fn parse(mut payload: &[u8]) -> Result<Self, String> {
        let stamp = u64::from_le_bytes(take(&mut payload)?);
        let identity = Identity(take(&mut payload)?);
        let model = u32::from_le_bytes(take(&mut payload)?) as usize;
        let journaled = u32::from_le_bytes(take(&mut payload)?) as usize;
        let (tokens, left_over) = payload.as_chunks();
        if !left_over.is_empty() || tokens.len() < journaled.max(1) {
            return Err(CUT_SHORT.to_owned());
        }
        let tokens = tokens.iter().map(|&token| u32::from_le_bytes(token)).collect();
        Ok(Self { stamp, model, label: EntryLabel { prompt: CacheKey { tokens, identity }, journaled } })
    }

    pub fn payload(&self) -> Vec<u8> {
        let EntryLabel { prompt, journaled } = &self.label;
        let counts = [self.model as u32, *journaled as u32];
        [&self.stamp.to_le_bytes()[..], &prompt.identity.0, &to_bytes(&counts), &to_bytes(&prompt.tokens)].concat()
    }

    pub fn file_bytes(&self) -> usize {
        HEADER_BYTES + size_of::<u64>() + Identity::BYTES + size_of::<u32>() * (2 + self.label.prompt.tokens.len())
    }

    /// The name of its own file.
    pub fn name(&self, owner: Owner) -> FileName {
        let mut hasher = self.hasher();
        hasher.update(&to_bytes(&self.label.prompt.tokens));
        hasher.update(&to_bytes(&[self.model as u32, self.label.journaled as u32]));
        FileName { owner, is_entry: true, hash: short_hash(&hasher) }
    }

    /// The names of the files of its units.
    pub fn unit_names(&self, owner: Owner, units: &[UnitLabel]) -> Vec<FileName> {
        // A group's pages cover ever more tokens, so each name goes on from the hash of the one before.
        let mut prefix_hasher = self.hasher();
        let mut hashed_tokens = 0;
        let mut names = Vec::with_capacity(units.len());
        for unit in units {
            if unit.tokens < hashed_tokens {
                prefix_hasher = self.hasher();
                hashed_tokens = 0;
            }
            prefix_hasher.update(&to_bytes(&self.label.prompt.tokens[hashed_tokens..unit.tokens]));
            hashed_tokens = unit.tokens;
            let mut hasher = prefix_hasher.clone();
            // A unit that ends just inside a picture has too few of its keys to tell it from others.
            let from_last = self.label.prompt.tokens[unit.tokens - 1..].windows(2).take(TELLING_KEYS);
            let rest: Vec<u32> =
                from_last.take_while(|keys| has_more_of_its_picture(keys[0])).map(|keys| keys[1]).collect();
            hasher.update(&to_bytes(&rest));
            hasher.update(&to_bytes(&[self.model as u32, unit.pool as u32, unit.journaled as u32]));
            names.push(FileName { owner, is_entry: false, hash: short_hash(&hasher) });
        }
        names
    }

    /// Keyed by the identity, so that no two identities share a file.
    fn hasher(&self) -> Hasher {
        Hasher::new_keyed(&self.label.prompt.identity.0)
    }
}

fn to_bytes(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn short_hash(hasher: &Hasher) -> u128 {
    let mut bytes = [0; size_of::<u128>()];
    hasher.finalize_xof().fill(&mut bytes);
    u128::from_le_bytes(bytes)
}

/// Splits the first `N` bytes off `bytes`.
fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], String> {
    let (taken, rest) = bytes.split_first_chunk().ok_or(CUT_SHORT)?;
    *bytes = rest;
    Ok(*taken)
}

/// The checksum and the payload of a file of this version.
fn split_header(file: &[u8]) -> Result<([u8; blake3::OUT_LEN], &[u8]), String> {
    let mut rest = file.strip_prefix(MAGIC).ok_or("it is not a prompt cache file")?;
    match u32::from_le_bytes(take(&mut rest)?) {
        VERSION => Ok((take(&mut rest)?, rest)),
        version => Err(format!("it has version {version}, not {VERSION}")),
    }
}

/// Parses an entry file of the disk cache, whatever its checksum. It is for fuzzing.
#[cfg(any(test, feature = "fuzzing"))]
pub fn check_cache_file(file: &[u8]) -> Result<(), String> {
    let (_checksum, payload) = split_header(file)?;
    SavedEntry::parse(payload).map(drop)
}

#[cfg(test)]
mod tests {
    use super::{CacheKey, EntryLabel, FileName, Identity, Owner, SavedEntry, check_cache_file};
    use crate::random::tokens;

    #[test]
    fn a_file_with_any_byte_changed_or_missing_is_refused() {
        let prompt = CacheKey { tokens: tokens(1, 9, 1000).into(), identity: Identity::default().within("key", b"a") };
        let entry = SavedEntry { stamp: 5, model: 1, label: EntryLabel { prompt, journaled: 2 } };
        let name = entry.name(Owner::new("weights"));
        let file = [name.header(&entry.payload()), entry.payload()].concat();
        assert_eq!((FileName::parse(&name.to_string()), file.len()), (Some(name), entry.file_bytes()));
        assert_eq!(name.payload(&file).and_then(SavedEntry::parse).as_ref(), Ok(&entry));
        assert!(entry.name(Owner::new("other weights")).payload(&file).is_err());
        for at in 0..file.len() {
            let mut changed = file.clone();
            changed[at] ^= 0x80;
            assert!(name.payload(&changed).is_err() && name.payload(&file[..at]).is_err());
            assert_eq!(check_cache_file(&file[..at]).is_ok(), at + 7 * 4 >= file.len() && (file.len() - at) % 4 == 0);
        }
    }
}
