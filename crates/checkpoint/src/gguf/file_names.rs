//! What the names of GGUF files say: which are parts of one model, and which quantisation each is.

use crate::files::is_plain_name;

const EXTENSION: &str = ".gguf";
/// Words in the names of the files that repositories keep beside their models.
const OTHER_KINDS: [&str; 6] = ["imatrix", "mmproj", "mtp-", "dflash-", "eagle3-", "dspark-"];
/// What a name with no tag stands for, if the repository has it.
pub const USUAL_TAGS: [&str; 2] = ["Q4_K_M", "Q8_0"];

/// One file of a split model, `STEM-00002-of-00003.gguf`.
pub struct Part<'a> {
    stem: &'a str,
    number: usize,
    pub count: usize,
}

impl<'a> Part<'a> {
    pub fn of(name: &'a str) -> Option<Self> {
        let (rest, count) = name.strip_suffix(EXTENSION)?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let parse = |digits: &str| digits.parse().ok().filter(|_| digits.len() == 5);
        Some(Self { stem, number: parse(number)?, count: parse(count)? })
    }

    pub fn all_names(&self) -> impl Iterator<Item = String> {
        (1..=self.count).map(|number| format!("{}-{number:05}-of-{:05}{EXTENSION}", self.stem, self.count))
    }
}

/// Every file of the model that starts with the file `first`.
pub fn parts_of(first: &str) -> Vec<String> {
    Part::of(first).map_or_else(|| vec![first.to_owned()], |part| part.all_names().collect())
}

/// Those of `paths` with which a model starts, sorted. Drafters and projectors count only if there is nothing else.
pub fn models_among(paths: &[String]) -> Vec<&str> {
    let starts_model = |path: &&str| {
        path.ends_with(EXTENSION)
            && path.split('/').all(is_plain_name)
            && Part::of(path).is_none_or(|part| part.number == 1 && part.count > 0)
    };
    let is_other_kind =
        |path: &&str| OTHER_KINDS.iter().any(|word| path.rsplit('/').next().is_some_and(|it| it.contains(word)));
    let (others, models): (Vec<_>, Vec<_>) =
        paths.iter().map(String::as_str).filter(starts_model).partition(is_other_kind);
    let mut models = if models.is_empty() { others } else { models };
    models.sort_unstable();
    models
}

/// The first of `models` that has `tag` as a whole word, in any case, as llama.cpp chooses.
pub fn tagged<'a>(models: &[&'a str], tag: &str) -> Option<&'a str> {
    let tag = tag.to_lowercase();
    models.iter().copied().find(|path| {
        let path = format!("/{}/", path.to_lowercase());
        path.match_indices(&tag).any(|(start, _)| {
            path[..start].ends_with(['-', '.', '/']) && path[start + tag.len()..].starts_with(['-', '.', '/'])
        })
    })
}

/// The fewest of the last words in the name of `first` that [choose](tagged) it among `models`.
pub fn shortest_tag<'a>(models: &[&str], first: &'a str) -> Option<&'a str> {
    let name = first.rsplit('/').next()?;
    let stem = Part::of(name).map(|part| part.stem).or(name.strip_suffix(EXTENSION))?;
    let endings = stem.rmatch_indices(['-', '.']).map(|(place, _)| &stem[place + 1..]);
    endings.chain([stem, name]).find(|tag| !tag.is_empty() && tagged(models, tag) == Some(first))
}
