//! Recorded hashes of logits and sampled replies, which pin an arithmetic's bits.
//!
//! Each arithmetic id has one file for each set of programs, with a line for each program. The files are append-only,
//! and no code writes to them: a check prints the lines that are missing, to be added at the end. A change that moves a
//! recorded hash needs a new id, and a program that changes needs a new name.

use std::collections::HashMap;
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use rayon::prelude::{IntoParallelRefIterator, ParallelIterator};
use sha2::{Digest, Sha256};
use verbatim_program::{Adjustment, Backend, Outcome, Pick, Program, Sampler, Step};

use crate::gate::Gate;
use crate::gates;
use crate::operands::random_tokens;
use crate::rig::{Rig, Stream};
use crate::subjects::{self, Subject};

/// A model's reply crosses position 256, where pages and attention's spans end.
const PROMPT_TOKENS: usize = 250;
const REPLY_TOKENS: usize = 20;
/// A sampler's subject has no state and very wide rows, so a few of them are enough.
const SAMPLER_PROMPT_TOKENS: usize = 8;
const HASH_BYTES: usize = 12;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Holds named models to the file `{id}{suffix}.txt` in `folder`, with prompts in steps of each of `chunks` rows.
pub fn check_goldens(
    backend: &dyn Backend,
    models: &[(String, Program)],
    chunks: &[usize],
    folder: &Path,
    suffix: &str,
) -> Result<()> {
    let path = folder.join(format!("{}{suffix}.txt", backend.arithmetic()));
    for &chunk in chunks {
        let hash = |(name, program): &(String, Program)| Ok((name.clone(), hash_model(backend, program, chunk)?));
        let computed = models.iter().map(hash).collect::<Result<Vec<_>>>()?;
        compare(&path, &computed).map_err(|cause| format!("on {} in steps of {chunk}: {cause}", backend.describe()))?;
    }
    Ok(())
}

/// Holds the contract's subjects to the file `{id}-subjects.txt` in `folder`. They reach the rules of order that tiny
/// models do not: split sums, later spans, wide norms and large vocabularies. Draft passes are left out, since they
/// decide no reply.
pub fn check_subject_goldens(backend: &dyn Backend, chunk: usize, folder: &Path) -> Result<()> {
    let path = subject_records(backend, folder);
    let mut subjects = subjects::all();
    subjects.retain(|subject| !subject.name.starts_with("draft/"));
    let hash = |subject: &Subject| Ok((subject.name.clone(), hash_subject(backend, subject, chunk)?));
    let computed = subjects.par_iter().map(hash).collect::<Result<Vec<_>>>()?;
    Ok(compare(&path, &computed).map_err(|cause| format!("on {} in steps of {chunk}: {cause}", backend.describe()))?)
}

/// The first subject whose name starts with `prefix` and whose hashes are not the recorded ones. It shows whether the
/// records notice a change to the back end.
pub fn first_moved_subject(backend: &dyn Backend, prefix: &str, folder: &Path) -> Result<Option<String>> {
    const CHUNK: usize = 100;
    let text = fs::read_to_string(subject_records(backend, folder))?;
    let recorded: HashMap<_, _> =
        text.lines().filter_map(|line| line.rsplit_once(' ')).map(|(hashes, name)| (name, hashes)).collect();
    for subject in subjects::all().into_iter().filter(|subject| subject.name.starts_with(prefix)) {
        let &known = recorded.get(subject.name.as_str()).ok_or_else(|| format!("{} is not recorded", subject.name))?;
        if hash_subject(backend, &subject, CHUNK)? != known {
            return Ok(Some(subject.name));
        }
    }
    Ok(None)
}

fn subject_records(backend: &dyn Backend, folder: &Path) -> PathBuf {
    folder.join(format!("{}-subjects.txt", backend.arithmetic()))
}

/// `computed` holds each program's name and hashes. A line of the file is the hashes and then the name.
fn compare(path: &Path, computed: &[(String, String)]) -> std::result::Result<(), String> {
    let text = fs::read_to_string(path).map_err(|cause| format!("{}: {cause}", path.display()))?;
    let mut recorded = HashMap::new();
    for line in text.lines() {
        let (hashes, name) = line.rsplit_once(' ').ok_or_else(|| format!("{line:?} is not a record"))?;
        if recorded.insert(name, hashes).is_some() {
            return Err(format!("{name} is recorded twice in {}", path.display()));
        }
    }
    let (mut changed, mut unrecorded) = (Vec::new(), String::new());
    for (name, hashes) in computed {
        match recorded.remove(name.as_str()) {
            Some(known) if known == hashes => {}
            Some(_) => changed.push(name),
            None => unrecorded += &format!("\n{hashes} {name}"),
        }
    }
    if !changed.is_empty() {
        return Err(format!("{} of {} programs changed their bits: {changed:?}", changed.len(), computed.len()));
    }
    if !recorded.is_empty() {
        return Err(format!("{} records programs that did not run: {:?}", path.display(), recorded.keys()));
    }
    if !unrecorded.is_empty() {
        return Err(format!("these lines are missing from {}:{unrecorded}\n", path.display()));
    }
    Ok(())
}

