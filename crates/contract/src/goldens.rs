//! Hashes of the logits and sampled replies of some models, in a file named after the arithmetic.
//!
//! A change that moves them needs a new arithmetic id. `VERBATIM_RECORD_GOLDENS=1` writes the file: use it for a new
//! id, or for a new or regenerated model.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

use sha2::{Digest, Sha256};
use verbatim_program::{Adjustment, Backend, Pick, Program, Sampler, Step};

use crate::{Rig, random_tokens};

/// The reply crosses position 256, where pages and attention's spans end.
const PROMPT_TOKENS: usize = 250;
const REPLY_TOKENS: usize = 20;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Holds named programs to their lines of the back end's file in `folder`, with prompts in steps of each of `chunks`
/// rows. When recording, the first of those writes the file.
pub fn check_goldens(
    backend: &dyn Backend,
    models: &[(String, Program)],
    chunks: &[usize],
    folder: &Path,
) -> Result<()> {
    let path = folder.join(format!("{}.txt", backend.arithmetic()));
    for (index, &chunk) in chunks.iter().enumerate() {
        let line = |(name, program): &(String, Program)| Ok(format!("{} {name}", hashes(backend, program, chunk)?));
        let lines = models.iter().map(line).collect::<Result<Vec<_>>>()?;
        if index == 0 && env::var_os("VERBATIM_RECORD_GOLDENS").is_some() {
            fs::create_dir_all(folder)?;
            fs::write(&path, lines.join("\n") + "\n")?;
        }
        let recorded = fs::read_to_string(&path).map_err(|cause| format!("{}: {cause}", path.display()))?;
        let wrong: Vec<_> = lines.iter().filter(|line| !recorded.lines().any(|known| known == *line)).collect();
        if !wrong.is_empty() {
            return Err(format!("not as recorded, on {} in steps of {chunk}: {wrong:?}", backend.describe()).into());
        }
        if lines.len() != recorded.lines().count() {
            return Err(format!("{} records a model that is missing", path.display()).into());
        }
    }
    Ok(())
}

fn pick(index: usize) -> Pick {
    let hot = Sampler { temperature: 1.3, seed: 7, ..Sampler::GREEDY };
    let samplers = [
        hot,
        Sampler { top_p: 0.6, ..hot },
        Sampler { top_k: 9, ..hot },
        Sampler { min_p: 0.2, ..hot },
        Sampler::GREEDY,
    ];
    let adjustments = vec![Adjustment { token: index as u32, repetition: 1.3, offset: 0.5 }];
    Pick { sampler: samplers[index % samplers.len()], adjustments, top_logprobs: 3, ..Pick::default() }
}

/// The hashes of all logits, and of the reply with its logprobs.
fn hashes(backend: &dyn Backend, program: &Program, chunk: usize) -> Result<String> {
    let mut rig = Rig::for_one_stream(backend, program, [chunk, chunk], PROMPT_TOKENS + REPLY_TOKENS)?;
    let (mut stream, mut logits, mut reply) = (rig.open(0), Sha256::new(), Sha256::new());
    let mut absorb = |row: &[f32]| row.iter().for_each(|logit| logits.update(logit.to_le_bytes()));
    let prompt = random_tokens(11, PROMPT_TOKENS + 1, program.embedded_tokens());
    for tokens in prompt[..PROMPT_TOKENS].chunks(chunk) {
        let segment = rig.segment(&mut stream, tokens, tokens.len());
        absorb(&rig.run(vec![segment])?.concat());
    }
    let mut token = prompt[PROMPT_TOKENS];
    for index in 0..REPLY_TOKENS {
        let mut segment = rig.segment(&mut stream, &[token], 1);
        segment.picks = vec![pick(index)];
        let mut outcomes = rig.executor.run(&Step { transfers: Vec::new(), segments: vec![segment] })?;
        let picked = outcomes.pop().ok_or("a pick has no outcome")??;
        absorb(&rig.executor.logits()?);
        token = picked.token;
        for (id, logprob) in [(token, picked.logprob)].into_iter().chain(picked.top) {
            reply.update([id.to_le_bytes(), logprob.to_le_bytes()].concat());
        }
    }
    let hex = |hash: Sha256| hash.finalize()[..12].iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    Ok(format!("{} {}", hex(logits), hex(reply)))
}
