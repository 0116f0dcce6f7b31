//! `verbatim check`.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use clap::Args;
use verbatim_checkpoint::Fetch;
use verbatim_contract::{Report, Suite, Verdict, check_controls, check_long_prompt, first_differing_op};
use verbatim_engine::{Picture, Prompt, PromptPicture, Workload, check_promises};
use verbatim_program::{Patches, PositionTable, Tower};

use super::say;
use crate::device::Device;
use crate::options::positive;
use crate::ranks::Opened;
use crate::source::{Source, Sources};
use crate::{DeviceOptions, EngineOptions, Precision, WeightOptions, progress};

/// Text that models continue in predictable ways, so that drafts are accepted too.
const PROMPTS: [&str; 4] = [
    "Monday: closed. Tuesday: open from nine to five. Wednesday: open from nine to five. Thursday:",
    "def area(width, height):\n    return width * height\n\n\ndef perimeter(width, height):\n",
    "The lighthouse keeper had not seen a ship for eleven years, and so when the sail appeared, she",
    "Copy this list exactly.\nList: amber, birch, cedar, dune, ember, fjord, grove, heath, inlet, juniper, kelp, \
     larch, marsh, nettle, oak, pine, quartz, reed, slate, thorn, upland, vale, willow, yarrow.\nList: amber,",
];

#[derive(Args)]
pub struct Command {
    /// A folder, a GGUF file or a Hugging Face id. Without it, the device's kernels are checked
    model: Option<String>,
    /// Run only the kernel tests whose names contain one of these
    #[arg(long, value_name = "TEXT,..", conflicts_with = "model")]
    only: Option<String>,
    /// Print every kernel test, and not only those that fail
    #[arg(long, conflicts_with = "model")]
    verbose: bool,
    /// Tokens in each of the model's replies
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(8..), default_value_t = 32)]
    max_tokens: u16,
    /// Only run one prompt of this many tokens, at both --prefill-chunk sizes, and compare the bits
    #[arg(long, value_name = "N", value_parser = positive, requires = "model")]
    prompt_tokens: Option<usize>,
    #[command(flatten)]
    device: DeviceOptions,
    #[command(flatten)]
    weights: WeightOptions,
    #[command(flatten)]
    engine: EngineOptions,
}

impl Command {
    pub fn run(self) -> Result<()> {
        let device = Device::open(&self.device)?;
        match (&self.model, self.prompt_tokens) {
            (Some(model), Some(length)) => self.long_prompt(device, model, length),
            (Some(model), None) => self.promises(device, model),
            (None, _) if self.device.precision == Some(Precision::Checkpoint) => {
                self.kernels(&device.with_fp8_inputs()?)
            }
            (None, _) => self.kernels(&device),
        }
    }

    fn ready(&self, device: Device, name: &str, sources: &Sources) -> Result<Device> {
        let device = device.at_precision(self.device.precision, &sources.target.model.program)?;
        announce(&device)?;
        device.meet_ranks(Opened { name, sources, device: &self.device, weights: &self.weights, engine: &self.engine })
    }

    fn long_prompt(&self, device: Device, model: &str, length: usize) -> Result<()> {
        let sources = Sources::open(model, &self.weights, &self.engine, Fetch::Everything)?;
        let (device, model) = (self.ready(device, model, &sources)?, &sources.target.model);
        let options = self.engine.over(device.engine_defaults(model.context));
        let wide = options.prefill_chunk_solo.min(length);
        let chunks = [wide, self.engine.prefill_chunk.unwrap_or(wide.div_ceil(4)).min(length)];
        ensure!(chunks[0] != chunks[1], "--prefill-chunk and --prefill-chunk-solo cut this prompt alike");
        let report = check_long_prompt(device.backend(), &model.program, length, &chunks)?;
        report.verdicts.iter().try_for_each(|verdict| say!("{verdict}"))?;
        ensure!(report.passed(), "the prompt does not give the same bits at both chunk sizes");
        say!("the same bits at both chunk sizes")
    }

