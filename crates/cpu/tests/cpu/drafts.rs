//! Draft passes and saved state have the same bits on every instruction set. The contract checks their values.

use std::sync::Arc;

use verbatim_contract::{Rig, random_tokens};
use verbatim_cpu::{Cpu, Isa};
use verbatim_program::{
    Attend, Builder, DraftPass, DraftStyle, FloatType, LastKey, Matrix, Outcome, Program, Sampler, Selector, Sight,
    StateUnit, Step, Token, Vector,
};

use crate::{cpu, vector_sets};

const WIDTH: usize = 48;
const HEAD: usize = 24;
const VOCABULARY: usize = 90;
/// The block crosses into attention's second span.
const PROMPT_TOKENS: usize = 253;
const BLOCK: usize = 7;

fn numbers(seed: u64, count: usize) -> Vector {
    random_tokens(seed, count, 2000).into_iter().map(|number| (number as f32 - 1000.0) / 3000.0).collect()
}

fn matrix(seed: u64, rows: usize, columns: usize) -> Matrix {
    Matrix::from_values("random", [rows, columns], FloatType::Bf16, &numbers(seed, rows * columns)).unwrap()
}

/// A target with pages and slots, and a draft pass with every draft op.
fn program(last: LastKey) -> Program {
    let (mut target, table) = (Builder::new(), matrix(1, VOCABULARY, WIDTH));
    let embedded = target.embed(table.clone());
    let hidden = target.conv(embedded, 3, numbers(2, 3 * WIDTH), None);
    let logits = target.linear(hidden, table.clone(), None);
    let cache = target.store([hidden, embedded], HEAD, None);
    target.carry(hidden);

    let mut draft = target.for_next_pass();
    let (embedded, carried) = (draft.embed(table), draft.carried(WIDTH));
    let query = draft.add(embedded, carried);
    let attend = Attend { query, fresh: Some((query, embedded)), cache, scale: 3.0, sinks: None, is_two_way: false };
    let attended = draft.attend_with(attend, Sight { first: 1, last });
    let dynamic = draft.linear(query, matrix(3, 4, WIDTH), None);
    let mixed = draft.segment_conv(attended, dynamic, 2, numbers(4, 2 * WIDTH));
    let subset: Arc<[u32]> = (0..VOCABULARY as u32).step_by(2).collect();
    let scored = draft.linear(mixed, matrix(5, subset.len(), WIDTH), None);
    let spread = draft.spread(scored, subset, VOCABULARY);
    let [predecessors, successors] = [6, 7].map(|seed| matrix(seed, VOCABULARY, WIDTH));
    let selector = Selector { gates: mixed, predecessors, successors, candidates: 5 };
    let program = draft.finish_with_selector(spread, selector).unwrap();
    let style = DraftStyle::Block { rows: BLOCK, mask_token: 0 };
    target.finish(logits).unwrap().with_draft_pass(DraftPass { program, style }).unwrap()
}

/// The block's logits and picks, and then the saved slot and pages.
fn run(cpu: &Cpu, program: &Program) -> (Vec<f32>, Vec<Outcome>, Vec<Vec<u8>>) {
    let mut rig = Rig::for_one_stream(cpu, program, [PROMPT_TOKENS, BLOCK], PROMPT_TOKENS + BLOCK).unwrap();
    let mut stream = rig.open(0);
    let prompt = rig.segment(&mut stream, &random_tokens(8, PROMPT_TOKENS, VOCABULARY), BLOCK);
    rig.run(vec![prompt]).unwrap();
    let mut block = rig.segment(&mut stream, &[0; BLOCK], BLOCK - 1);
    (block.tokens, block.folded) = ((0..BLOCK).map(Token::Picked).collect(), None);
    block.picks[2].sampler = Sampler { temperature: 0.7, ..Sampler::GREEDY };
    let pages = block.pages[0].pages.iter().map(|&page| StateUnit::Page { group: 0, page });
    let units: Vec<_> = pages.chain([StateUnit::Slot(0)]).collect();
    let (step, executor) = (Step { transfers: Vec::new(), segments: vec![block] }, &mut rig.executor);
    executor.submit_draft(&step, 0).unwrap();
    let saved = units.into_iter().map(|unit| executor.save(unit).unwrap()).collect();
    (executor.logits().unwrap(), executor.collect().unwrap().into_picks(), saved)
}

#[test]
fn vector_sets_draft_and_save_as_scalar_does() {
    let mut earlier = Vec::new();
    for last in [LastKey::Own, LastKey::Previous, LastKey::SegmentEnd] {
        let program = program(last);
        let wanted = run(&cpu(1, Isa::Scalar), &program);
        assert!(wanted.1.iter().all(|outcome| outcome.as_ref().is_ok_and(|picked| picked.token % 2 == 0)));
        assert!(!earlier.contains(&wanted.0), "{last:?} has no keys of its own in sight");
        for other in vector_sets().into_iter().flat_map(|isa| [cpu(1, isa), cpu(5, isa)]) {
            assert!(run(&other, &program) == wanted, "{last:?} on {} with {} threads", other.isa(), other.threads());
        }
        earlier.push(wanted.0);
    }
}
