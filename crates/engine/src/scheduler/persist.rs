//! When the prompt cache is copied to disk.

use verbatim_program::Result;

use super::Scheduler;
use crate::disk::{Disk, IfBusy};
use crate::draft::Drafting;
use crate::model::Model;
use crate::{DiskCache, Facts, Finish, StartError};

/// While requests run, the engine thread works for this many times as long as it copies state for the disk.
const WORK_PER_SAVING: f64 = 200.0;

impl Scheduler {
    pub(super) fn open_disk(
        &mut self,
        options: &DiskCache,
        arithmetic: &str,
        facts: &Facts,
    ) -> std::result::Result<(), StartError> {
        let mut layout = format!("{arithmetic} {:?}", facts.row_check);
        for model in &facts.plan.models {
            let journal = if model.footprint.slot > 0 { model.limits.tentative } else { 0 };
            layout += &format!(" {:?} {} {journal}", model.footprint.page, model.footprint.slot);
        }
        self.disk = Some(Disk::open(options, &layout, &mut models(&mut self.target, &mut self.drafting))?);
        Ok(())
    }

    pub fn has_disk(&self) -> bool {
        self.disk.is_some()
    }

    /// Saves a batch if it is time to, in a turn that has requests to run.
    pub(super) fn save_meanwhile(&mut self) -> Result<()> {
        // A step for the target's transfers would come between its picks and their readers.
        if self.has_disk() && !self.target.store.has_transfers() && (self.clock)() >= self.next_saving {
            let started = (self.clock)();
            self.save_some(false)?;
            self.next_saving = started + WORK_PER_SAVING * ((self.clock)() - started);
        }
        Ok(())
    }

    /// Saves a batch. If it `waits`, it first lets the last one be written. False once there is nothing left to save.
    pub fn save_some(&mut self, waits: bool) -> Result<bool> {
        let Some(disk) = &mut self.disk else { return Ok(false) };
        let mut models = models(&mut self.target, &mut self.drafting);
        for model in models.iter_mut().filter(|model| model.store.has_transfers()) {
            model.executor.run(&model.store.step(Vec::new()))?;
        }
        Ok(disk.save_batch(&mut models, if waits { IfBusy::Wait } else { IfBusy::Skip }))
    }

    /// Stops every stream, and saves the cache with what they leave in it.
    pub fn save_all(&mut self) -> Result<()> {
        if self.has_disk() {
            self.collect()?;
            while let Some(&id) = self.running.keys().next() {
                self.exit(id, Finish::Stopped);
            }
            while self.save_some(true)? {}
        }
        Ok(())
    }
}

fn models<'a>(target: &'a mut Model, drafting: &'a mut Drafting) -> Vec<&'a mut Model> {
    [target].into_iter().chain(drafting.model_mut()).collect()
}
