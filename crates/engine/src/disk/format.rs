//! The names and the contents of the cache's files. Numbers are little-endian.
//!
//! A file is [`MAGIC`], the version in 4 bytes, the BLAKE3 hash of its name and its payload, and the payload. That of a
//! `.state` file is one page or slot, as the back end saved it. That of an `.entry` file is an [`Entry`].

use std::fmt;

use blake3::Hasher;

use crate::store::{Image, Part};

const MAGIC: &[u8] = b"verbatim prompt cache\n";
const VERSION: u32 = 1;
pub const HEADER_BYTES: usize = MAGIC.len() + size_of::<u32>() + blake3::OUT_LEN;

/// A hash of all that fixes the meaning and the layout of saved state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Owner(u128);

impl Owner {
    pub fn new(description: &str) -> Self {
        Self(short(Hasher::new().update(&VERSION.to_le_bytes()).update(description.as_bytes())))
    }
}

/// A row's bits depend only on the tokens up to it, so those name a file, and entries share the files of a prefix.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Name {
    pub owner: Owner,
    pub is_entry: bool,
    hash: u128,
}

impl Name {
    /// `None` for any file that is not the cache's.
    pub fn parse(text: &str) -> Option<Self> {
        let (stem, extension) = text.split_once('.')?;
        let (owner, hash) = stem.split_once('-')?;
        let [owner, hash] = [owner, hash].map(|digits| u128::from_str_radix(digits, 16).ok());
        Some(Self { owner: Owner(owner?), is_entry: extension == "entry", hash: hash? })
            .filter(|name| name.to_string() == text)
    }

    fn checksum(self, payload: &[u8]) -> blake3::Hash {
        Hasher::new().update(self.to_string().as_bytes()).update(payload).finalize()
    }

    pub fn header(self, payload: &[u8]) -> Vec<u8> {
        [MAGIC, &VERSION.to_le_bytes(), self.checksum(payload).as_bytes()].concat()
    }

    pub fn payload(self, file: &[u8]) -> Result<&[u8], String> {
        let (checksum, payload) = split(file)?;
        if self.checksum(payload) == checksum { Ok(payload) } else { Err("its checksum is wrong".to_owned()) }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:032x}-{:032x}.{}", self.owner.0, self.hash, if self.is_entry { "entry" } else { "state" })
    }
}

/// Stored as the stamp in 8 bytes, and then the model, the kept rows and each token in 4.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// Larger for an entry that was used later.
    pub stamp: u64,
    /// 0 is the target, and 1 the drafter.
    pub model: usize,
    pub image: Image,
}

impl Entry {
    pub fn parse(mut payload: &[u8]) -> Result<Self, String> {
        let stamp = u64::from_le_bytes(take(&mut payload)?);
        let model = u32::from_le_bytes(take(&mut payload)?) as usize;
        let kept = u32::from_le_bytes(take(&mut payload)?) as usize;
        match payload.as_chunks() {
            (tokens, []) if tokens.len() >= kept.max(1) => {
                let tokens = tokens.iter().map(|&token| u32::from_le_bytes(token)).collect();
                Ok(Self { stamp, model, image: Image { tokens, kept } })
            }
            _ => Err(CUT_SHORT.to_owned()),
        }
    }

    pub fn payload(&self) -> Vec<u8> {
        let words = [self.model as u32, self.image.kept as u32].into_iter().chain(self.image.tokens.iter().copied());
        self.stamp.to_le_bytes().into_iter().chain(words.flat_map(u32::to_le_bytes)).collect()
    }

    pub fn file_bytes(&self) -> usize {
        HEADER_BYTES + size_of::<u64>() + size_of::<u32>() * (2 + self.image.tokens.len())
    }

    /// The names of the files of these parts, and then its own.
    pub fn names(&self, owner: Owner, parts: &[Part]) -> Vec<Name> {
        let tokens: Vec<_> = self.image.tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
        let (mut prefix, mut hashed) = (Hasher::new(), 0);
        let own = Part { pool: usize::MAX, tokens: self.image.tokens.len(), kept: self.image.kept, bytes: 0 };
        let name = |part: &Part| {
            let end = size_of::<u32>() * part.tokens;
            if end < hashed {
                (prefix, hashed) = (Hasher::new(), 0);
            }
            prefix.update(&tokens[std::mem::replace(&mut hashed, end)..end]);
            let place = [self.model, part.pool, part.kept].map(|number| (number as u32).to_le_bytes());
            Name { owner, is_entry: part.pool == own.pool, hash: short(prefix.clone().update(place.as_flattened())) }
        };
        parts.iter().chain([&own]).map(name).collect()
    }
}

const CUT_SHORT: &str = "it is cut short";

fn short(hasher: &Hasher) -> u128 {
    let mut bytes = [0; size_of::<u128>()];
    hasher.finalize_xof().fill(&mut bytes);
    u128::from_le_bytes(bytes)
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], String> {
    let (taken, rest) = bytes.split_first_chunk().ok_or(CUT_SHORT)?;
    *bytes = rest;
    Ok(*taken)
}

fn split(file: &[u8]) -> Result<([u8; blake3::OUT_LEN], &[u8]), String> {
    let mut rest = file.strip_prefix(MAGIC).ok_or("it is not a prompt cache file")?;
    match u32::from_le_bytes(take(&mut rest)?) {
        VERSION => Ok((take(&mut rest)?, rest)),
        version => Err(format!("it has version {version}, not {VERSION}")),
    }
}

/// Parses an entry file of the disk cache, whatever its checksum. It is for fuzzing.
pub fn check_cache_file(file: &[u8]) -> Result<(), String> {
    Entry::parse(split(file)?.1).map(drop)
}

#[cfg(test)]
mod tests {
    use super::{Entry, Image, Name, Owner, check_cache_file};
    use crate::random::tokens;

    #[test]
    fn a_file_with_any_byte_changed_or_missing_is_refused() {
        let entry = Entry { stamp: 5, model: 1, image: Image { tokens: tokens(1, 9, 1000).into(), kept: 2 } };
        let name = entry.names(Owner::new("weights"), &[])[0];
        let file = [name.header(&entry.payload()), entry.payload()].concat();
        assert_eq!((Name::parse(&name.to_string()), file.len()), (Some(name), entry.file_bytes()));
        assert_eq!(name.payload(&file).and_then(Entry::parse).as_ref(), Ok(&entry));
        assert!(entry.names(Owner::new("other weights"), &[])[0].payload(&file).is_err());
        for at in 0..file.len() {
            let mut changed = file.clone();
            changed[at] ^= 0x80;
            assert!(name.payload(&changed).is_err() && name.payload(&file[..at]).is_err());
            assert_eq!(check_cache_file(&file[..at]).is_ok(), at + 7 * 4 >= file.len() && (file.len() - at) % 4 == 0);
        }
    }
}
