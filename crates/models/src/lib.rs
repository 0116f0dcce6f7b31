//! Model families and draft networks. Each is one function that reads a config, names its weights and builds a [`Program`].
//!
//! This crate knows no devices, batches, pages or weight formats.

mod blocks;
mod digest;
mod drafters;
mod families;
mod settings;
mod towers;

use std::path::Path;
use std::sync::atomic::AtomicBool;

use verbatim_checkpoint::Checkpoint;
use verbatim_program::{Program, Progress};

pub use drafters::{DraftOptions, Drafter};
pub use towers::Vision;
pub use verbatim_checkpoint::{Error, LoadOptions, ModelFiles, Quantization, Result};

use crate::blocks::{Net, Reach};
use crate::digest::Declared;
use crate::drafters::Trunk;

/// Positions enter the rotary angle as f32, which holds integers exactly up to here.
const MAX_CONTEXT: usize = 1 << 24;

#[derive(Debug)]
pub struct Model {
    /// The model alone. A [`Drafter`] has its own.
    pub program: Program,
    /// The config's `model_type`, without any `_text` suffix.
    pub family: &'static str,
    /// The most tokens in one stream.
    pub context: usize,
    /// The context that [`with_long_reach`](Self::with_long_reach) would give, if this model has a longer one.
    pub longer_context: Option<usize>,
    /// Whether it was built by that function.
    pub has_long_reach: bool,
    /// Keys of the config that mean nothing to the family or to any other, and were passed over.
    pub unknown_settings: Vec<String>,
    checkpoint: Checkpoint,
    declared: Declared,
    trunk: Trunk,
}

/// [Builds](Model::new) the model in `folder`.
pub fn load(folder: &Path, options: &LoadOptions) -> Result<Model> {
    Model::new(&ModelFiles::open(folder)?, options)
}

/// Whether `folder` holds every one of its weight files.
pub fn has_weights(folder: &Path) -> bool {
    ModelFiles::open(folder).is_ok_and(|files| files.has_weights())
}

impl Model {
    /// Builds a model, and checks the name, type and shape of every tensor. Matrices are read only when a back end
    /// loads the program.
    pub fn new(files: &ModelFiles, options: &LoadOptions) -> Result<Self> {
        let model = Self::build(files, options, &DraftOptions::default())?;
        model.checkpoint.check_complete()?;
        Ok(model)
    }

    /// As [`new`](Self::new), for a model with LongRoPE: every row takes the frequencies that are meant for long
    /// sequences. That changes all of its logits, and its digest.
    pub fn with_long_reach(files: &ModelFiles, options: &LoadOptions) -> Result<Self> {
        let model = Self::build_to(Reach::Long, files, options, &DraftOptions::default())?;
        model.checkpoint.check_complete()?;
        Ok(model)
    }

    /// As [`new`](Self::new), with the checkpoint's own MTP head in the program, so that [`save`](Self::save) keeps it.
    pub fn with_head(files: &ModelFiles, options: &LoadOptions) -> Result<Self> {
        let mut model = Self::build(files, options, &DraftOptions::default())?;
        if let Some((program, _)) = model.trunk.with_own_head(&mut model.checkpoint, &DraftOptions::default())? {
            model.program = program;
        }
        model.checkpoint.check_complete()?;
        Ok(model)
    }

    fn build(files: &ModelFiles, options: &LoadOptions, limits: &DraftOptions) -> Result<Self> {
        Self::build_to(Reach::Usual, files, options, limits)
    }

    fn build_to(reach: Reach, files: &ModelFiles, options: &LoadOptions, limits: &DraftOptions) -> Result<Self> {
        let config = files.config()?;
        let (name, family) = families::find(&config)?;
        let mut checkpoint = Checkpoint::open(files, config.clone(), options)?;
        if let Some(head) = family.head {
            checkpoint.skip((head.root)(&config.text()?)?);
        }
        let tower = towers::find(name, &config);
        tower.into_iter().flat_map(towers::Kind::modules).for_each(|module| checkpoint.carry(module));
        let text = families::text_settings(&config, name)?;
        let context = text.size_up_to("max_position_embeddings", usize::MAX)?;
        let mut net = Net::new(&mut checkpoint, &config, context, limits, Declared::new(name, family.revision))?;
        (net.reach, net.epsilon) = (reach, text.positive("rms_norm_eps", Some(net.epsilon.into()))? as f32);
        net.takes_pictures = tower.is_some();
        let ends = (family.build)(&mut net, &text)?;
        let logits = net.spread(ends.logits, ends.head.rows());
        let Net { ops, taps, context: stretched, declared, epsilon, reach, .. } = net;
        let longest = stretched.min(settings::context_limit(&text)?).min(MAX_CONTEXT);
        let served = if let Reach::Short(positions) = reach { positions.min(longest) } else { longest };
        Ok(Self {
            program: ops.clone().finish(logits)?,
            family: name,
            context: served,
            longer_context: (longest > served).then_some(longest),
            has_long_reach: reach == Reach::Long,
            unknown_settings: settings::check_unread(&config, name, epsilon)?,
            trunk: Trunk { files: files.clone(), config, name, head: family.head, context, ops, ends, taps },
            checkpoint,
            declared,
        })
    }

    /// What the model was built from, which also holds its tokenizer.
    pub fn files(&self) -> &ModelFiles {
        &self.trunk.files
    }

    /// The drafter in `folder`: DFlash, DFlash2, a Gemma 4 assistant, or a small model of any family.
    pub fn drafter(&self, folder: &Path, options: &DraftOptions) -> Result<Drafter> {
        self.trunk.drafter(&ModelFiles::open(folder)?, options)
    }

    /// The checkpoint's own MTP head, if it has one. With random weights, the config says whether it does.
    pub fn own_drafter(&self, options: &DraftOptions) -> Result<Option<Drafter>> {
        if !self.trunk.has_own_head(&self.checkpoint)? {
            return Ok(None);
        }
        self.trunk.own_drafter(options)
    }

    /// The checkpoint's vision tower, if it has one that Verbatim can run. With random weights, the config says whether
    /// it does. Its weights are never quantised on the way.
    pub fn vision(&self) -> Result<Option<Vision>> {
        let Trunk { files, config, name, .. } = &self.trunk;
        towers::build(files, config, name, self.checkpoint.holds("*").is_none(), &self.program)
    }

    /// Names everything that decides the logits, a back end's arithmetic aside: the tensors as they are loaded, the
    /// settings that affect results, and the family's revision. It leaves out any drafter, and any tower.
    ///
    /// A `memo` folder remembers the hashes of unchanged files. With `None`, every weight is read.
    pub fn digest(&self, memo: Option<&Path>) -> Result<[u8; 32]> {
        Ok(self.declared.digest(&self.checkpoint.digest(memo)?))
    }

    /// What [`save`](Self::save) tells its `progress` of in all.
    pub fn saved_bytes(&self) -> usize {
        self.checkpoint.matrix_bytes()
    }

    /// Writes a model that was loaded with a [`Quantization`] to the new folder `out`, as an MLX checkpoint with
    /// exactly these weights, and any [tower](Self::vision) as it is stored. `progress` is told of the matrices' stored bytes as they are written, and
    /// setting `stop` gives up and leaves nothing behind.
    pub fn save(&self, out: &Path, progress: Progress, stop: &AtomicBool) -> Result<()> {
        self.checkpoint.save(out, progress, stop)
    }
}
