//! Reads files, folders and standard input.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use verbatim_checkpoint::decode_text;

use super::claim::{Entry, Place};
use super::parse::parse;

/// In a folder, a file with one of these extensions is read, and so is any other with one of [`STARTS`].
const EXTENSIONS: [&str; 4] = ["json", "jsonl", "ndjson", "sse"];
/// How JSON and streams begin, with white space left out.
const STARTS: [&str; 4] = ["{\"", "[{\"", "data:", "event:"];
/// How much of a file is looked at for those.
const START_BYTES: u64 = 64;

/// Reads a file, all under a folder, or for `-` standard input. There is always at least one entry.
pub fn read(path: &Path) -> Vec<Entry> {
    let name = path.display().to_string();
    let entries =
        if path != "-" && path.is_dir() { read_folder(path) } else { read_text(path).map(|text| parse(&name, &text)) };
    let problem = match entries {
        Ok(entries) if !entries.is_empty() => return entries,
        Ok(_) => "there is no receipt in it".to_owned(),
        Err(cause) => format!("it cannot be read: {cause:#}"),
    };
    vec![Entry::Unreadable(Place { path: name, line: None, custom_id: None }, problem)]
}

fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    if path == "-" {
        io::stdin().read_to_end(&mut bytes)?;
    } else {
        bytes = fs::read(path)?;
    }
    Ok(decode_text(&bytes).context("it is not UTF-8 text")?.into_owned())
}

fn read_folder(folder: &Path) -> Result<Vec<Entry>> {
    let mut paths = Vec::new();
    list(folder, &mut paths)?;
    paths.sort();
    Ok(paths.iter().flat_map(|path| read(path)).collect())
}

/// Hidden files, and links to folders, are passed over.
fn list(folder: &Path, paths: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let path = entry.path();
        if entry.file_name().as_encoded_bytes().starts_with(b".") {
            continue;
        }
        if entry.file_type()?.is_dir() {
            list(&path, paths)?;
        } else if !path.is_dir() && may_hold_receipts(&path) {
            paths.push(path);
        }
    }
    Ok(())
}

fn may_hold_receipts(path: &Path) -> bool {
    if path.extension().is_some_and(|extension| EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))) {
        return true;
    }
    let mut start = Vec::new();
    if !path.is_file() || fs::File::open(path).and_then(|file| file.take(START_BYTES).read_to_end(&mut start)).is_err()
    {
        return false;
    }
    // This also drops a byte-order mark, and the zeros of UTF-16.
    start.retain(u8::is_ascii_graphic);
    STARTS.iter().any(|known| start.starts_with(known.as_bytes()))
}
