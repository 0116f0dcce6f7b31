//! What each rank holds, reads and sends.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs};

use verbatim_models::{LoadOptions, Quantization};
use verbatim_program::{Arithmetic, Backend, Builder, FloatType, Limits, Matrix, Node, Op, Order, Pools, Program};

use crate::{cpu, ranks, tiny, wide_at_4_bits};

const LIMITS: Limits = Limits { rows: 8, picks: 8, segments: 1, tentative: 4, context: 64 };

/// What each rank takes of one CPU's weights, of its first group's page, and of its slot.
fn fractions(program: &Program, count: usize) -> Vec<[f64; 3]> {
    let whole = cpu().footprint(program, &LIMITS).unwrap();
    let fraction = |(part, whole): (usize, usize)| part as f64 / whole.max(1) as f64;
    let shares = ranks(count).footprints(program, &LIMITS).unwrap().into_iter();
    shares
        .map(|it| [(it.weights, whole.weights), (it.page[0], whole.page[0]), (it.slot, whole.slot)].map(fraction))
        .collect()
}

#[test]
fn a_rank_holds_only_its_share() {
    assert_eq!(fractions(&wide_at_4_bits(), 2), [[0.5, 0.5, 0.0]; 2]);
    // Its head is tied to its embedding, and stays so.
    assert_eq!(fractions(&tiny("qwen3"), 2), [[0.5, 0.5, 0.0]; 2]);
    // Every rank has the routers, and a whole panel for its few step sizes.
    for [weights, page, slot] in fractions(&tiny("nemotron_h"), 2) {
        assert!((0.5..0.53).contains(&weights) && [page, slot] == [0.5; 2], "{weights} {page} {slot}");
    }
    // Two ranks have a copy of each cache head, and of its projections.
    for [weights, page, _] in fractions(&tiny("llama"), 4) {
        assert!((0.25..0.3).contains(&weights) && page == 0.5, "{weights} {page}");
    }
}

#[test]
fn the_ranks_together_read_each_weight_once() {
    let (program, read) = (tiny("llama"), AtomicUsize::new(0));
    let count = |bytes: usize| _ = read.fetch_add(bytes, Ordering::Relaxed);
    ranks(2).load(&program, &LIMITS, &Pools { pages: vec![1], slots: 0 }, &count).unwrap();
    assert_eq!(read.into_inner(), program.matrices().into_iter().map(Matrix::stored_bytes).sum::<usize>());
}

/// The width of each exchange's output.
fn exchanges_of(share: &Program) -> Vec<usize> {
    let exchanges = |node: &&Node| matches!(&node.op, Op::Share(op) if op.most_sent() > 0);
    share.nodes().iter().filter(exchanges).map(|node| node.width).collect()
}

/// Those of the first of two ranks.
fn exchanges(name: &str) -> Vec<usize> {
    exchanges_of(&tiny(name).share(0, 2, 16).unwrap())
}

#[test]
fn a_step_makes_the_exchanges_that_the_manual_gives() {
    let (hidden, heads, feed_forward, shared_expert, vocabulary) = (64, 128, 128, 64, 256);
    // A mixture's first exchange is listed by the columns that this rank goes on to make.
    let expert = hidden / 2;
    let step = |layers: &[&[usize]]| [vec![hidden], layers.concat(), vec![vocabulary]].concat();
    let dense: &[usize] = &[heads, hidden, feed_forward, hidden];
    assert_eq!(exchanges("llama"), step(&[dense; 2]));
    assert_eq!(exchanges("qwen3_5"), step(&[dense; 3]));
    assert_eq!(exchanges("qwen3_moe"), step(&[dense, &[heads, hidden, expert, hidden]]));
    assert_eq!(exchanges("qwen3_5_moe"), step(&[&[heads, hidden, expert, shared_expert, hidden][..]; 2]));
}

/// On CUDA this product is one chain, and a matrix of half its outputs would be four.
#[test]
fn a_share_has_the_orders_of_the_whole() {
    let zeros = |rows: usize| Matrix::from_values("w", [rows, 1024], FloatType::Bf16, &vec![0.0; rows * 1024]).unwrap();
    let orders_of_products = |program: &Program| {
        let orders = Arithmetic::CUDA_1.stamp(program);
        let products = program.values().filter(|(_, node)| matches!(node.op, Op::Linear { .. }));
        products.map(|(value, node)| (node.width, orders.of(value))).collect::<Vec<_>>()
    };
    let [half, whole] = [1536, 3072].map(|outputs| {
        let mut builder = Builder::new();
        let embedded = builder.embed(zeros(2));
        let product = builder.linear(embedded, zeros(outputs), None);
        builder.finish(product).unwrap()
    });
    assert_eq!(orders_of_products(&half), [(1536, Order::Product { parts: 4 })]);
    for share in whole.split(2, 64).unwrap() {
        assert_eq!(orders_of_products(&share), [(1536, Order::Product { parts: 1 })]);
    }
}

#[test]
fn a_count_that_a_model_cannot_take_is_refused_with_those_that_it_can() {
    for (name, count, wanted) in [
        ("llama", 5, "5 ranks for this model, which takes 1 to 4: each needs one of a layer's heads"),
        ("qwen3_5", 4, "which takes 1 to 2"),
    ] {
        let refusal = ranks(count).footprint(&tiny(name), &LIMITS).unwrap_err().to_string();
        assert!(refusal.contains(wanted), "{refusal}");
    }
}

#[test]
fn a_share_does_not_load_alone() {
    let share = tiny("llama").split(2, 16).unwrap().remove(0);
    let refusal = cpu().load(&share, &LIMITS, &Pools::default(), &|_| {}).err().unwrap();
    assert!(refusal.to_string().contains("goes with an exchange"), "{refusal}");
}

/// What every rank keeps a copy of stays small at full size.
#[test]
#[ignore = "needs the publishers' configs, in the folder that VERBATIM_CONFIGS names"]
fn published_models_are_divided() {
    let root = PathBuf::from(env::var("VERBATIM_CONFIGS").unwrap());
    let bytes = |program: &Program| program.matrices().into_iter().map(Matrix::stored_bytes).sum::<usize>() as f64;
    for config in [
        "Llama-3.1-8B/config.json",
        "Qwen3.8-Flash-Next/config.reconstructed.json",
        "GLM-5.3-Flash/config.reconstructed.json",
    ] {
        let folder = tempfile::tempdir().unwrap();
        fs::copy(root.join(config), folder.path().join("config.json")).unwrap();
        let options = LoadOptions { quantization: Some(Quantization::new(4, 64)), random_weights: true };
        let program = verbatim_models::load(folder.path(), &options).unwrap().program;
        // Flash Next's experts have ten tiles, so two of four ranks get three.
        for (count, most) in [(2, 0.52), (4, 0.31)] {
            let share = program.share(count - 1, count, 64).unwrap();
            let (fraction, exchanges) = (bytes(&share) / bytes(&program), exchanges_of(&share).len());
            println!("{config} on {count} ranks: {fraction:.3} of the weights, and {exchanges} exchanges");
            assert!(fraction < most);
        }
    }
}