    fn kernels(&self, device: &Device) -> Result<()> {
        announce(device)?;
        let started = Instant::now();
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(12);
        let suite = Suite::new(device.backend()).filter(self.only.as_deref().unwrap_or("")).threads(threads);
        ensure!(!suite.cases().is_empty(), "no case has such a name; `check --verbose` shows them all");
        let controls = if self.only.is_none() { device.controls()? } else { Vec::new() };
        let bar = progress::items("checking", suite.cases().len() + controls.len());
        let observe = |verdict: &Verdict| {
            bar.inc(1);
            if self.verbose || verdict.failure.is_some() {
                let _ = bar.suspend(|| say!("{verdict}"));
            }
        };
        let (cases, faults) = (suite.run(&observe), check_controls(&controls, threads, &observe));
        bar.finish_and_clear();
        let score = |report: &Report| {
            format!("{} of {}", report.verdicts.len() - report.failures().count(), report.verdicts.len())
        };
        let seconds = started.elapsed().as_secs_f64();
        say!("{} cases pass, and {} planted faults are caught, in {seconds:.0} s", score(&cases), score(&faults))?;
        ensure!(cases.passed(), "the kernel contract does not hold");
        ensure!(faults.failures().next().is_none(), "a planted fault was not caught");
        if matches!(device, Device::Portable(_)) && self.only.is_none() {
            // One id covers every driver, so this one must give the twin's bits. There is a step for each kernel of products.
            let twin = Device::twin_of(&device.backend().arithmetic(), &self.device)?;
            let report = Suite::new(&*twin).threads(threads).same_bits_on(&[device.backend()], &[1, 3, 9, 70]);
            say!("against the CPU twin, {report}")?;
            ensure!(report.passed(), "this GPU does not compute the bits of its arithmetic");
        }
        Ok(())
    }

    fn promises(&self, device: Device, model: &str) -> Result<()> {
        let sources = Sources::open(model, &self.weights, &self.engine, Fetch::Everything)?;
        let device = self.ready(device, model, &sources)?;
        let options = self.engine.over(device.engine_defaults(sources.target.model.context));
        let mut workload = workload(&sources.target, self.max_tokens.into())?;
        workload.prompts.extend(sources.tower().map(prompt_with_a_picture));
        let report = check_promises(device.backend(), sources.programs(), &options, &workload)?;
        say!("{report}")?;
        if report.passed() {
            return Ok(());
        }
        let tokens = Vec::from_iter(workload.prompts.iter().flat_map(|prompt| prompt.tokens.iter().copied()));
        match first_differing_op(device.backend(), &sources.target.model.program, &tokens[..tokens.len().min(100)])? {
            Some(op) => bail!("a promise does not hold. The first op that differs is {op}"),
            None => bail!("a promise does not hold, though every op gives one stream the same bits at each width"),
        }
    }
}

fn announce(device: &Device) -> Result<()> {
    say!("{}, arithmetic {}", device.backend().describe(), device.backend().arithmetic())
}

fn workload(source: &Source, reply_tokens: usize) -> Result<Workload> {
    let program = &source.model.program;
    let chat = source.chat(None)?;
    Ok(match PROMPTS.iter().map(|text| chat.encode(text).map(Prompt::from)).collect() {
        Ok(prompts) => Workload { prompts, reply_tokens },
        Err(_) => {
            Workload::random(program.vocabulary().min(program.embedded_tokens()), &[1, 17, 70, 130], reply_tokens)
        }
    })
}

/// A small picture of stripes, between a few tokens.
fn prompt_with_a_picture(tower: &Tower) -> Prompt {
    const BLOCKS_ALONG_A_SIDE: usize = 3;
    const TEXT: [u32; 3] = [5, 6, 7];
    let Patches { side, block_side, positions } = tower.patches;
    let blocks = if let PositionTable::Exact { side } = positions { side / block_side } else { BLOCKS_ALONG_A_SIDE };
    let pixels = blocks * block_side * side;
    let picture = Picture::new(pixels, pixels, (0..3 * pixels * pixels).map(|index| (index % 251) as u8).collect());
    let tokens = [&TEXT[..], &vec![0; blocks * blocks], &TEXT].concat();
    Prompt { pictures: [PromptPicture { start: TEXT.len(), picture: picture.into() }].into(), ..tokens.into() }
}
