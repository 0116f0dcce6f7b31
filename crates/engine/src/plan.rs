//! Divides one memory budget among weights, scratch and the pools of the target and the drafter.

use verbatim_program::{Backend, Error, Footprint, Limits, PAGE_TOKENS, Pools, Program};

use crate::row_check::PROBED_ROWS;
use crate::{Options, Programs, StartError};

/// A model that cannot hold this many tokens does not fit.
const SMALLEST_CONTEXT: usize = 256;
/// Scarce memory is divided among the pools as streams of this length would use it.
const TYPICAL_TOKENS: usize = 4096;
/// Slots for each such stream: its own, and two snapshots.
const TYPICAL_SLOTS: usize = 3;
/// Recurrent or sliding states worth shortening a long context for: a few streams and a conversation's snapshots.
const COMFORTABLE_STATES: usize = 8;
/// However much memory there is, the prompt cache gets no more pages in a group, or slots, than this.
const MOST_CACHED: [usize; 2] = [1 << 16, 1 << 10];
/// Scoring takes a pick for each row, so this is its chunk when few streams are allowed.
const SCORED_ROWS: usize = 128;

/// How the memory budget is spent. Sizes count the drafter too.
#[derive(Debug, Clone, PartialEq)]
pub struct Plan {
    pub parallel: usize,
    pub context: usize,
    pub budget_bytes: usize,
    pub weight_bytes: usize,
    pub scratch_bytes: usize,
    /// Pages and slots, which running streams and the prompt cache share.
    pub pool_bytes: usize,
    /// What each token of a stream adds, in layers with full attention.
    pub bytes_per_token: usize,
    /// What a stream holds besides: recurrent state, and sliding windows once they are full.
    pub bytes_per_stream: usize,
    /// The target's, then the drafter's.
    pub(crate) models: Vec<ModelPlan>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ModelPlan {
    pub limits: Limits,
    pub pools: Pools,
    pub footprint: Footprint,
    pub cache_bytes: usize,
}

impl Plan {
    pub fn total_bytes(&self) -> usize {
        self.weight_bytes + self.scratch_bytes + self.pool_bytes
    }
}

/// What [`Engine::start`](crate::Engine::start) would allocate. It reads no weights.
pub fn plan(backend: &dyn Backend, programs: Programs, options: &Options) -> Result<Plan, StartError> {
    check(programs, options)?;
    let programs: Vec<_> = [programs.target].into_iter().chain(programs.drafter_in_use(options)).collect();
    let budget = match options.memory_bytes {
        Some(bytes) => bytes,
        None => backend.free_memory()? / 10 * 9,
    };
    let size = |context, states| Sizing::new(backend, &programs, options, context, states);
    let mut needed = 0;
    for (states, shortest) in [(COMFORTABLE_STATES, TYPICAL_TOKENS), (1, SMALLEST_CONTEXT)] {
        let whole = size(options.context, states)?;
        if whole.bytes(0) <= budget {
            return Ok(whole.fill(&programs, options, budget));
        }
        let shortest = shortest.min(options.context);
        needed = size(shortest, states)?.bytes(0);
        if needed <= budget {
            let fits = |context| size(context, states).is_ok_and(|sizing| sizing.bytes(0) <= budget);
            return Ok(size(largest(shortest, options.context, fits), states)?.fill(&programs, options, budget));
        }
    }
    Err(StartError::DoesNotFit { needed, budget })
}

fn check(programs: Programs, options: &Options) -> Result<(), StartError> {
    let ranges = [
        ("parallel", options.parallel, 1, 1 << 16),
        ("context", options.context, 2, 1 << 30),
        ("prefill-chunk", options.prefill_chunk, 1, 1 << 20),
        ("prefill-chunk-solo", options.prefill_chunk_solo, 1, 1 << 20),
        ("max-drafts", options.max_drafts, 0, 255),
        ("doubling-rows", options.doubling_rows, 1, 1 << 16),
    ];
    if let Some((name, value, low, high)) = ranges.into_iter().find(|(_, n, low, high)| !(low..=high).contains(&n)) {
        return Err(StartError::InvalidOption(format!("{name} must be from {low} to {high}, not {value}")));
    }
    if options.disk_cache.is_some() && options.prompt_cache_bytes == Some(0) {
        return Err(StartError::InvalidOption("prompt-cache-disk copies the prompt cache, which is off".to_owned()));
    }
    let (vocabulary, embedded) = (programs.target.vocabulary(), programs.target.embedded_tokens());
    if vocabulary > embedded {
        return Err(Error::Unsupported(format!("the model picks from {vocabulary} tokens and reads {embedded}")).into());
    }
    // Models with one tokenizer often pad their tables differently, but never by much.
    match programs.drafter_in_use(options).map(Program::vocabulary) {
        Some(other) if other.abs_diff(vocabulary) > vocabulary / 16 => {
            Err(StartError::Drafter(format!("it has {other} tokens, and the model has {vocabulary}")))
        }
        _ => Ok(()),
    }
}

/// The largest number from `low` to `high` that `fits`, given that `low` does.
fn largest(mut low: usize, mut high: usize, fits: impl Fn(usize) -> bool) -> usize {
    while low < high {
        let middle = low + (high - low).div_ceil(2);
        if fits(middle) { low = middle } else { high = middle - 1 }
    }
    low
}

fn limits(options: &Options, context: usize) -> Limits {
    let drafts = (options.parallel * options.max_drafts).min(options.max_drafts.max(4 * options.doubling_rows));
    let picks = (options.parallel + drafts).max(SCORED_ROWS.min(options.prefill_chunk_solo)).max(2 * PROBED_ROWS);
    Limits {
        rows: options.prefill_chunk_solo.max(options.parallel + drafts + options.prefill_chunk).max(picks),
        picks,
        segments: options.parallel,
        tentative: options.max_drafts.max(PROBED_ROWS),
        context,
    }
}

/// How many pages or slots a pool wants.
#[derive(Debug, Clone, Copy)]
struct Demand {
    unit_bytes: usize,
    /// Enough for one stream to reach the end of the context.
    least: usize,
    typical: usize,
    /// Enough for all streams to, with a full prompt cache.
    most: usize,
}

impl Demand {
    /// With memory for `sixteenths` of a typical stream.
    fn count(&self, sixteenths: usize) -> usize {
        (self.typical * sixteenths / 16).min(self.most).max(self.least)
    }
}

/// The demands of each model's page groups and then its slots, at one context.
struct Sizing {
    limits: Limits,
    models: Vec<(Footprint, Vec<Demand>)>,
}

impl Sizing {
    fn new(
        backend: &dyn Backend,
        programs: &[&Program],
        options: &Options,
        context: usize,
        states: usize,
    ) -> Result<Self, Error> {
        let limits = limits(options, context);
        let cache_bytes = options.prompt_cache_bytes.unwrap_or(usize::MAX);
        let demand = |unit_bytes: usize, [least, typical, longest]: [usize; 3], most_cached: usize| {
            let most = longest * options.parallel + (cache_bytes / unit_bytes.max(1)).min(most_cached);
            Demand { unit_bytes, least: least.min(most), typical, most }
        };
        // One page more than the rows cover: a shared page is copied before it is released.
        let pages = |tokens: usize| tokens.min(context).div_ceil(PAGE_TOKENS) + 1;
        let mut models = Vec::new();
        for program in programs {
            let footprint = backend.footprint(program, &limits)?;
            let groups = program.page_groups().iter().zip(&footprint.page).map(|(group, &bytes)| {
                let counts = match group.window.filter(|&window| window < context) {
                    None => [pages(context), pages(TYPICAL_TOKENS), pages(context)],
                    Some(window) => {
                        let (resting, filling) = (pages(window), pages(window + limits.rows) + 1);
                        [filling + (states - 1) * resting, 2 * resting.min(pages(TYPICAL_TOKENS)), filling]
                    }
                };
                demand(bytes, counts, MOST_CACHED[0])
            });
            let slots = match program.folds() {
                [] => Demand { unit_bytes: 0, least: 0, typical: 0, most: 0 },
                _ => demand(footprint.slot, [states, TYPICAL_SLOTS, 1], MOST_CACHED[1]),
            };
            let demands = groups.chain([slots]).collect();
            models.push((footprint, demands));
        }
        Ok(Self { limits, models })
    }

