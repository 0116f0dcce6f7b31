//! Shares on one GPU, which exchange through the host. NCCL takes a process for each rank, so the command's tests have it.

use std::thread;

use verbatim_contract::Suite;
use verbatim_cuda::Cuda;
use verbatim_models::Quantization;
use verbatim_program::RankBackend;
use verbatim_ranks::Ranks;

use crate::{altered, assert_passes_where_it_splits, bits_on, tiny_models, wide_at_4_bits};

/// One row, a few, enough for experts to sort them, and too many for a product to leave its sums in parts.
const WIDTHS: [usize; 5] = [260, 1, 7, 1, 20];
const THREADS: usize = 8;

fn ranks(cuda: &Cuda, count: usize, tile: usize) -> Ranks {
    let ranks = (0..count).map(|_| Box::new(cuda.through_host()) as Box<dyn RankBackend>).collect();
    Ranks::new(Box::new(cuda.clone()), ranks).unwrap().with_tile(tile)
}

fn patterns() -> String {
    std::env::var("VERBATIM_CASES").unwrap_or_default()
}

/// Cuts at 5 outputs divide octets, and cuts at 16 divide panels.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_shares_of_the_contracts_subjects_give_the_bits_of_one() {
    let cuda = Cuda::new().unwrap();
    let suite = Suite::new(&cuda).filter(&patterns()).threads(THREADS);
    assert_passes_where_it_splits(&suite.same_bits_on(&[&ranks(&cuda, 2, 5), &ranks(&cuda, 2, 16)], &[20, 1, 7]));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_shares_of_draft_networks_pass_the_gates() {
    let two = ranks(&Cuda::new().unwrap(), 2, 16);
    assert_passes_where_it_splits(&Suite::new(&two).filter("draft").threads(THREADS).run(&|_| {}));
}

/// `VERBATIM_CASES=a,b` keeps the models whose names contain one of the patterns.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_shares_of_models_give_the_bits_of_one() {
    let (cuda, mut models) = (Cuda::new().unwrap(), tiny_models());
    let heads = [("\"num_attention_heads\": 2", "\"num_attention_heads\": 6")];
    models.push(("six heads".to_owned(), altered("qwen3_5_moe", &heads, Some(Quantization::new(4, 32)))));
    models.push(("wide".to_owned(), wide_at_4_bits()));
    models.retain(|(name, _)| patterns().split(',').any(|pattern| name.contains(pattern)));
    assert!(!models.is_empty());
    thread::scope(|scope| {
        for (name, program) in &models {
            let cuda = &cuda;
            scope.spawn(move || {
                let (one, tile) = (bits_on(cuda, program, &WIDTHS), if name == "wide" { 64 } else { 16 });
                for count in [2, 4].into_iter().filter(|&count| program.split(count, tile).is_ok()) {
                    assert!(bits_on(&ranks(cuda, count, tile), program, &WIDTHS) == one, "{name} on {count} ranks");
                    println!("{name} on {count} ranks has the bits of one");
                }
            });
        }
    });
}
