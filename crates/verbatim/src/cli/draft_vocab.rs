//! `verbatim draft-vocab`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use verbatim_chat::Chat;
use verbatim_checkpoint::Fetch;

use super::say;
use crate::draft_vocab::DraftVocabulary;
use crate::source::Source;
use crate::{WeightOptions, options, progress};

/// The corpus is tokenised in pieces of about this size, which end with a line.
const PIECE_BYTES: u64 = 1 << 18;

#[derive(Args)]
pub struct Command {
    /// The target: a folder or a Hugging Face id, of which only the small files are fetched
    model: String,
    /// A UTF-8 text file that resembles the model's replies
    corpus: PathBuf,
    /// The file to write
    out: PathBuf,
    /// How many tokens to keep
    #[arg(long, value_name = "N", value_parser = options::positive, default_value_t = 32768)]
    size: usize,
}

impl Command {
    pub fn run(self) -> Result<()> {
        let is_corpus = self.out.canonicalize().is_ok_and(|out| self.corpus.canonicalize().is_ok_and(|it| it == out));
        ensure!(!is_corpus, "{} is the corpus, and would be overwritten", self.out.display());
        let Source { folder, model } = Source::open(&self.model, &WeightOptions::default(), Fetch::Settings)?;
        let vocabulary = model.program.vocabulary();
        let chat = Chat::load(&folder, None, vocabulary)?;
        let counts = count_tokens(&chat, &self.corpus, vocabulary)
            .with_context(|| format!("cannot count the tokens of {}", self.corpus.display()))?;
        let total: u64 = counts.iter().sum();
        ensure!(total > 0, "{} holds no text", self.corpus.display());

        // Every reply has an end token, and plain text has none.
        let mut ranks = counts.clone();
        chat.end_tokens().iter().for_each(|&token| ranks[token as usize] = u64::MAX);
        let chosen = DraftVocabulary::of_commonest(&ranks, self.size, &folder)?;
        fs::write(&self.out, serde_json::to_string(&chosen)? + "\n")
            .with_context(|| format!("cannot write {}", self.out.display()))?;
        let covered: u64 = chosen.tokens.iter().map(|&token| counts[token as usize]).sum();
        let (kept, share) = (chosen.tokens.len(), 100.0 * covered as f64 / total as f64);
        say!("kept {kept} of {vocabulary} tokens, which cover {share:.2}% of the corpus's {total}")?;
        say!("sha256 {}", chosen.sha256)
    }
}

/// How an editor saved the text does not count.
fn count_tokens(chat: &Chat, corpus: &Path, vocabulary: usize) -> Result<Vec<u64>> {
    let mut reader = BufReader::new(File::open(corpus)?);
    let bar = progress::items("counting", reader.get_ref().metadata()?.len() as usize);
    let (mut counts, mut text, mut line) = (vec![0; vocabulary], String::new(), Vec::new());
    loop {
        line.clear();
        let read = reader.by_ref().take(PIECE_BYTES).read_until(b'\n', &mut line)?;
        // A line that was too long may have been cut inside a character.
        while str::from_utf8(&line).is_err_and(|error| error.error_len().is_none()) {
            ensure!(reader.by_ref().take(1).read_to_end(&mut line)? > 0, "it ends inside a character");
        }
        bar.inc(line.len() as u64);
        text += &str::from_utf8(&line).context("it is not UTF-8")?.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        if read == 0 || text.len() as u64 >= PIECE_BYTES {
            for token in chat.encode_with(&text, false)? {
                counts.get_mut(token as usize).into_iter().for_each(|count| *count += 1);
            }
            text.clear();
        }
        if read == 0 {
            return Ok(counts);
        }
    }
}
