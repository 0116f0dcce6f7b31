//! Makes a prompt's pictures from its images, and remembers the recent ones: an agent sends every earlier screenshot
//! again with each turn.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use verbatim_chat::PromptImage;
use verbatim_engine::{Identity, Picture, PromptPicture};
use verbatim_image::{Layout, Pixels};

use crate::{Error, Job, Result, lock};

/// What the pictures of 262,144 tokens take for Qwen, with some to spare. Were the cache to hold less than one
/// conversation, each turn would push out what the next needs first.
const MAX_CACHE_BYTES: usize = 1 << 30;

type Pictures = Arc<[Arc<Picture>]>;

/// Scopes share nothing, so that timing does not tell one of them which images another has sent.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    identity: Identity,
    file: [u8; 32],
    layout: Layout,
}

impl Key {
    fn new(job: &Job, image: &PromptImage) -> Self {
        Self { identity: job.scope.0, file: image.image.digest(), layout: image.layout.clone() }
    }
}

/// The least recently used pictures go first. Clones share everything.
#[derive(Clone)]
pub(crate) struct PictureCache {
    limit: usize,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Each with the `clock` of its last use.
    entries: HashMap<Key, (Pictures, u64)>,
    clock: u64,
    bytes: usize,
}

impl PictureCache {
    /// One that holds up to `bytes`, or less if that is more than can be of use.
    pub(crate) fn new(bytes: usize) -> Self {
        Self { limit: bytes.min(MAX_CACHE_BYTES), state: Arc::default() }
    }

    /// The pixels that [`fill`](Self::fill) would now have to read and write.
    pub(crate) fn work(&self, job: &Job) -> usize {
        let state = lock(&self.state);
        let is_new = |image: &&PromptImage| job.settings.no_cache || !state.entries.contains_key(&Key::new(job, image));
        job.images().filter(is_new).map(|image| image.image.size().area() + image.layout.area()).sum()
    }

    /// Gives each of the job's prompts its pictures in place of its images, unless it `is_abandoned` meanwhile.
    pub(crate) fn fill(&self, job: &mut Job, is_abandoned: impl Fn() -> bool) -> Result<()> {
        for index in 0..job.prompts.len() {
            let mut placed = Vec::new();
            for image in std::mem::take(&mut job.prompts[index].images) {
                if is_abandoned() {
                    return Err(Error::Failed("the request was abandoned".to_owned()));
                }
                let key = Key::new(job, &image);
                let pictures = match self.get(&key).filter(|_| !job.settings.no_cache) {
                    Some(pictures) => pictures,
                    None => self.insert(key, decode(&image)?),
                };
                let pairs = image.starts.into_iter().zip(pictures.iter().cloned());
                placed.extend(pairs.map(|(start, picture)| PromptPicture { start, picture }));
            }
            job.prompts[index].pictures = placed.into();
        }
        Ok(())
    }

    fn get(&self, key: &Key) -> Option<Pictures> {
        let State { entries, clock, .. } = &mut *lock(&self.state);
        let (pictures, used) = entries.get_mut(key)?;
        *clock += 1;
        *used = *clock;
        Some(pictures.clone())
    }

    fn insert(&self, key: Key, pictures: Pictures) -> Pictures {
        let size = |pictures: &Pictures| pictures.iter().map(|picture| picture.rgb().len()).sum::<usize>();
        let State { entries, clock, bytes } = &mut *lock(&self.state);
        *clock += 1;
        if entries.insert(key, (pictures.clone(), *clock)).is_none() {
            *bytes += size(&pictures);
        }
        while *bytes > self.limit
            && let Some(oldest) = entries.iter().min_by_key(|(_, (_, used))| used).map(|(key, _)| key.clone())
        {
            *bytes -= entries.remove(&oldest).map_or(0, |(pictures, _)| size(&pictures));
        }
        pictures
    }
}

fn decode(PromptImage { image, layout, .. }: &PromptImage) -> Result<Pictures> {
    let pictures = layout.pictures(image).map_err(|error| match image.name() {
        Some(name) => Error::invalid(name, error),
        None => Error::invalid("messages", format!("{image:?}: {error}")),
    })?;
    Ok(pictures.into_iter().map(|Pixels { size, rgb }| Arc::new(Picture::new(size.width, size.height, rgb))).collect())
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::sync::Arc;

    use verbatim_chat::PromptImage;
    use verbatim_checkpoint::ModelFiles;
    use verbatim_image::{Detail, Image, Preprocessor};

    use super::PictureCache;
    use crate::{Job, Prompt, Scope};

    #[test]
    fn a_recent_image_of_the_same_scope_is_not_decoded_again() {
        let testdata = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata");
        let preprocessor =
            Preprocessor::read(&ModelFiles::open(&testdata.join("vision/qwen3_5_vl")).unwrap(), 32).unwrap();
        let job = |name: &str, key: &str| {
            let image = Image::new(std::fs::read(testdata.join("images/files").join(name)).unwrap()).unwrap();
            let layout = preprocessor.layout(image.size(), Detail::Auto).unwrap();
            let prompt = Prompt { images: vec![PromptImage { image, layout, starts: vec![1] }], ..Prompt::default() };
            Job { prompts: vec![prompt], scope: Scope::new(Some(key.as_bytes()), None), ..Job::default() }
        };
        let room_for_two = 2 * 3 * job("rgb.png", "a").prompts[0].images[0].layout.area();
        let cache = PictureCache::new(room_for_two);
        let picture = |name: &str, key: &str| {
            let mut job = job(name, key);
            cache.fill(&mut job, || false).unwrap();
            job.prompts[0].pictures[0].picture.clone()
        };
        let first = picture("rgb.png", "a");
        assert_ne!(picture("grey.png", "a"), first);
        assert!(Arc::ptr_eq(&picture("rgb.png", "a"), &first));
        assert!(!Arc::ptr_eq(&picture("rgb.png", "b"), &first));
        let is_held = |name| cache.work(&job(name, "a")) == 0;
        assert_eq!(["rgb.png", "grey.png"].map(is_held), [true, false]);
    }
}
