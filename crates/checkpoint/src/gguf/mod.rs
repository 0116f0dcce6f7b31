//! GGUF files, presented as the Hugging Face repository that they were converted from.
//!
//! [`header`] reads the container and [`blocks`] the tensors' types. [`architectures`] undoes what llama.cpp's converter
//! did to settings and tensors, and [`tokenizer`] what it did to the text side. A [`projector`] adds a vision tower. So no
//! family, and nothing that reads a tokenizer, knows that there is such a format.

mod architectures;
mod blocks;
mod codebooks;
pub(crate) mod file_names;
mod header;
pub(crate) mod ollama;
mod projector;
mod tokenizer;
mod translation;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Map, Value};

pub(crate) use self::blocks::BlockType;
use self::file_names::Part;
use self::header::{Header, List, has_magic};
use self::projector::Projector;
use self::tokenizer::Vocabulary;
use self::translation::Translation;
use crate::files::{CONFIG, TEMPLATES, template_name};
use crate::safetensors::{Shards, Tensor};
use crate::shard::Shard;
use crate::{Config, Error, Result};

const TEMPLATE_KEY: &str = "tokenizer.chat_template";
const TEMPLATE_FILE: &str = "chat_template.jinja";
const GENERATION_FILE: &str = "generation_config.json";
const TOKENIZER_FILE: &str = "tokenizer.json";
const TOKENIZER_CONFIG_FILE: &str = "tokenizer_config.json";

/// The headers of a model's GGUF file, or of all its parts.
#[derive(Debug)]
pub(crate) struct Gguf {
    keys: Config,
    lists: HashMap<String, List>,
    integer_lists: BTreeMap<String, Tensor>,
    tensors: BTreeMap<String, Tensor>,
    files: Vec<Arc<Shard>>,
    projector: Option<Box<Projector>>,
}

impl Gguf {
    /// `path` is the file, or the first part of a split one. Its name may be any, as in Ollama's store.
    pub fn open(path: &Path) -> Result<Self> {
        let model = Self::open_alone(path)?;
        Ok(Self { projector: Projector::find(&model, path).map(Box::new), ..model })
    }

    /// Whether the model at `path` opens, and could use a projector.
    pub fn may_take_images(path: &Path) -> bool {
        Self::open_alone(path).is_ok_and(|model| model.lacks_projector())
    }

    pub fn lacks_projector(&self) -> bool {
        self.projector.is_none() && Projector::may_serve(self)
    }

    fn open_alone(path: &Path) -> Result<Self> {
        let first = Arc::new(Shard::open(path.to_owned())?);
        if !has_magic(&first)? {
            return Err(Error::file(path, "it is not a GGUF file; any other model is a folder with config.json in it"));
        }
        let Header { keys, lists, integer_lists, tensors } = Header::read(&first)?;
        let keys = Config::new(path, keys);
        let mut gguf = Self { keys, lists, integer_lists, tensors, files: vec![first], projector: None };
        for (index, path) in gguf.later_parts(path)?.into_iter().enumerate() {
            gguf.add_part(path, index + 1)?;
        }
        const COUNT: &str = "split.tensors.count";
        if gguf.keys.optional::<usize>(COUNT)?.is_some_and(|count| count != gguf.tensors.len()) {
            return Err(gguf.keys.wrong(COUNT, format!("but the parts hold {}", gguf.tensors.len())));
        }
        Ok(gguf)
    }

    fn later_parts(&self, path: &Path) -> Result<Vec<PathBuf>> {
        const COUNT: &str = "split.count";
        if self.keys.or::<usize>("split.no", 0)? != 0 {
            return Err(Error::file(path, "it is a later part of a split model: name the first, `-00001-of-`"));
        }
        let count @ 2.. = self.keys.or::<usize>(COUNT, 1)? else { return Ok(Vec::new()) };
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let Some(part) = Part::of(&name).filter(|part| part.count == count) else {
            return Err(self.keys.wrong(COUNT, format!("but the name does not end in -00001-of-{count:05}.gguf")));
        };
        Ok(part.all_names().skip(1).map(|name| path.with_file_name(name)).collect())
    }