/// A model's reply is fed back to it, token by token.
fn hash_model(backend: &dyn Backend, program: &Program, chunk: usize) -> Result<String> {
    let tokens = random_tokens(11, PROMPT_TOKENS + 1, program.embedded_tokens());
    let mut run = HashedRun::new(backend, program, 0, PROMPT_TOKENS, chunk)?;
    run.prompt(&tokens[..PROMPT_TOKENS], chunk)?;
    let mut token = tokens[PROMPT_TOKENS];
    for index in 0..REPLY_TOKENS {
        token = run.decode(token, pick(index, program.vocabulary()))??.token;
    }
    Ok(run.hashes())
}

/// A subject's outputs are not tokens of its table, so seeded tokens follow the prompt too.
fn hash_subject(backend: &dyn Backend, subject: &Subject, chunk: usize) -> Result<String> {
    let program = (subject.build)()?;
    if subject.gates.contains(&Gate::Pictures) {
        // They have no picks, so both hashes are of their rows.
        let rows = gates::pictures::rows_on(backend, subject, &program, chunk)?.concat();
        let hash = Sha256::digest(rows.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<u8>>());
        return Ok(vec![const_hex::encode(&hash[..HASH_BYTES]); 2].join(" "));
    }
    let length = if subject.gates.contains(&Gate::Picks) { SAMPLER_PROMPT_TOKENS } else { subject.length };
    let tokens = random_tokens(11, length + REPLY_TOKENS, subject.clean_tokens);
    let mut run = HashedRun::new(backend, &program, subject.start, length, chunk)?;
    run.prompt(&tokens[..length], chunk)?;
    for (index, &token) in tokens[length..].iter().enumerate() {
        run.decode(token, pick(index, program.vocabulary()))??;
    }
    Ok(run.hashes())
}

/// Each kind of sampler in turn, with a penalty on one token.
fn pick(index: usize, vocabulary: usize) -> Pick {
    let hot = Sampler { temperature: 1.3, seed: 7, ..Sampler::GREEDY };
    let samplers = [
        hot,
        Sampler { top_p: 0.6, ..hot },
        Sampler { top_k: 9, ..hot },
        Sampler { min_p: 0.2, ..hot },
        Sampler::GREEDY,
    ];
    let adjustments = vec![Adjustment { token: (index % vocabulary) as u32, repetition: 1.3, offset: 0.5 }];
    Pick { sampler: samplers[index % samplers.len()], adjustments, top_logprobs: 3, ..Pick::default() }
}

/// One stream, with a hash of all its logits and another of its picks with their logprobs.
struct HashedRun {
    rig: Rig,
    stream: Stream,
    logits: Sha256,
    picks: Sha256,
}

impl HashedRun {
    fn new(backend: &dyn Backend, program: &Program, start: usize, prompt: usize, chunk: usize) -> Result<Self> {
        let mut rig = Rig::for_one_stream(backend, program, [chunk, chunk], start + prompt + REPLY_TOKENS)?;
        Ok(Self { stream: rig.open(start), rig, logits: Sha256::new(), picks: Sha256::new() })
    }

    fn prompt(&mut self, tokens: &[u32], chunk: usize) -> Result<()> {
        for tokens in tokens.chunks(chunk) {
            let segment = self.rig.segment(&mut self.stream, tokens, tokens.len());
            for row in self.rig.run(vec![segment])? {
                self.absorb(&row);
            }
        }
        Ok(())
    }

    fn decode(&mut self, token: u32, pick: Pick) -> Result<Outcome> {
        let mut segment = self.rig.segment(&mut self.stream, &[token], 1);
        segment.picks = vec![pick];
        let step = Step { transfers: Vec::new(), segments: vec![segment] };
        self.rig.executor.submit(&step)?;
        let (mut outcomes, logits) = self.rig.collect(&step)?;
        self.absorb(&logits[0]);
        let outcome = outcomes.remove(0);
        if let Ok(picked) = &outcome {
            for (id, logprob) in [(picked.token, picked.logprob)].iter().chain(&picked.top) {
                self.picks.update([id.to_le_bytes(), logprob.to_le_bytes()].concat());
            }
        }
        Ok(outcome)
    }

    fn absorb(&mut self, row: &[f32]) {
        let bytes: Vec<[u8; 4]> = row.iter().map(|logit| logit.to_le_bytes()).collect();
        self.logits.update(bytes.as_flattened());
    }

    fn hashes(self) -> String {
        [self.logits, self.picks].map(|hash| const_hex::encode(&hash.finalize()[..HASH_BYTES])).join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::compare;

    #[test]
    fn a_changed_missing_or_repeated_record_fails() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let check = |text: &str| {
            std::fs::write(&file, text).unwrap();
            compare(file.path(), &[("first".to_owned(), "a b".to_owned())])
        };
        assert_eq!(check("a b first\n"), Ok(()));
        assert!(check("a c first\n").unwrap_err().contains("changed their bits"));
        assert!(check("").unwrap_err().contains("\na b first\n"));
        assert!(check("a b first\nc d second\n").unwrap_err().contains("did not run"));
        assert!(check("a c first\na b first\n").unwrap_err().contains("twice"));
    }
}
