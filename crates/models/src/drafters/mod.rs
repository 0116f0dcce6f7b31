//! Drafters. A draft network adds ops to a copy of the target's unfinished program, and then builds its own pass.

mod assistant;
mod dflash;
pub(crate) mod mtp;

use std::mem;
use std::path::Path;
use std::sync::Arc;

use verbatim_checkpoint::{Checkpoint, Config, Error, LoadOptions, ModelFiles, Result};
use verbatim_program::{Builder, DraftPass, DraftStyle, Program, Selector, Value};

use crate::Model;
use crate::blocks::{Ends, Net, Taps};
use crate::digest::Declared;
use crate::families::Head;

/// Part of a draft network's digest. Raise it when the same tensors and declared settings come to leave other state.
const REVISION: usize = 1;

#[derive(Debug, Clone, Default)]
pub struct DraftOptions {
    /// A drafter that is already quantised is taken as stored.
    pub weights: LoadOptions,
    /// Most keys that the drafter's own full-attention layers see.
    pub window: Option<usize>,
    /// The only tokens that the drafter scores, in ascending order.
    pub vocabulary: Option<Arc<[u32]>>,
}

#[derive(Debug)]
pub struct Drafter {
    /// `dflash`, `dflash2`, `mtp`, `assistant`, or a small model's family.
    pub kind: &'static str,
    /// With a [draft pass](Program::draft_pass), this replaces the target's program, and gives the same logits.
    /// Without one, it is a small model that runs beside the target.
    pub program: Program,
    checkpoint: Checkpoint,
    declared: Declared,
}

impl Drafter {
    /// With the target's digest, this names all that decides the drafter's cached state. It is no part of a fingerprint.
    pub fn digest(&self, memo: Option<&Path>) -> Result<[u8; 32]> {
        Ok(self.declared.digest(&self.checkpoint.digest(memo)?))
    }
}

/// A model before its program was finished, when any of its values could still be read.
#[derive(Debug)]
pub(crate) struct Trunk {
    pub files: ModelFiles,
    pub config: Config,
    pub name: &'static str,
    pub head: Option<Head>,
    /// Before any rotary scaling.
    pub context: usize,
    pub ops: Builder,
    pub ends: Ends,
    pub taps: Taps,
}

/// What a draft network is built for.
pub(crate) struct Target<'a> {
    family: &'static str,
    ends: &'a Ends,
    taps: &'a Taps,
}

type Build = fn(&mut Net, &Config, &Target) -> Result<DraftPass>;

impl Trunk {
    pub fn drafter(&self, files: &ModelFiles, options: &DraftOptions) -> Result<Drafter> {
        let config = files.config()?;
        let classes: Vec<String> = config.or("architectures", Vec::new())?;
        let is = |class: &str| classes.iter().any(|own| own == class);
        let network: Option<(_, Build)> = match config.optional::<String>("model_type")?.as_deref() {
            Some("gemma4_assistant") => Some(("assistant", assistant::build)),
            _ if is("DFlashDraftModel") => Some(("dflash", dflash::first)),
            _ if is("DFlash2DraftModel") => Some(("dflash2", dflash::second)),
            _ => None,
        };
        quantized_unless_it_is(&options.weights, |weights| {
            let Some((kind, build)) = network else {
                let model = Model::build(files, weights, options)?;
                model.checkpoint.check_complete()?;
                let Model { family: kind, program, checkpoint, declared, .. } = model;
                return Ok(Drafter { kind, program, checkpoint, declared });
            };
            let mut checkpoint = Checkpoint::open(files, config.clone(), weights)?;
            let (program, declared) =
                self.attach(kind, &mut checkpoint, &config, options, |net, target| build(net, &config, target))?;
            checkpoint.check_complete()?;
            Ok(Drafter { kind, program, checkpoint, declared })
        })
    }

