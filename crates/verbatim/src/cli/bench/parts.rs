//! The flags that choose what `bench` times.

use clap::Args;
use verbatim_program::Saturation;

use super::images;
use crate::options::count;

/// Each client of a load is a thread.
const MAX_CLIENTS: usize = 1024;

/// The sizes to time.
#[derive(Debug, Clone, Default, PartialEq, Args)]
#[command(next_help_heading = "Parts (if any is named, only those run)")]
pub struct Parts {
    /// Prompts of these lengths [default: 512, or 512,2048 on a GPU]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = count)]
    pub prefill: Vec<usize>,
    /// Writing this many replies at once [default: 1,4,8, or 1,8,32,128 on a GPU]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = count)]
    pub streams: Vec<usize>,
    /// Checking this many guessed tokens of one reply at once [default: 1,2,4,8,16]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = count)]
    pub widths: Vec<usize>,
    /// Writing one reply after this many tokens
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = count)]
    pub deep: Vec<usize>,
    /// Writing this many replies with top-p, and with logprobs
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = count)]
    pub sampling: Vec<usize>,
    /// Guessing with --drafter and checking, for this many replies [default: 1,8 if there is a drafter]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = count)]
    pub rounds: Vec<usize>,
    /// This many clients, which each send two prompts of about 1,024 tokens
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = clients)]
    pub chat: Vec<usize>,
    /// This many clients, which each take five turns from about 6,000 tokens
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = clients)]
    pub agents: Vec<usize>,
    /// Turning an image of this many pixels, with no resizing, into the model's input
    #[arg(long, value_name = "WxH,..", value_delimiter = ',', value_parser = images::size)]
    pub images: Vec<[usize; 2]>,
}

impl Parts {
    pub fn or_usual(mut self, saturation: Saturation, has_drafter: bool) -> Self {
        if self == Self::default() {
            (self.prefill, self.streams) = match saturation {
                Saturation::FewRows => (vec![512], vec![1, 4, 8]),
                Saturation::HundredsOfRows => (vec![512, 2048], vec![1, 8, 32, 128]),
            };
            self.widths = vec![1, 2, 4, 8, 16];
            self.rounds = if has_drafter { vec![1, 8] } else { Vec::new() };
        }
        let Self { prefill, streams, widths, deep, sampling, rounds, chat, agents, images: _ } = &mut self;
        for sizes in [prefill, streams, widths, deep, sampling, rounds, chat, agents] {
            sizes.retain(|&size| size > 0);
        }
        self
    }

    /// Whether any part times steps of the bare back end. Rounds are measured in those.
    pub fn has_steps(&self) -> bool {
        Self { chat: Vec::new(), agents: Vec::new(), images: Vec::new(), ..self.clone() } != Self::default()
    }
}

fn clients(text: &str) -> Result<usize, String> {
    let clients = text.parse().ok().filter(|&clients| clients <= MAX_CLIENTS);
    clients.ok_or_else(|| format!("expected a whole number up to {MAX_CLIENTS}"))
}
