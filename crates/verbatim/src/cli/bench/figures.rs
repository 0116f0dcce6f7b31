//! What `bench` found, as JSON and as a table.

use anyhow::Result;
use serde::Serialize;
use verbatim_program::Ceilings;

use super::images::ImageFigure;
use super::loads::{Run, Waits};
use super::timing::Timing;
use crate::cli::say;

#[derive(Default, Serialize)]
pub struct Figures {
    pub model: String,
    pub random_weights: bool,
    pub weight_bytes: usize,
    pub device: String,
    pub arithmetic: String,
    pub limit_bytes_per_second: f64,
    pub limit_operations_per_second: f64,
    pub depth: usize,
    pub prefill: Vec<Figure>,
    pub decode: Vec<Figure>,
    pub verify: Vec<Figure>,
    pub deep: Vec<Figure>,
    pub top_p: Vec<Figure>,
    pub logprobs: Vec<Figure>,
    pub round: Vec<Figure>,
    pub chat: Vec<Run>,
    pub agents: Vec<Run>,
    pub images: Vec<ImageFigure>,
}

#[derive(Serialize)]
pub struct Figure {
    /// The prompt's length, the streams, the width or the depth.
    size: usize,
    milliseconds: f64,
    /// Time over that of the step that it is compared with.
    relative_cost: f64,
    /// A round has none of these: its tokens depend on the text, and its work on the drafter.
    #[serde(flatten)]
    speed: Option<Speed>,
}

#[derive(Serialize)]
struct Speed {
    tokens_per_second: f64,
    bandwidth_share: f64,
    compute_share: f64,
}

impl Figure {
    /// `baseline` is the seconds of the step to compare with, if not itself.
    pub fn new(size: usize, tokens: usize, timing: Timing, baseline: Option<f64>, limits: Ceilings) -> Self {
        let Timing { seconds, work } = timing;
        let speed = Speed {
            tokens_per_second: tokens as f64 / seconds,
            bandwidth_share: work.bytes / seconds / limits.bytes_per_second,
            compute_share: work.operations / seconds / limits.operations_per_second,
        };
        Self { speed: Some(speed), ..Self::of_round(size, seconds, baseline.unwrap_or(seconds)) }
    }

    pub fn of_round(size: usize, seconds: f64, plain_seconds: f64) -> Self {
        Self { size, milliseconds: seconds * 1e3, relative_cost: seconds / plain_seconds, speed: None }
    }

    pub fn seconds(&self) -> f64 {
        self.milliseconds / 1e3
    }
}

impl Figures {
    pub fn limits(&self) -> Ceilings {
        Ceilings {
            bytes_per_second: self.limit_bytes_per_second,
            operations_per_second: self.limit_operations_per_second,
        }
    }

    pub fn print(&self) -> Result<()> {
        let (kind, gigabytes) =
            (if self.random_weights { "random weights" } else { "weights" }, self.weight_bytes as f64 / 1e9);
        say!("{}: {gigabytes:.2} GB of {kind}, at a depth of {} tokens", self.model, self.depth)?;
        let (bandwidth, compute) = (self.limit_bytes_per_second / 1e9, self.limit_operations_per_second / 1e12);
        say!("{}: measured limits of {bandwidth:.1} GB/s and {compute:.3} Tflop/s", self.device)?;
        self.print_steps()?;
        for ImageFigure { width, height, tokens, milliseconds } in &self.images {
            say!("\nan image of {width}x{height}, as {tokens} tokens: {milliseconds:.1} ms")?;
        }
        self.print_loads()
    }

    fn print_loads(&self) -> Result<()> {
        if self.chat.is_empty() && self.agents.is_empty() {
            return Ok(());
        }
        say!("\n{:36}{:>20}{:>20}", "", "first token, ms", "later tokens, ms")?;
        let ranks = format!("{:>11}{:>9}", "median", "p99");
        say!("{:8}{:>8}{:>8}{:>12}{ranks}{ranks}", "", "clients", "run", "tokens/s")?;
        for (name, runs) in [("chat", &self.chat), ("agents", &self.agents)] {
            for Run { clients, run, tokens_per_second, first_token_milliseconds, token_milliseconds, .. } in runs {
                let [first, later] = [first_token_milliseconds, token_milliseconds]
                    .map(|Waits { median, p99 }| format!("{median:11.1} {p99:8.1}"));
                say!("{name:8}{clients:8}{run:8}{tokens_per_second:12.1}{first}{later}")?;
            }
        }
        Ok(())
    }

    fn print_steps(&self) -> Result<()> {
        let Self { prefill, decode, verify, deep, top_p, logprobs, round, .. } = self;
        let lists = [prefill, decode, verify, deep, top_p, logprobs, round];
        if lists.iter().all(|figures| figures.is_empty()) {
            return Ok(());
        }
        say!("\n{:8}{:>8}{:>12}{:>8}{:>12}{:>12}{:>10}", "", "size", "ms", "cost", "tokens/s", "bandwidth", "compute")?;
        let names = ["prefill", "decode", "verify", "deep", "top-p", "logprobs", "round"];
        for (name, figures) in names.into_iter().zip(lists) {
            for Figure { size, milliseconds, relative_cost, speed } in figures {
                let speed = speed.as_ref().map(|Speed { tokens_per_second, bandwidth_share, compute_share }| {
                    format!("{tokens_per_second:12.1}{:11.0}%{:9.0}%", 100.0 * bandwidth_share, 100.0 * compute_share)
                });
                say!("{name:8}{size:8}{milliseconds:12.3}{relative_cost:8.3}{}", speed.unwrap_or_default())?;
            }
        }
        Ok(())
    }
}
