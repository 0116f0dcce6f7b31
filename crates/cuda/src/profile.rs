//! Per-kernel times from the device's own clock. Events between kernels would stop them from overlapping.

/// For each launch, the latest times in nanoseconds at which a block started, passed its wait and ended.
pub const TRACE_BYTES: usize = size_of::<[u64; 3]>();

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

pub fn kernel_times(stamps: &[[u64; 3]], labels: Vec<String>) -> Vec<KernelTime> {
    let mut previous_end = stamps.first().map_or(0, |[start, ..]| *start);
    let time = |(&[start, resumed, end], label): (&[u64; 3], String)| {
        let since = |stamp: u64| stamp.wrapping_sub(previous_end) as i64 as f64 * 1e-9;
        let time = KernelTime { label, seconds: since(end), lead: -since(start), handover: since(resumed) };
        previous_end = end;
        time
    };
    stamps.iter().zip(labels).map(time).collect()
}
