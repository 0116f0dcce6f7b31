//! Brings one file into the cache. It gets its name there only once its hash is right, so a download that is cut off
//! at any point leaves nothing but a partial file, which the next one continues.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::thread;

use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::Download;
use super::cache::{Repository, create_parent};
use super::client::{ATTEMPTS, Client, Description, FIRST_PAUSE, Failure, Result};
use crate::error::At;

/// The hub serves a larger file only through Xet, its own protocol.
const MAX_HTTP_BYTES: u64 = 50_000_000_000;
const BUFFER_BYTES: usize = 1 << 18;

pub(super) struct Transfer<'a> {
    pub client: &'a Client<'a>,
    pub repository: &'a Repository,
    pub commit: &'a str,
    /// Whether files that are already in the snapshot are checked too.
    pub verify: bool,
    pub progress: &'a mut dyn FnMut(Download),
}

impl Transfer<'_> {
    /// Fetches all the files `needed`, unless it is clear beforehand that one cannot be had.
    pub fn fetch_weights(&mut self, needed: &[String], offered: &[String]) -> Result<()> {
        if let Some(name) = needed.iter().find(|name| !offered.contains(name)) {
            return Err(Failure::Refused(format!("the repository lacks {name}, which holds some of the weights")));
        }
        needed.iter().try_for_each(|name| self.check_size(name))?;
        needed.iter().try_for_each(|name| self.fetch(name))
    }

    fn check_size(&self, name: &str) -> Result<()> {
        if self.repository.snapshot(self.commit).join(name).is_file() {
            return Ok(());
        }
        match self.client.describe(self.commit, name) {
            Ok(Description { hash, size }) if size > MAX_HTTP_BYTES && !self.repository.blob(&hash).is_file() => {
                let (gigabytes, id) = (size as f64 / 1e9, &self.repository.id);
                Err(Failure::Refused(format!(
                    "{name} has {gigabytes:.1} GB, and the hub serves a file over 50 GB only through Xet: \
                     run `hf download {id}`, which fills the same cache"
                )))
            }
            // The download will meet any failure again, and knows when to try once more.
            Ok(_) | Err(_) => Ok(()),
        }
    }

    /// Each part of the path `name` is a plain name.
    pub fn fetch(&mut self, name: &str) -> Result<()> {
        let path = self.repository.snapshot(self.commit).join(name);
        if path.is_file() && !self.verify {
            return Ok(());
        }
        let (mut failures, mut furthest) = (0, 0);
        loop {
            let mut reached = 0;
            match self.attempt(name, &path, &mut reached) {
                Err(Failure::Unreachable(_)) if reached > furthest => (failures, furthest) = (0, reached),
                Err(Failure::Unreachable(_)) if failures + 1 < ATTEMPTS => {
                    thread::sleep(FIRST_PAUSE * (1 << failures));
                    failures += 1;
                }
                outcome => return outcome,
            }
        }
    }

    fn attempt(&mut self, name: &str, path: &Path, reached: &mut u64) -> Result<()> {
        let wanted = self.client.describe(self.commit, name)?;
        if path.is_file() && self.check(name, &wanted, path)?.is_complete() {
            return Ok(());
        }
        let _lock = self.repository.lock(&wanted.hash);
        let blob = self.repository.blob(&wanted.hash);
        let is_new = !(blob.is_file() && self.check(name, &wanted, &blob)?.is_complete());
        if is_new {
            create_parent(&blob)?;
            let partial = blob.with_extension("incomplete");
            let mut checksum = self.check(name, &wanted, &partial)?;
            let resumed = checksum.bytes > 0;
            let outcome = self.download(name, &partial, &mut checksum);
            *reached = checksum.bytes;
            outcome?;
            if !checksum.is_complete() {
                fs::remove_file(&partial).at(&partial)?;
                // If an earlier part was at fault, a fresh start will mend it.
                let failure = if resumed { Failure::Unreachable } else { Failure::Refused };
                return Err(failure(format!("{name} does not have the hash that the hub gave, and was discarded")));
            }
            match fs::rename(&partial, &blob) {
                // With no lock, another download may have finished first.
                Err(_) if !partial.exists() && self.check(name, &wanted, &blob)?.is_complete() => {}
                outcome => outcome.at(&blob)?,
            }
        }
        Ok(self.repository.link(self.commit, name, &wanted.hash, is_new)?)
    }

    /// Hashes whatever is at `path`, which may be nothing.
    fn check<'d>(&mut self, name: &str, wanted: &'d Description, path: &Path) -> Result<Checksum<'d>> {
        let mut checksum = Checksum::new(wanted);
        match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            file => self.pump(name, false, file.at(path)?, &mut checksum, |_| Ok(()))?.at(path)?,
        }
        Ok(checksum)
    }

    /// Adds the rest of the file to `partial`, whose bytes so far `checksum` has seen.
    fn download(&mut self, name: &str, partial: &Path, checksum: &mut Checksum) -> Result<()> {
        // Bytes go to their own places, so two downloads on a file system without locks write the same file.
        let mut file = File::options().create(true).write(true).truncate(false).open(partial).at(partial)?;
        let size = checksum.wanted.size;
        if checksum.bytes < size {
            let (start, body) = self.client.read(self.commit, name, checksum.bytes)?;
            if start == 0 {
                *checksum = Checksum::new(checksum.wanted);
            }
            file.seek(SeekFrom::Start(start)).at(partial)?;
            let write = |bytes: &[u8]| Ok(file.write_all(bytes).at(partial)?);
            let ending = self.pump(name, true, body.take(size - start), checksum, write)?;
            if checksum.bytes < size {
                let cause = ending.err().map_or("the connection closed".to_owned(), |cause| cause.to_string());
                return Err(Failure::Unreachable(format!("{name} stopped short: {cause}; run again to resume")));
            }
        }
        Ok(file.sync_all().at(partial)?)
    }

    /// Passes `source` through `checksum` to `sink`. The outer error is the sink's, and the inner one the source's.
    fn pump(
        &mut self,
        name: &str,
        is_fetched: bool,
        mut source: impl Read,
        checksum: &mut Checksum,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<io::Result<()>> {
        let (mut buffer, total) = (vec![0; BUFFER_BYTES], checksum.wanted.size);
        loop {
            let bytes = match source.read(&mut buffer) {
                Ok(0) => return Ok(Ok(())),
                Ok(count) => &buffer[..count],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Ok(Err(error)),
            };
            sink(bytes)?;
            checksum.update(bytes);
            (self.progress)(Download { file: name, done: checksum.bytes.min(total), total, is_fetched });
        }
    }
}

struct Checksum<'d> {
    wanted: &'d Description,
    bytes: u64,
    hasher: Hasher,
}

enum Hasher {
    Sha256(Sha256),
    Git(Sha1),
}

impl<'d> Checksum<'d> {
    fn new(wanted: &'d Description) -> Self {
        let hasher = match wanted.hash.len() {
            64 => Hasher::Sha256(Sha256::new()),
            _ => Hasher::Git(Sha1::new_with_prefix(format!("blob {}\0", wanted.size))),
        };
        Self { wanted, bytes: 0, hasher }
    }

    fn update(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        match &mut self.hasher {
            Hasher::Sha256(hasher) => hasher.update(bytes),
            Hasher::Git(hasher) => hasher.update(bytes),
        }
    }

    fn is_complete(&self) -> bool {
        let hash = match &self.hasher {
            Hasher::Sha256(hasher) => hasher.clone().finalize().to_vec(),
            Hasher::Git(hasher) => hasher.clone().finalize().to_vec(),
        };
        const_hex::encode(hash) == self.wanted.hash
    }
}
