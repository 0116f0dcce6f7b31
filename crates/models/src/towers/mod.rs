//! Vision towers: one file for each, over the passes that they share.

mod gemma4;
mod idefics3;
mod passes;
mod qwen3_5;

use std::path::Path;

use verbatim_checkpoint::{Checkpoint, Config, LoadOptions, ModelFiles, Result};
use verbatim_program::{Op, Program, Tower};

use crate::DraftOptions;
use crate::blocks::Net;
use crate::digest::Declared;

const SETTINGS: &str = "vision_config";

/// A tower, and the weights that it was built from.
#[derive(Debug)]
pub struct Vision {
    pub tower: Tower,
    checkpoint: Checkpoint,
    declared: Declared,
}

impl Vision {
    /// As [`Model::digest`](crate::Model::digest), of all that only pictures depend on.
    pub fn digest(&self, memo: Option<&Path>) -> Result<[u8; 32]> {
        Ok(self.declared.digest(&self.checkpoint.digest(memo)?))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Kind {
    /// Part of the digest, as a family's is.
    revision: usize,
    /// The modules under which libraries keep the tower.
    roots: &'static [&'static str],
    /// The modules beside the root that belong to it too.
    siblings: &'static [&'static str],
    /// A tensor under the root, which shows that the tower is there.
    landmark: &'static str,
    build: fn(Net, &Settings) -> Result<(Tower, Declared)>,
}

impl Kind {
    /// Patterns for all of its tensors.
    pub fn modules(self) -> impl Iterator<Item = &'static str> {
        self.roots.iter().chain(self.siblings).copied()
    }
}

/// What a tower is built from, besides its weights.
struct Settings<'a> {
    whole: &'a Config,
    vision: Config,
    root: &'static str,
    /// Of the language model's rows.
    output_width: usize,
}

impl Settings<'_> {
    /// A module that lies beside the tower's own.
    fn sibling(&self, module: &str) -> String {
        self.root.rsplit_once('.').map_or(module.to_owned(), |(parent, _)| format!("{parent}.{module}"))
    }
}

/// The kind of tower that a checkpoint of `family` describes, if it describes one.
pub(crate) fn find(family: &str, config: &Config) -> Option<Kind> {
    // Gemma 4's unified models give patches straight to the language model.
    let is_unified =
        config.value("model_type").and_then(|kind| kind.as_str()).is_some_and(|kind| kind.contains("unified"));
    let kind = match family {
        "gemma4" if !is_unified => gemma4::KIND,
        "idefics3" => {
            config.pass_over(&[idefics3::BLOCK_SIDE]);
            idefics3::KIND
        }
        "qwen3_5" | "qwen3_5_moe" | "qwen4_exp" => qwen3_5::KIND,
        _ => return None,
    };
    config.has(SETTINGS).then_some(kind)
}

/// The tower that feeds `target`. `None` if the config describes none, or the files hold none.
pub(crate) fn build(
    files: &ModelFiles,
    config: &Config,
    family: &str,
    random_weights: bool,
    target: &Program,
) -> Result<Option<Vision>> {
    let (Some(kind), Some(vision), Some(output_width)) =
        (find(family, config), config.section(SETTINGS)?, target.given_width())
    else {
        return Ok(None);
    };
    let mut checkpoint = Checkpoint::open(files, config.clone(), &LoadOptions { quantization: None, random_weights })?;
    let is_there =
        |root: &&&str| random_weights || checkpoint.stored_shape(&format!("{root}.{}", kind.landmark)).is_some();
    let Some(&root) = kind.roots.iter().find(is_there) else { return Ok(None) };

    let mut declared = Declared::new(&format!("{family} tower"), kind.revision);
    let is_two_way = declare_language_side(&mut declared, target);
    let net = Net::new(&mut checkpoint, config, 0, &DraftOptions::default(), declared)?;
    let (tower, mut declared) = (kind.build)(net, &Settings { whole: config, vision, root, output_width })?;
    declared.sizes("model", "token of a picture's rows", &Vec::from_iter(tower.stand_in.map(|token| token as usize)));
    checkpoint.check_all_used(root)?;
    Ok(Some(Vision { tower: Tower { is_two_way, ..tower }, checkpoint, declared }))
}

/// Declares the settings of the language model that text does not depend on. True if it has two-way attention.
fn declare_language_side(declared: &mut Declared, target: &Program) -> bool {
    let ops = || target.nodes().iter().map(|node| &node.op);
    let axes = ops().find_map(|op| if let Op::Rope { rotary, .. } = op { Some(&rotary.axes) } else { None });
    declared.sizes("model", "rotary axes", &Vec::from_iter(axes.into_iter().flatten().map(|&axis| usize::from(axis))));
    let is_two_way = ops().any(|op| matches!(op, Op::Attend(attend) if attend.is_two_way));
    declared.sizes("model", "two-way attention", &[is_two_way.into()]);
    is_two_way
}
