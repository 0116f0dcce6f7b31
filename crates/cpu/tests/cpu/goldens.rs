//! Hashes of the logits and sampled replies of every tiny model, in a file named after the arithmetic.
//!
//! A change that moves them needs a new arithmetic id. `VERBATIM_RECORD_GOLDENS=1` writes the file: use it for a new
//! id, or for a new or regenerated model.

use std::fs;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use verbatim_contract::{Rig, random_tokens};
use verbatim_cpu::{Cpu, Isa};
use verbatim_models::LoadOptions;
use verbatim_program::{Adjustment, Backend, Pick, Program, Sampler, Step};

use crate::{cpu, vector_sets};

/// The reply crosses into attention's second span.
const PROMPT_TOKENS: usize = 250;
const REPLY_TOKENS: usize = 20;

/// Found from the current folder, so that a copied test binary runs too.
fn root() -> PathBuf {
    let here = std::env::current_dir().unwrap();
    here.ancestors().find(|folder| folder.join("testdata/models").is_dir()).expect("run inside the repository").into()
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
fn hashes(cpu: &Cpu, program: &Program, chunk: usize) -> [String; 2] {
    let mut rig = Rig::for_one_stream(cpu, program, [chunk, chunk], PROMPT_TOKENS + REPLY_TOKENS).unwrap();
    let (mut stream, mut logits, mut reply) = (rig.open(0), Sha256::new(), Sha256::new());
    let mut absorb = |row: &[f32]| row.iter().for_each(|logit| logits.update(logit.to_le_bytes()));
    let mut prompt = random_tokens(11, PROMPT_TOKENS + 1, program.embedded_tokens());
    let mut token = prompt.pop().unwrap();
    for tokens in prompt.chunks(chunk) {
        let segment = rig.segment(&mut stream, tokens, tokens.len());
        absorb(&rig.run(vec![segment]).unwrap().concat());
    }
    for index in 0..REPLY_TOKENS {
        let mut segment = rig.segment(&mut stream, &[token], 1);
        segment.picks = vec![pick(index)];
        let picked =
            rig.executor.run(&Step { transfers: Vec::new(), segments: vec![segment] }).unwrap().remove(0).unwrap();
        absorb(&rig.executor.logits().unwrap());
        token = picked.token;
        for (id, logprob) in [(token, picked.logprob)].into_iter().chain(picked.top) {
            reply.update([id.to_le_bytes(), logprob.to_le_bytes()].concat());
        }
    }
    [logits, reply].map(|hash| hash.finalize()[..12].iter().map(|byte| format!("{byte:02x}")).collect())
}

fn line(cpu: &Cpu, model: &Path, chunk: usize) -> String {
    let program = verbatim_models::load(model, &LoadOptions::default()).unwrap().program;
    let [logits, reply] = hashes(cpu, &program, chunk);
    format!("{logits} {reply} {}", model.file_name().unwrap().display())
}

fn check(cpu: &Cpu, chunk: usize) {
    let mut models: Vec<_> = fs::read_dir(root().join("testdata/models")).unwrap().map(|e| e.unwrap().path()).collect();
    models.retain(|path| path.is_dir());
    models.sort();
    let lines: Vec<_> = models.iter().map(|model| line(cpu, model, chunk)).collect();
    let path = root().join(format!("crates/cpu/tests/goldens/{}.txt", cpu.arithmetic()));
    if std::env::var_os("VERBATIM_RECORD_GOLDENS").is_some() {
        return fs::write(path, lines.join("\n") + "\n").unwrap();
    }
    let recorded = fs::read_to_string(&path).unwrap_or_else(|cause| panic!("{}: {cause}", path.display()));
    let wrong: Vec<_> = lines.iter().filter(|line| !recorded.lines().any(|known| known == *line)).collect();
    assert!(wrong.is_empty(), "not as recorded, on {}: {wrong:#?}", cpu.describe());
    assert_eq!(lines.len(), recorded.lines().count(), "a recorded model is missing");
    println!("{} with {} threads: {} models as recorded", cpu.isa(), cpu.threads(), lines.len());
}

#[test]
fn scalar_gives_the_recorded_bits() {
    check(&cpu(2, Isa::Scalar), 64);
}

#[test]
fn vector_sets_give_the_recorded_bits() {
    for isa in vector_sets() {
        for (threads, chunk) in [(1, PROMPT_TOKENS), (2, 5), (7, 33)] {
            check(&cpu(threads, isa), chunk);
        }
    }
}