    fn add_part(&mut self, path: PathBuf, number: usize) -> Result<()> {
        let shard = Arc::new(Shard::open(path)?);
        let Header { keys, tensors, .. } = Header::read(&shard)?;
        let keys = Config::new(&shard.path, keys);
        if keys.get::<usize>("split.no")? != number {
            return Err(keys.wrong("split.no", format!("but its name says {number}")));
        }
        for (name, tensor) in tensors {
            if let Some(twin) = self.tensors.insert(name, tensor) {
                let (first, second) = (twin.shard.path.display(), shard.path.display());
                return Err(Error::tensor(&twin.name, format!("is in both {first} and {second}")));
            }
        }
        self.files.push(shard);
        Ok(())
    }

    /// The small files that it stands for.
    pub fn file_names(&self) -> Vec<String> {
        let mut names = vec![CONFIG.to_owned(), GENERATION_FILE.to_owned()];
        if Vocabulary::is_in(self) {
            names.extend([TOKENIZER_FILE, TOKENIZER_CONFIG_FILE].map(str::to_owned));
        }
        names.extend(self.keys.entries().keys().filter_map(|key| template_file(key)));
        names.extend(self.projector.iter().flat_map(|projector| projector.file_names()));
        names
    }

    /// The text of one of [`file_names`](Self::file_names).
    pub fn text(&self, name: &str) -> Result<String> {
        let json = match name {
            CONFIG => Value::Object(self.translation()?.config),
            GENERATION_FILE => self.generation_config()?,
            TOKENIZER_FILE => return Vocabulary::of(self)?.tokenizer(),
            TOKENIZER_CONFIG_FILE => Vocabulary::of(self)?.named_tokens()?,
            TEMPLATE_FILE => return self.keys.get(TEMPLATE_KEY),
            _ => match template_name(name) {
                Some(own) => return self.keys.get(&format!("{TEMPLATE_KEY}.{own}")),
                None => self.translation()?.files.remove(name).unwrap_or_default(),
            },
        };
        Ok(json.to_string())
    }

    pub fn shards(&self) -> Result<Shards> {
        let Translation { named: tensors, spellings, .. } = self.translation()?;
        let files = self.files.iter().chain(self.projector.iter().flat_map(|projector| &projector.file.files));
        Ok(Shards { files: files.cloned().collect(), tensors, spellings })
    }

    fn translation(&self) -> Result<Translation> {
        let mut translation = Translation::of(self)?;
        if let Some(projector) = &self.projector {
            projector.join(&mut translation)?;
        }
        Ok(translation)
    }

    fn generation_config(&self) -> Result<Value> {
        let mut config = Map::new();
        let names = [
            ("temp", "temperature"),
            ("top_k", "top_k"),
            ("top_p", "top_p"),
            ("min_p", "min_p"),
            ("penalty_repeat", "repetition_penalty"),
        ];
        for (key, name) in names {
            let number = self.keys.optional::<f64>(&format!("general.sampling.{key}"))?;
            config.extend(number.map(|number| (name.to_owned(), number.into())));
        }
        if Vocabulary::is_in(self) {
            let vocabulary = Vocabulary::of(self)?;
            config.insert("eos_token_id".to_owned(), vocabulary.end_tokens()?.into());
            config.insert("suppress_tokens".to_owned(), vocabulary.ids("suppress_tokens")?.into());
        }
        Ok(Value::Object(config))
    }
}

/// The file that holds the template with this key, if it is a template's.
fn template_file(key: &str) -> Option<String> {
    match key.strip_prefix(TEMPLATE_KEY)? {
        "" => Some(TEMPLATE_FILE.to_owned()),
        rest => {
            Some(format!("{TEMPLATES}/{}.jinja", rest.strip_prefix('.')?)).filter(|file| template_name(file).is_some())
        }
    }
}
