use std::sync::Arc;

use super::oracle::language;
use super::rig::{LAYOUTS, RECURRENT, SLIDING};
use crate::scripted::backend::{PAGE_BYTES, SLOT_BYTES};
use crate::scripted::script::{Layout, Scripted, TARGET};
use crate::{MemoryPlan, Options, Programs, StartError};

fn plan(layout: Layout, drafter_vocabulary: Option<usize>, options: &Options) -> Result<MemoryPlan, StartError> {
    let target = layout.program(TARGET, 1000);
    let drafter = drafter_vocabulary.map(|vocabulary| layout.program("drafter", vocabulary));
    crate::plan(
        &Scripted::new(Arc::new(language)),
        Programs { target: &target, drafter: drafter.as_ref(), tower: None },
        options,
    )
}

fn with_pages(pages: usize) -> Options {
    Options { memory_bytes: Some(pages * PAGE_BYTES), ..Options::for_gpu(8192) }
}

#[test]
fn a_scarce_budget_is_spent_and_never_passed() {
    for layout in LAYOUTS {
        for (pages, drafter) in [(40, None), (100, Some(1000)), (700, None), (3000, Some(990))] {
            let plan = plan(layout, drafter, &with_pages(pages)).unwrap();
            let allocated: usize = plan.models.iter().map(|model| model.footprint.total(&model.pools)).sum();
            assert_eq!(allocated, plan.total_bytes());
            assert!((pages * 7 / 10..=pages).contains(&(allocated / PAGE_BYTES)), "{plan:?}");
        }
    }
}

#[test]
fn context_and_parallel_are_lowered_to_what_fits() {
    assert_eq!(plan(Layout::DENSE, None, &with_pages(11)).unwrap().context, 640);
    let recurrent = plan(RECURRENT, None, &with_pages(1000)).unwrap();
    assert_eq!((recurrent.context, recurrent.parallel), (8192, recurrent.models[0].pools.slots));
    assert_eq!(plan(RECURRENT, None, &with_pages(100_000)).unwrap().parallel, 256);
    let refusal = StartError::DoesNotFit { needed: 5 * PAGE_BYTES + SLOT_BYTES, budget: 8 * PAGE_BYTES };
    assert_eq!(plan(RECURRENT, None, &with_pages(8)), Err(refusal));
}

#[test]
fn wide_steps_are_given_up_before_the_context_is() {
    let sliding = Layout { full: false, ..SLIDING };
    let shape = |pages| plan(sliding, None, &with_pages(pages)).map(|plan| (plan.context, plan.prefill_chunk_solo));
    assert_eq!([shape(200), shape(120)], [Ok((8192, 8192)), Ok((8192, 4096))]);
}

#[test]
fn an_ample_budget_buys_only_what_the_caps_can_use() {
    let options = Options { parallel: 2, prompt_cache_bytes: Some(0), ..with_pages(usize::MAX / 2 / PAGE_BYTES) };
    let plan = plan(RECURRENT, None, &options).unwrap();
    assert_eq!(plan.pool_bytes, 2 * (129 * PAGE_BYTES + SLOT_BYTES));
    assert_eq!((plan.bytes_per_token, plan.bytes_per_stream), (PAGE_BYTES / 64, SLOT_BYTES));
}

#[test]
fn a_misfit_is_named() {
    let foreign = plan(SLIDING, Some(500), &with_pages(1000)).unwrap_err();
    assert_eq!(foreign.to_string(), "the drafter does not fit the model: it has 500 tokens, and the model has 1000");
    let no_rows = plan(SLIDING, None, &Options { prefill_chunk: 0, ..with_pages(1000) }).unwrap_err();
    assert!(no_rows.to_string().starts_with("prefill-chunk must be from 1"));
}