    /// Converters drop the head's tensors and leave its settings.
    pub fn has_own_head(&self, checkpoint: &Checkpoint) -> Result<bool> {
        let Some(Head { count_key, root, .. }) = self.head else { return Ok(false) };
        let text = self.config.text()?;
        checkpoint.holds(&root(&text)?).map_or_else(|| Ok(text.or::<usize>(count_key, 0)? > 0), Ok)
    }

    pub fn own_drafter(&self, options: &DraftOptions) -> Result<Option<Drafter>> {
        quantized_unless_it_is(&options.weights, |weights| {
            let mut checkpoint = Checkpoint::open(&self.files, self.config.clone(), weights)?;
            let built = self.with_own_head(&mut checkpoint, options)?;
            Ok(built.map(|(program, declared)| Drafter { kind: "mtp", program, checkpoint, declared }))
        })
    }

    pub fn with_own_head(
        &self,
        checkpoint: &mut Checkpoint,
        options: &DraftOptions,
    ) -> Result<Option<(Program, Declared)>> {
        let (Some(head), true) = (self.head, self.has_own_head(checkpoint)?) else { return Ok(None) };
        let text = self.config.text()?;
        text.only(head.count_key, &[1])?;
        let built =
            self.attach("mtp", checkpoint, &self.config, options, |net, target| (head.build)(net, &text, target))?;
        checkpoint.check_all_used(&(head.root)(&text)?)?;
        Ok(Some(built))
    }

    fn attach(
        &self,
        kind: &str,
        checkpoint: &mut Checkpoint,
        config: &Config,
        options: &DraftOptions,
        build: impl FnOnce(&mut Net, &Target) -> Result<DraftPass>,
    ) -> Result<(Program, Declared)> {
        let context = config.text()?.optional("max_position_embeddings")?.unwrap_or(self.context);
        let mut net = Net {
            ops: self.ops.clone(),
            ..Net::new(checkpoint, config, context, options, Declared::new(kind, REVISION))?
        };
        let target = Target { family: self.name, ends: &self.ends, taps: &self.taps };
        let pass = build(&mut net, &target)?;
        Ok((net.ops.finish(self.ends.logits)?.with_draft_pass(pass)?, net.declared))
    }
}

fn quantized_unless_it_is<T>(weights: &LoadOptions, load: impl Fn(&LoadOptions) -> Result<T>) -> Result<T> {
    match load(weights) {
        Err(Error::AlreadyQuantized) => load(&LoadOptions { quantization: None, ..*weights }),
        loaded => loaded,
    }
}

impl Target<'_> {
    fn width(&self) -> usize {
        self.ends.head.columns()
    }

    /// The input of the target's output matrix.
    pub fn hidden(&self) -> Value {
        self.ends.hidden
    }

    /// The residual stream after the target's last layer.
    pub fn last_layer(&self) -> Value {
        *self.taps.layers.last().expect("a model has a layer")
    }

    fn vocabulary(&self) -> usize {
        self.ends.head.rows()
    }

    /// Ends the ops on the target's side, and builds the pass from `guess`, which gives the [scored](Net::score) logits.
    fn pass(
        &self,
        net: &mut Net,
        style: DraftStyle,
        guess: impl FnOnce(&mut Net) -> Result<(Value, Option<Selector>)>,
    ) -> Result<DraftPass> {
        let empty = net.ops.for_next_pass();
        let target_side = mem::replace(&mut net.ops, empty);
        let (logits, selector) = guess(net)?;
        let logits = net.spread(logits, self.vocabulary());
        let ops = mem::replace(&mut net.ops, target_side);
        let program = match selector {
            Some(selector) => ops.finish_with_selector(logits, selector)?,
            None => ops.finish(logits)?,
        };
        Ok(DraftPass { program, style })
    }
}

/// Refuses a drafter whose setting `key`, if it has it, is not the target's.
fn require_match(config: &Config, key: &str, targets: usize) -> Result<()> {
    match config.optional::<usize>(key)? {
        Some(own) if own != targets => {
            Err(config.error(key, format!("is {own}, but the target has {targets}: this drafter is for another model")))
        }
        _ => Ok(()),
    }
}
