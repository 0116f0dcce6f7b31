//! Which of a repository's files hold the model's weights.

use std::collections::{BTreeMap, BTreeSet};

use regex_lite::Regex;

use crate::files::is_plain_name;
use crate::{Config, Result};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const SINGLE: &str = "model.safetensors";

#[derive(Debug, Default)]
pub(crate) struct WeightFiles {
    /// The files to read. One of them that is not there is an error.
    pub needed: BTreeSet<String>,
    /// Files that the index lists beside `model.safetensors`, and that are not there. Such a file holds an extra, like
    /// a draft head, that the model can run without.
    pub absent_extras: BTreeSet<String>,
    /// The file that the index gives for each tensor.
    pub homes: BTreeMap<String, String>,
}

impl WeightFiles {
    /// `names` has at least the files at the top level, and `exists` also knows those in folders.
    /// Repositories often hold a second copy, such as `consolidated.safetensors`, which this leaves out.
    pub fn choose(names: &[String], exists: impl Fn(&str) -> bool, index: Option<Config>) -> Result<Self> {
        let has_single = exists(SINGLE);
        let homes = index.as_ref().map(read_homes).transpose()?.unwrap_or_default();
        let listed: BTreeSet<String> = homes.values().cloned().collect();
        // Some converters copy the index of their source, which then does not name their own files.
        let is_current = if has_single { listed.contains(SINGLE) } else { listed.iter().any(|name| exists(name)) };
        if is_current {
            let (needed, absent_extras) = listed.into_iter().partition(|name| !has_single || exists(name));
            return Ok(Self { needed, absent_extras, homes });
        }
        let needed = if has_single { BTreeSet::from([SINGLE.to_owned()]) } else { unlisted(names) };
        Ok(Self { needed, ..Self::default() })
    }
}

fn read_homes(index: &Config) -> Result<BTreeMap<String, String>> {
    const KEY: &str = "weight_map";
    let map = index.section(KEY)?.ok_or_else(|| index.error(KEY, "is missing"))?;
    let home = |(tensor, file): (String, serde_json::Value)| match file.as_str() {
        Some(name) if name.split('/').all(is_plain_name) => Ok((tensor, name.to_owned())),
        _ => Err(index.error(KEY, format!("names {file}, which is not a file in the model's folder"))),
    };
    map.into_entries().into_iter().map(home).collect()
}

/// The weight files among `names`, with those that a name like `model-00001-of-00003.safetensors` says are there too.
fn unlisted(names: &[String]) -> BTreeSet<String> {
    let all = names.iter().filter(|name| name.ends_with(".safetensors") && is_plain_name(name));
    let (usual, others): (BTreeSet<_>, BTreeSet<_>) = all.cloned().partition(|name| name.starts_with("model"));
    let mut files = if usual.is_empty() { others } else { usual };

    let numbered = Regex::new(r"^(.*)-\d{5}-of-(\d{5})\.safetensors$").expect("the pattern is valid");
    let series_of = |name: &String| {
        let parts = numbered.captures(name)?;
        Some((parts[1].to_owned(), parts[2].parse::<u32>().ok()?))
    };
    let series: BTreeSet<(String, u32)> = files.iter().filter_map(series_of).collect();
    for (stem, count) in series {
        let name = |number: u32| format!("{stem}-{number:05}-of-{count:05}.safetensors");
        let first = if files.contains(&name(0)) { 0 } else { 1 };
        files.extend((first..first + count).map(name));
    }
    files
}
