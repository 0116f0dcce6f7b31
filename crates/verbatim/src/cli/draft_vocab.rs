//! `verbatim draft-vocab`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use verbatim_chat::Chat;
use verbatim_checkpoint::{Fetch, TextFile};

use super::output_file::{Kind, OutputFile};
use super::say;
use crate::draft_vocab::DraftVocabulary;
use crate::source::Source;
use crate::{WeightOptions, options, progress};

/// The corpus is tokenised in pieces of about this size, which end with a line.
const PIECE_BYTES: usize = 1 << 18;
const KIND: Kind = Kind { name: "a draft vocabulary", telling_field: "verbatim_draft_vocab" };

#[derive(Args)]
pub struct Command {
    /// The model to be served: a folder or a Hugging Face id, of which only the small files are fetched
    model: String,
    /// A UTF-8 text file that resembles the model's replies
    corpus: PathBuf,
    /// The file to write. Only an earlier draft vocabulary is replaced
    out: PathBuf,
    /// How many tokens to keep
    #[arg(long, value_name = "N", value_parser = options::positive, default_value_t = 32768)]
    size: usize,
}

impl Command {
    pub fn run(self) -> Result<()> {
        let is_corpus = self.out.canonicalize().is_ok_and(|out| self.corpus.canonicalize().is_ok_and(|it| it == out));
        ensure!(!is_corpus, "{} is the corpus, and would be overwritten", self.out.display());
        let out = OutputFile::claim(&self.out, KIND)?;
        let source = Source::open(&self.model, &WeightOptions::default(), Fetch::Settings)?;
        let vocabulary = source.model.program.vocabulary();
        let chat = source.chat(None)?;
        let counts = count_tokens(&chat, &self.corpus, vocabulary)
            .with_context(|| format!("cannot count the tokens of {}", self.corpus.display()))?;
        let total: u64 = counts.iter().sum();
        ensure!(total > 0, "{} holds no text", self.corpus.display());

        // Every reply has an end token, and plain text has none.
        let mut ranks = counts.clone();
        chat.end_tokens().iter().for_each(|&token| ranks[token as usize] = u64::MAX);
        let chosen = DraftVocabulary::of_commonest(&ranks, self.size, source.files())?;
        out.write(&(serde_json::to_string(&chosen)? + "\n"))?;
        let covered: u64 = chosen.tokens.iter().map(|&token| counts[token as usize]).sum();
        let (kept, share) = (chosen.tokens.len(), 100.0 * covered as f64 / total as f64);
        say!("kept {kept} of {vocabulary} tokens, which cover {share:.2}% of the corpus's {total}")?;
        say!("sha256 {}", chosen.sha256)
    }
}

/// How an editor saved the text does not count.
fn count_tokens(chat: &Chat, corpus: &Path, vocabulary: usize) -> Result<Vec<u64>> {
    let text = TextFile::read(corpus)?.text.replace("\r\n", "\n");
    let bar = progress::items("counting", text.len());
    let (mut counts, mut rest) = (vec![0; vocabulary], text.as_str());
    while !rest.is_empty() {
        let longest = &rest[..rest.floor_char_boundary(PIECE_BYTES)];
        let piece = longest.rfind('\n').map_or(longest, |end| &longest[..=end]);
        for token in chat.encode_with(piece, false)? {
            if let Some(count) = counts.get_mut(token as usize) {
                *count += 1;
            }
        }
        bar.inc(piece.len() as u64);
        rest = &rest[piece.len()..];
    }
    Ok(counts)
}
