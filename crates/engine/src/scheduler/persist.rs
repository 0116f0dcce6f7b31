//! When the prompt cache is copied to disk.

use verbatim_program::Result;

use super::Scheduler;
use crate::disk::{Disk, IfBusy};
use crate::draft::Drafting;
use crate::event::Finish;
use crate::model::Model;
use crate::options::{DiskCache, StartError};
use crate::status::Facts;

/// While requests run, the engine thread works for this many times as long as it copies state for the disk.
const WORK_PER_SAVING: f64 = 200.0;

impl Scheduler {
    /// Fills the prompt caches from the folder, and keeps it up to date from then on.
    pub(super) fn open_disk(
        &mut self,
        options: &DiskCache,
        arithmetic: &str,
        facts: &Facts,
    ) -> std::result::Result<(), StartError> {
        let mut layout = format!("{arithmetic} {:?}", facts.row_check);
        for model in &facts.plan.models {
            let journal_rows = if model.footprint.slot > 0 { model.limits.tentative } else { 0 };
            layout += &format!(" {:?} {} {journal_rows}", model.footprint.page, model.footprint.slot);
        }
        self.disk = Some(Disk::open(options, &layout, &mut models(&mut self.target, &mut self.drafting))?);
        Ok(())
    }

    pub fn has_disk(&self) -> bool {
        self.disk.is_some()
    }

    /// Saves a parcel if it is time to, in a turn that has requests to run.
    pub(super) fn save_meanwhile(&mut self) -> Result<()> {
        // A step for the target's transfers would come between its picks and their readers.
        if !self.has_disk() || self.target.store.has_transfers() {
            return Ok(());
        }
        let started = (self.clock)();
        if started >= self.next_saving {
            self.save_parcel(IfBusy::Skip)?;
            self.next_saving = started + WORK_PER_SAVING * ((self.clock)() - started);
        }
        Ok(())
    }

    /// Starts to write the next parcel. False once there is nothing left to save.
    pub fn save_parcel(&mut self, if_busy: IfBusy) -> Result<bool> {
        let Some(disk) = &mut self.disk else { return Ok(false) };
        let mut models = models(&mut self.target, &mut self.drafting);
        for model in models.iter_mut().filter(|model| model.store.has_transfers()) {
            let only_transfers = model.store.step(Vec::new());
            model.run(&only_transfers)?;
        }
        Ok(disk.save_parcel(&mut models, if_busy))
    }

    /// Stops every stream, and saves the cache with what they leave in it.
    pub fn save_all(&mut self) -> Result<()> {
        if self.has_disk() {
            self.collect()?;
            while let Some(&id) = self.running.keys().next() {
                self.end(id, Finish::Stopped);
            }
            while self.save_parcel(IfBusy::Wait)? {}
        }
        Ok(())
    }
}

/// The models that have pools, in the order of the plan.
fn models<'a>(target: &'a mut Model, drafting: &'a mut Drafting) -> Vec<&'a mut Model> {
    [target].into_iter().chain(drafting.model_mut()).collect()
}
