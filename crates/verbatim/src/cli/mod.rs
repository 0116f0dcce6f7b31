//! The command line. Results go to standard output; logs and progress to standard error.

mod batch;
mod bench;
mod cached;
mod chat;
mod check;
mod compare;
mod draft_vocab;
mod files;
mod info;
mod output_file;
mod replay;
mod run;
mod serve;
mod signals;
mod talk;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tracing::Level;
use tracing::level_filters::LevelFilter;

use self::signals::ExitOnSignal;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

/// `println!` that returns an error where that would panic: when the reader has gone.
macro_rules! say {
    ($($format:tt)*) => {
        std::io::Write::write_fmt(&mut std::io::stdout(), format_args!("{}\n", format_args!($($format)*)))
            .map_err(anyhow::Error::from)
    };
}
use say;

/// An LLM engine and server that gives the same request the same reply, to the last bit.
#[derive(Parser)]
#[command(name = "verbatim", version)]
enum Command {
    /// Serve a model over HTTP
    Serve(serve::Command),
    /// Stream one reply, or chat in the terminal
    Run(run::Command),
    /// Answer a file of requests, and go on where an earlier run stopped
    Batch(batch::Command),
    /// Download a model and verify its files
    Pull(files::Pull),
    /// List the downloaded models that can be loaded
    #[command(visible_alias = "ls")]
    List,
    /// Remove a downloaded model
    Rm(cached::Remove),
    /// Describe a model and say whether it fits in memory, without loading it
    Info(info::Command),
    /// Write a quantised checkpoint in MLX's affine format
    Quantize(files::Quantize),
    /// Time a model's prompts and replies against the hardware's limits
    Bench(bench::Command),
    /// Test that a model's replies are exact on this machine, or with no model, test the device's kernels
    Check(check::Command),
    /// Give a model's perplexity on a text, and how far another model is from it
    Compare(compare::Command),
    /// Check that recorded replies are what their models say
    Replay(replay::Command),
    /// Choose the tokens that a --drafter may guess, from a text
    DraftVocab(draft_vocab::Command),
    /// Print shell completions
    Completions { shell: clap_complete::Shell },
}

/// Exits with 0 on success, 1 on failure, 2 on wrong usage, and 3 for a receipt that cannot be checked here.
pub fn main() -> ExitCode {
    status_of(std::env::args_os()).into()
}

/// As [`main`], for a process whose own arguments are not the command's. The first of `arguments` is the command's name.
pub fn status_of(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    verbatim_host::spare_address_space();
    let command = Command::parse_from(arguments);
    start_log(Level::INFO, matches!(command, Command::Serve(_)));
    match command.run() {
        Ok(()) => 0,
        Err(error) if error.is::<replay::Uncheckable>() => {
            eprintln!("{error}");
            3
        }
        Err(error) => {
            if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != ErrorKind::BrokenPipe) {
                eprintln!("error: {error:#}");
            }
            1
        }
    }
}

/// Logs to standard error, at the level that `VERBATIM_LOG` names or else at `usual`. Only the first call counts.
pub(crate) fn start_log(usual: Level, shows_time: bool) {
    let level = std::env::var("VERBATIM_LOG").ok().and_then(|level| level.parse().ok());
    let level = level.unwrap_or(LevelFilter::from_level(usual));
    let log = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).with_max_level(level);
    drop(if shows_time { log.try_init() } else { log.without_time().try_init() });
}

impl Command {
    fn run(self) -> anyhow::Result<()> {
        let exit_on_signal = ExitOnSignal::if_first_process()?;
        match self {
            Self::Serve(command) => command.run(exit_on_signal),
            Self::Run(command) => command.run(exit_on_signal),
            Self::Batch(command) => command.run(),
            Self::Pull(command) => command.run(),
            Self::List => cached::list(),
            Self::Rm(command) => command.run(),
            Self::Info(command) => command.run(),
            Self::Quantize(command) => command.run(exit_on_signal),
            Self::Bench(command) => command.run(),
            Self::Check(command) => command.run(),
            Self::Compare(command) => command.run(),
            Self::Replay(command) => command.run(),
            Self::DraftVocab(command) => command.run(),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "verbatim", &mut script);
                say!("{}", String::from_utf8_lossy(&script))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_flags_are_consistent() {
        super::Command::command().debug_assert();
    }
}
