//! One lowered pass: its stages in order, and the launches that they take for a shape of step.

use std::collections::HashSet;

use verbatim_program::{Limits, Program, Value};

use crate::kernel::argument::{Argument, BufferId, Location, Region};
use crate::kernel::source::Kernel;
use crate::layout::scratch::{Floats, ScratchBuffers, ScratchLayout};
use crate::shape::StepShape;
use crate::spec::GpuSpec;
use crate::stage::attention::AttentionKind;
use crate::stage::{Launch, LaunchContext, Stage};

/// Everything about a pass that is fixed at load. Nothing here touches a device.
pub struct LaunchPlan {
    pub program: Program,
    pub stages: Stages,
    /// A step carries a list of work for each.
    pub attention_kinds: Vec<AttentionKind>,
    /// The nodes whose rows the host supplies.
    pub supplied: Vec<Value>,
    pub scratch: ScratchLayout,
    /// Where the pass leaves the logits of its picks.
    pub logits: Floats,
}

/// A pass's stages, in the order in which they run.
pub struct Stages {
    gpu: GpuSpec,
    list: Vec<Box<dyn Stage>>,
}

impl Stages {
    pub fn new(gpu: GpuSpec) -> Self {
        Self { gpu, list: Vec::new() }
    }

    pub fn push(&mut self, stage: impl Stage + 'static) {
        self.list.push(Box::new(stage));
    }

    pub fn launches(&self, shape: &StepShape) -> Vec<Launch> {
        self.launches_by_stage(shape).flatten().collect()
    }

    /// Every kernel that a step within `limits` can launch.
    pub fn kernels(&self, limits: &Limits) -> HashSet<Kernel> {
        let shapes = StepShape::covering(limits);
        shapes.iter().flat_map(|shape| self.launches(shape)).map(|launch| launch.kernel).collect()
    }

    /// Places `buffers`. Each lives from the first stage whose arguments name it to the last.
    pub fn place_scratch(&self, buffers: &ScratchBuffers, limits: &Limits) -> ScratchLayout {
        let largest = StepShape::largest(limits);
        buffers.place(self.launches_by_stage(&largest).map(|launches| buffers_of(&launches)))
    }

    /// The launches of each stage that has rows in a step of this shape.
    fn launches_by_stage(&self, shape: &StepShape) -> impl Iterator<Item = Vec<Launch>> {
        let running = self.list.iter().enumerate().filter(|(_, stage)| shape.count(stage.rows()) > 0);
        running.map(move |(index, stage)| {
            let upcoming = self.list[index + 1..].iter().find_map(|later| later.weight_runs());
            stage.launches(&LaunchContext { shape, gpu: &self.gpu, upcoming })
        })
    }
}

/// The scratch buffers that these launches' arguments name.
fn buffers_of(launches: &[Launch]) -> Vec<BufferId> {
    let mut buffers = Vec::new();
    for argument in launches.iter().flat_map(|launch| &launch.arguments) {
        if let Argument::Pointer(Location { region: Region::Scratch(buffer), .. }) = argument {
            buffers.push(*buffer);
        }
    }
    buffers
}
