//! What the names of GGUF files say: which are parts of one model, which quantisation each is, and which are projectors.

use std::path::Path;
use std::sync::LazyLock;

use regex_lite::Regex;

use crate::files::is_plain_name;

const EXTENSION: &str = ".gguf";
const PROJECTOR: &str = "mmproj";
/// The types of projector to take first. Publishers' towers are in the first, and any other type is quantised.
const PROJECTOR_TAGS: [&str; 3] = ["BF16", "F16", "F32"];
/// Words in the names of the files that repositories keep beside their models.
const OTHER_KINDS: [&str; 6] = ["imatrix", PROJECTOR, "mtp-", "dflash-", "eagle3-", "dspark-"];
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
    let is_other_kind = |path: &&str| OTHER_KINDS.iter().any(|word| folder_and_name(path).1.contains(word));
    let (others, models): (Vec<_>, Vec<_>) = first_parts(paths).partition(is_other_kind);
    let mut models = if models.is_empty() { others } else { models };
    models.sort_unstable();
    models
}

/// The projectors among `paths` that lie directly in `folder`, with the most wanted first.
pub fn projectors_among<'a>(paths: &'a [String], folder: &str) -> Vec<&'a str> {
    let is_wanted = |path: &&str| {
        let (own, name) = folder_and_name(path);
        own == folder && name.contains(PROJECTOR)
    };
    let rank = |path: &str| PROJECTOR_TAGS.iter().take_while(|tag| tagged(&[path], tag).is_none()).count();
    let mut projectors: Vec<&str> = first_parts(paths).filter(is_wanted).collect();
    projectors.sort_by_key(|path| (rank(path), *path));
    projectors
}

/// The projectors that may serve the model that starts with `first`: those beside it, or else those above its
/// [own folder](has_own_folder).
pub fn projectors_for<'a>(paths: &'a [String], first: &str) -> Vec<&'a str> {
    let folder = folder_and_name(first).0;
    match projectors_among(paths, folder) {
        near if near.is_empty() && has_own_folder(Path::new(first)) => {
            projectors_among(paths, folder_and_name(folder).0)
        }
        near => near,
    }
}

/// Whether a model's folder is named after its quantisation, as in `Q4_K_M/m-Q4_K_M-00001-of-00002.gguf`.
pub fn has_own_folder(first: &Path) -> bool {
    let [name, folder] = [Some(first), first.parent()].map(|path| path?.file_name()?.to_str());
    name.zip(folder).is_some_and(|(name, folder)| {
        tagged(&[name], folder).is_some() && model_name(&format!("-{folder}")) != format!("-{folder}")
    })
}

/// Whether the names of `models` differ only in their quantisations.
pub fn are_of_one_model(models: &[&str]) -> bool {
    models.windows(2).all(|pair| model_name(pair[0]).eq_ignore_ascii_case(model_name(pair[1])))
}

/// `Qwen3.5-27B`, for `UD-Q4_K_XL/Qwen3.5-27B-UD-Q4_K_XL-00001-of-00002.gguf`.
fn model_name(first: &str) -> &str {
    static ENDING: LazyLock<Regex> = LazyLock::new(|| {
        let words = r"ud|i1|[it]?q\d\w*|b?f(16|32)|(mx|nv)fp4\w*|\d{5}-of-\d{5}|gguf";
        Regex::new(&format!("(?i)([-._]({words}))*$")).expect("the pattern is valid")
    });
    let name = folder_and_name(first).1;
    ENDING.find(name).map_or(name, |ending| &name[..ending.start()])
}

fn folder_and_name(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// The GGUF files among `paths`, but for the later parts of split ones.
fn first_parts(paths: &[String]) -> impl Iterator<Item = &str> {
    paths.iter().map(String::as_str).filter(|path| {
        path.ends_with(EXTENSION)
            && path.split('/').all(is_plain_name)
            && Part::of(path).is_none_or(|part| part.number == 1 && part.count > 0)
    })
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
