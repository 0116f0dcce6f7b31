//! `verbatim batch`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::batch::Job;
use crate::model::Serving;
use crate::options::SamplingOptions;
use crate::{Model, Options};

#[derive(Args)]
pub struct Command {
    /// A folder, a GGUF file or a Hugging Face id
    model: String,
    /// Requests in the format of OpenAI's Batch API, one on each line
    #[arg(long, short, value_name = "FILE", alias = "input-file")]
    input: PathBuf,
    /// Gets a line for each, in the order in which they end. If it has some already, the rest are added
    #[arg(long, short, value_name = "FILE", alias = "output-file")]
    output: PathBuf,
    /// The model's id in requests and replies [default: MODEL]
    #[arg(long, value_name = "ID")]
    name: Option<String>,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    sampling: SamplingOptions,
}

impl Command {
    pub fn run(self) -> Result<()> {
        let job = Job::open(&self.input, &self.output)?;
        if job.remaining == 0 {
            tracing::info!("every line already has its answer");
            return Ok(());
        }
        let name = self.name.as_deref().unwrap_or(&self.model);
        let serving = Serving { name, sampling: self.sampling.into(), can_change: false };
        let (model, _) = Model::load_as(&self.model, &self.options, serving)?;
        job.run(&model.service)
    }
}
