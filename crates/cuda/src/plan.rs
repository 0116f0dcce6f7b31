//! One lowered pass: its stages in order, and the launches that they take for a shape of step.

use std::collections::HashSet;

use verbatim_program::{Limits, Program, Value};

use crate::kernel::argument::{Argument, BufferId, Location, Region};
use crate::kernel::source::Kernel;
use crate::layout::scratch::{Floats, ScratchBuffers, ScratchLayout};
use crate::shape::StepShape;
use crate::spec::GpuSpec;
use crate::stage::attention::AttentionKind;
use crate::stage::{Command, Launch, LaunchContext, Stage};

/// Everything about a pass that is fixed at load. Nothing here touches a device.
pub struct LaunchPlan {
    pub program: Program,
    pub stages: Stages,
    /// A step carries a list of work for each.
    pub attention_kinds: Vec<AttentionKind>,
    /// The nodes whose rows the host supplies.
    pub supplied: Vec<Value>,
    /// The largest lag of a rotation that turns by coordinates, if there is one.
    pub most_lag: Option<usize>,
    pub scratch: ScratchLayout,
    /// Where the pass leaves the logits of its picks, or a tower's pass its output, if it has any.
    pub logits: Option<Floats>,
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

    pub fn commands(&self, shape: &StepShape) -> Vec<Command> {
        self.commands_by_stage(shape).flatten().collect()
    }

    pub fn launches(&self, shape: &StepShape) -> Vec<Launch> {
        let launch = |command| if let Command::Launch(launch) = command { Some(launch) } else { None };
        self.commands(shape).into_iter().filter_map(launch).collect()
    }

    /// Every kernel that a step within `limits` can launch.
    pub fn kernels(&self, limits: &Limits) -> HashSet<Kernel> {
        let shapes = StepShape::covering(limits);
        shapes.iter().flat_map(|shape| self.launches(shape)).map(|launch| launch.kernel).collect()
    }

    /// Places `buffers`. Each lives from the first stage whose arguments name it to the last.
    pub fn place_scratch(&self, buffers: &ScratchBuffers, limits: &Limits) -> ScratchLayout {
        let largest = StepShape::largest(limits);
        buffers.place(self.commands_by_stage(&largest).map(|commands| buffers_of(&commands)))
    }

    /// The commands of each stage that has rows in a step of this shape.
    fn commands_by_stage(&self, shape: &StepShape) -> impl Iterator<Item = Vec<Command>> {
        let running = self.list.iter().enumerate().filter(|(_, stage)| shape.count(stage.rows()) > 0);
        running.map(move |(index, stage)| {
            let upcoming = self.list[index + 1..].iter().find_map(|later| later.weight_runs());
            let launches = stage.launches(&LaunchContext { shape, gpu: &self.gpu, upcoming });
            launches.into_iter().map(Command::Launch).chain(stage.exchange(shape).map(Command::AllGather)).collect()
        })
    }
}

/// The scratch buffers that these commands name.
fn buffers_of(commands: &[Command]) -> Vec<BufferId> {
    let arguments = |command: &Command| match command {
        Command::Launch(launch) => launch.arguments.clone(),
        Command::AllGather(gather) => vec![Argument::Pointer(gather.sent), Argument::Pointer(gather.received)],
    };
    let mut buffers = Vec::new();
    for argument in commands.iter().flat_map(arguments) {
        if let Argument::Pointer(Location { region: Region::Scratch(buffer), .. }) = argument {
            buffers.push(buffer);
        }
    }
    buffers
}
