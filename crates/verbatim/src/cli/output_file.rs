//! A file that a command writes its result to, and that never costs the user another file.

use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::NamedTempFile;
use verbatim_checkpoint::TextFile;

/// A larger file is not read to see what it is.
const MAX_REPLACED_BYTES: u64 = 256 << 20;

/// A kind of JSON file that a command writes.
#[derive(Clone, Copy)]
pub struct Kind {
    /// With its article, as in "a receipt".
    pub name: &'static str,
    /// A field at the top level that every version of the kind has, and no other kind.
    pub telling_field: &'static str,
}

/// A path that was found to be writable, and to hold nothing, or an empty file, or a file of the same kind.
pub struct OutputFile {
    path: PathBuf,
    kind: Kind,
}

impl OutputFile {
    /// Checks the path, and changes nothing. Call it before the work whose result is to be written.
    pub fn claim(path: &Path, kind: Kind) -> Result<Self> {
        let file = Self { path: path.to_owned(), kind };
        if !file.is_stream() {
            file.prepare().with_context(|| file.failure())?;
        }
        Ok(file)
    }

    /// Replaces the file in one step, so that a failure leaves the old one whole.
    pub fn write(&self, text: &str) -> Result<()> {
        let write = || -> Result<()> {
            if self.is_stream() {
                return Ok(File::options().append(true).open(&self.path)?.write_all(text.as_bytes())?);
            }
            let (mut temporary, target) = self.prepare()?;
            temporary.as_file_mut().write_all(text.as_bytes())?;
            temporary.as_file().sync_all()?;
            temporary.persist(target).map_err(|failure| failure.error)?;
            Ok(())
        };
        write().with_context(|| self.failure())
    }

    fn failure(&self) -> String {
        format!("cannot write {}", self.path.display())
    }

    /// Whether it is a pipe, a device or one of this process's descriptors, which are written to and not replaced.
    fn is_stream(&self) -> bool {
        let is_descriptor =
            ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"].iter().any(|place| self.path.starts_with(place));
        is_descriptor || fs::metadata(&self.path).is_ok_and(|file| !file.is_file() && !file.is_dir())
    }

    /// An empty file beside the one to be replaced, and the path of that one, with links followed.
    fn prepare(&self) -> Result<(NamedTempFile, PathBuf)> {
        let (target, permissions) = match fs::canonicalize(&self.path) {
            Ok(target) => (target, Some(self.check_replaceable()?)),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                ensure!(!self.path.is_symlink(), "it is a link to nothing");
                ensure!(!self.path.to_string_lossy().ends_with('/'), "it names a folder");
                (std::path::absolute(&self.path)?, None)
            }
            Err(error) => return Err(error.into()),
        };
        let folder = target.parent().filter(|folder| folder.is_dir()).context("its folder does not exist")?;
        // The umask applies to these, as it does to any new file.
        let temporary = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
        let temporary = temporary.map_err(|error| std::io::Error::from(error.kind()))?;
        if let Some(permissions) = permissions {
            temporary.as_file().set_permissions(permissions)?;
        }
        Ok((temporary, target))
    }

    /// The permissions of the file that is there, if it may be replaced.
    fn check_replaceable(&self) -> Result<Permissions> {
        let existing = File::options().write(true).open(&self.path)?.metadata()?;
        let json = || serde_json::from_str::<Value>(&TextFile::read(&self.path).ok()?.text).ok();
        let is_same_kind = existing.len() <= MAX_REPLACED_BYTES
            && json().is_some_and(|json| json.get(self.kind.telling_field).is_some());
        ensure!(existing.len() == 0 || is_same_kind, "it exists, and is not {}", self.kind.name);
        Ok(existing.permissions())
    }
}
