//! Each kernel's time, from the GPU's own clock. Events between kernels would stop them from overlapping.

use bytemuck::{Pod, Zeroable};

/// The latest times, in nanoseconds, at which a block of one launch passed each point. `Launch::stamp` in
/// `kernels/common.cuh` writes them as an array.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Trace {
    started: u64,
    /// When its wait for earlier kernels returned.
    resumed: u64,
    ended: u64,
}

#[derive(Debug, Clone)]
pub struct KernelTime {
    pub label: String,
    /// From the end of the launch before to the end of this one: its share of the step.
    pub seconds: f64,
    /// How long before that earlier end this launch's last block had started; negative if after.
    pub lead: f64,
    /// How long after that earlier end this launch's last block went on.
    pub handover: f64,
}

pub fn kernel_times(traces: &[Trace], labels: Vec<String>) -> Vec<KernelTime> {
    let mut previous_end = traces.first().map_or(0, |trace| trace.started);
    let mut times = Vec::new();
    for (trace, label) in traces.iter().zip(labels) {
        let since = |nanoseconds: u64| nanoseconds.wrapping_sub(previous_end) as i64 as f64 * 1e-9;
        let (seconds, lead, handover) = (since(trace.ended), -since(trace.started), since(trace.resumed));
        times.push(KernelTime { label, seconds, lead, handover });
        previous_end = trace.ended;
    }
    times
}
