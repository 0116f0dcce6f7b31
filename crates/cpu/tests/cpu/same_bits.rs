//! Every subject of the contract gives the same bits on every instruction set and with any number of threads.

use verbatim_contract::{Rig, Suite, random_tokens};
use verbatim_cpu::{Cpu, Isa};
use verbatim_program::Program;

use crate::{cpu, vector_sets};

/// One step for every height of tile, and one of several tiles.
const WIDTHS: [usize; 7] = [1, 2, 3, 4, 5, 6, 8];

fn bits(cpu: &Cpu, program: &Program) -> Vec<u32> {
    let tokens = random_tokens(5, WIDTHS.iter().sum(), program.embedded_tokens());
    let logits = Rig::for_one_stream(cpu, program, [8, 8], tokens.len()).unwrap().solo(0, &tokens, &WIDTHS).unwrap();
    logits.concat().into_iter().map(|logit| if logit.is_nan() { u32::MAX } else { logit.to_bits() }).collect()
}

#[test]
fn vector_sets_agree_with_scalar() {
    let scalar = cpu(1, Isa::Scalar);
    let others: Vec<_> = vector_sets().into_iter().flat_map(|isa| [cpu(1, isa), cpu(5, isa)]).collect();
    for (name, program) in Suite::programs().unwrap() {
        let wanted = bits(&scalar, &program);
        for other in &others {
            assert!(bits(other, &program) == wanted, "{name} on {} with {} threads", other.isa(), other.threads());
        }
    }
}