    fn pools(demands: &[Demand], sixteenths: usize) -> Pools {
        let mut pages: Vec<_> = demands.iter().map(|demand| demand.count(sixteenths)).collect();
        Pools { slots: pages.pop().unwrap_or(0), pages }
    }

    fn pool_bytes(demands: &[Demand], sixteenths: usize) -> usize {
        demands.iter().map(|demand| demand.count(sixteenths).saturating_mul(demand.unit_bytes)).fold(0, saturating_sum)
    }

    fn bytes(&self, sixteenths: usize) -> usize {
        let of_model = |(footprint, demands): &(Footprint, Vec<Demand>)| {
            [footprint.weights, footprint.scratch, Self::pool_bytes(demands, sixteenths)]
        };
        self.models.iter().flat_map(of_model).fold(0, saturating_sum)
    }

    /// Grows all pools together until the budget is spent or none wants more.
    fn fill(self, programs: &[&Program], options: &Options, budget: usize) -> Plan {
        let sixteenths = largest(0, 1 << 32, |sixteenths| self.bytes(sixteenths) <= budget);
        let mut plan = Plan {
            parallel: options.parallel,
            context: self.limits.context,
            budget_bytes: budget,
            weight_bytes: self.models.iter().map(|(footprint, _)| footprint.weights).sum(),
            scratch_bytes: self.models.iter().map(|(footprint, _)| footprint.scratch).sum(),
            pool_bytes: self.models.iter().map(|(_, demands)| Self::pool_bytes(demands, sixteenths)).sum(),
            bytes_per_token: 0,
            bytes_per_stream: 0,
            models: Vec::new(),
        };
        for (program, (footprint, demands)) in programs.iter().zip(self.models) {
            let pools = Self::pools(&demands, sixteenths);
            if !program.folds().is_empty() {
                plan.parallel = plan.parallel.min(pools.slots);
                plan.bytes_per_stream += footprint.slot;
            }
            for (group, &page) in program.page_groups().iter().zip(&footprint.page) {
                match group.window {
                    None => plan.bytes_per_token += page / PAGE_TOKENS,
                    Some(window) => plan.bytes_per_stream += page * (window.min(plan.context) / PAGE_TOKENS + 1),
                }
            }
            let share = Self::pool_bytes(&demands, sixteenths) as f64 / plan.pool_bytes.max(1) as f64;
            let cache_bytes = options.prompt_cache_bytes.map_or(usize::MAX, |bytes| (bytes as f64 * share) as usize);
            plan.models.push(ModelPlan { limits: self.limits, pools, footprint, cache_bytes });
        }
        plan
    }
}

fn saturating_sum(sum: usize, bytes: usize) -> usize {
    sum.saturating_add(bytes)
}
