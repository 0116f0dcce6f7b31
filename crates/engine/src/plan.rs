//! Divides one memory budget among weights, scratch and the pools of the target and the drafter.
//!
//! The pools first get what one stream needs to reach the end of the context, which is lowered until that fits. They
//! then grow together, in the proportions in which a typical stream uses them.

use verbatim_program::{Backend, Error, Footprint, Limits, PAGE_TOKENS, PageGroup, Pools, Program, Tower};

use crate::options::{Options, Programs, StartError};

/// The row check takes back this many rows of a step, which the limits must allow.
pub const ROW_CHECK_ROWS: usize = 2;
/// The share of the free memory that is the budget, unless one is given.
const DEFAULT_BUDGET_TENTHS: usize = 9;
/// Scarce memory is divided among the pools as streams of this length would use it.
const TYPICAL_TOKENS: usize = 4096;
/// Slots for each such stream: its own, and two snapshots.
const TYPICAL_SLOTS: usize = 3;
/// Windows of sliding state for each such stream: its own, and a snapshot.
const TYPICAL_WINDOWS: usize = 2;
/// Pools grow in units of a typical stream divided by this.
const GROWTH_PER_STREAM: usize = 16;
/// However much memory there is, the prompt cache gets no more pages in a group, or slots, than this.
const MOST_CACHED_PAGES: usize = 1 << 16;
const MOST_CACHED_SLOTS: usize = 1 << 10;
/// Scoring takes a pick for each row, so this is its chunk when few streams are allowed.
const SCORED_ROWS: usize = 128;
/// Wider steps take scratch and sliding pages and gain a few percent at most, so they are given up before any context is.
const CHUNK_WHEN_SCARCE: usize = 4096;

/// However narrow chunks are, a tower's steps may have this many rows. A picture takes dozens of passes.
const FEWEST_TOWER_ROWS: usize = 64;

/// A trade between the context and the recurrent or sliding states that are sure of room.
struct Trade {
    states: usize,
    shortest_context: usize,
}

/// In order of preference. A few streams and a conversation's snapshots are worth shortening a long context for. A
/// model that cannot hold one short stream does not fit.
const TRADES: [Trade; 2] =
    [Trade { states: 8, shortest_context: TYPICAL_TOKENS }, Trade { states: 1, shortest_context: 256 }];

/// How the memory budget is spent. Sizes count the drafter and the tower too.
#[derive(Debug, Clone, PartialEq)]
pub struct MemoryPlan {
    /// These four are the [`Options`] of the same names, lowered to what fits.
    pub parallel: usize,
    pub context: usize,
    pub prefill_chunk: usize,
    pub prefill_chunk_solo: usize,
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
    pub tower: Option<TowerPlan>,
}

/// A tower's part of the plan. Its pages serve one picture at a time, so they count as scratch.
#[derive(Debug, Clone, PartialEq)]
pub struct TowerPlan {
    pub(crate) limits: Limits,
    pub(crate) pools: Pools,
    pub weight_bytes: usize,
    pub scratch_bytes: usize,
}

impl TowerPlan {
    fn new(backend: &dyn Backend, tower: &Tower, options: &Options, context: usize) -> Result<Self, Error> {
        let (limits, pools) = tower.sizes(options.prefill_chunk_solo.max(FEWEST_TOWER_ROWS), context);
        let footprint = backend.footprint(&tower.program, &limits)?;
        let (weight_bytes, scratch_bytes) = (footprint.weights, footprint.total(&pools) - footprint.weights);
        Ok(Self { limits, pools, weight_bytes, scratch_bytes })
    }
}

/// One model's part of the plan.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ModelPlan {
    pub limits: Limits,
    pub pools: Pools,
    pub footprint: Footprint,
    pub cache_bytes: usize,
}

impl MemoryPlan {
    pub fn total_bytes(&self) -> usize {
        self.weight_bytes + self.scratch_bytes + self.pool_bytes
    }

    /// What the target is loaded with, and then a small model that drafts.
    pub fn loads(&self) -> impl Iterator<Item = (&Limits, &Pools)> {
        self.models.iter().map(|model| (&model.limits, &model.pools))
    }
}

/// What [`Engine::start`](crate::Engine::start) would allocate. It reads no weights.
pub fn plan(backend: &dyn Backend, programs: Programs, options: &Options) -> Result<MemoryPlan, StartError> {
    check_options(options)?;
    check_vocabularies(programs.target, programs.drafter_in_use(options))?;
    check_tower(programs)?;
    let budget = match options.memory_bytes {
        Some(bytes) => bytes,
        None => backend.free_memory()? / 10 * DEFAULT_BUDGET_TENTHS,
    };
    let ample = Sizing::new(backend, programs, options, options.context, TRADES[0].states)?;
    if ample.bytes(0) <= budget {
        return Ok(ample.spend(options, budget));
    }
    let options = &Options {
        prefill_chunk: options.prefill_chunk.min(CHUNK_WHEN_SCARCE),
        prefill_chunk_solo: options.prefill_chunk_solo.min(CHUNK_WHEN_SCARCE),
        ..options.clone()
    };
    let mut needed = 0;
    for Trade { states, shortest_context } in TRADES {
        let sizing_at = |context| Sizing::new(backend, programs, options, context, states);
        let whole = sizing_at(options.context)?;
        if whole.bytes(0) <= budget {
            return Ok(whole.spend(options, budget));
        }
        let shortest = shortest_context.min(options.context);
        needed = sizing_at(shortest)?.bytes(0);
        if needed <= budget {
            let fits = |context| sizing_at(context).is_ok_and(|sizing| sizing.bytes(0) <= budget);
            return Ok(sizing_at(largest(shortest, options.context, fits))?.spend(options, budget));
        }
    }
    Err(StartError::DoesNotFit { needed, budget })
}

fn check_options(options: &Options) -> Result<(), StartError> {
    let ranges = [
        ("parallel", options.parallel, 1..=1 << 16),
        ("context", options.context, 2..=1 << 30),
        ("prefill-chunk", options.prefill_chunk, 1..=1 << 20),
        ("prefill-chunk-solo", options.prefill_chunk_solo, 1..=1 << 20),
        ("max-drafts", options.max_drafts, 0..=255),
        ("doubling-rows", options.doubling_rows, 1..=1 << 16),
        ("tile-rows", options.tile_rows, 1..=1 << 16),
    ];
    for (name, value, range) in ranges {
        if !range.contains(&value) {
            let (low, high) = range.into_inner();
            return Err(StartError::InvalidOption(format!("{name} must be from {low} to {high}, not {value}")));
        }
    }
    if options.disk_cache.is_some() && options.prompt_cache_bytes == Some(0) {
        return Err(StartError::InvalidOption("prompt-cache-disk copies the prompt cache, which is off".to_owned()));
    }
    Ok(())
}

fn check_vocabularies(target: &Program, drafter: Option<&Program>) -> Result<(), StartError> {
    let (vocabulary, embedded) = (target.vocabulary(), target.embedded_tokens());
    if vocabulary > embedded {
        return Err(Error::Unsupported(format!("the model picks from {vocabulary} tokens and reads {embedded}")).into());
    }
    // Models with one tokenizer often pad their tables differently, but never by much.
    match drafter.map(Program::vocabulary) {
        Some(other) if other.abs_diff(vocabulary) > vocabulary / 16 => {
            Err(StartError::Drafter(format!("it has {other} tokens, and the model has {vocabulary}")))
        }
        _ => Ok(()),
    }
}

fn check_tower(Programs { target, tower, .. }: Programs) -> Result<(), Error> {
    let made = tower.and_then(|tower| tower.program.passes().last()).map(Program::vocabulary);
    match made.filter(|&made| Some(made) != target.given_width()) {
        Some(made) => Err(Error::InvalidProgram(format!("the model does not take the tower's rows of {made} columns"))),
        None => Ok(()),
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

/// The largest step that the scheduler will build.
fn limits(options: &Options, tower: Option<&Tower>, context: usize) -> Limits {
    // Such a picture is never cut, and must find room whatever else a step holds.
    let whole_picture = tower.filter(|tower| tower.is_two_way).map_or(0, |tower| tower.most_rows.min(context));
    // Drafts that would make a step five times as long never pay.
    let useful_drafts = options.max_drafts.max(4 * options.doubling_rows);
    let decode_rows = options.parallel + (options.parallel * options.max_drafts).min(useful_drafts);
    let picks = decode_rows.max(SCORED_ROWS.min(options.prefill_chunk_solo)).max(2 * ROW_CHECK_ROWS);
    Limits {
        rows: (options.prefill_chunk_solo.max(decode_rows + options.prefill_chunk) + whole_picture).max(picks),
        picks,
        segments: options.parallel,
        tentative: options.max_drafts.max(ROW_CHECK_ROWS),
        context,
    }
}

/// How many pages or slots a pool wants.
#[derive(Debug, Clone, Copy, Default)]
struct Demand {
    unit_bytes: usize,
    /// Enough for one stream to reach the end of the context.
    least: usize,
    /// What one typical stream uses.
    typical: usize,
    /// Enough for all streams to reach the end of the context, with a full prompt cache.
    most: usize,
}

impl Demand {
    /// The demand of a page group that is sure of room for `states` windows, if it slides.
    fn for_pages(group: PageGroup, unit_bytes: usize, options: &Options, limits: &Limits, states: usize) -> Self {
        // One page more than the rows cover: a shared page is copied before it is released.
        let pages = |tokens: usize| tokens.min(limits.context).div_ceil(PAGE_TOKENS) + 1;
        let most = |per_stream| most_units(per_stream, unit_bytes, MOST_CACHED_PAGES, options);
        let Some(window) = group.window.filter(|&window| window < limits.context) else {
            let longest = pages(limits.context);
            return Self { unit_bytes, least: longest, typical: pages(TYPICAL_TOKENS), most: most(longest) };
        };
        let at_rest = pages(window);
        let while_filling = pages(window + limits.rows) + 1;
        Self {
            unit_bytes,
            least: while_filling + (states - 1) * at_rest,
            typical: TYPICAL_WINDOWS * at_rest.min(pages(TYPICAL_TOKENS)),
            most: most(while_filling),
        }
    }

    fn for_slots(unit_bytes: usize, options: &Options, states: usize) -> Self {
        let most = most_units(1, unit_bytes, MOST_CACHED_SLOTS, options);
        Self { unit_bytes, least: states, typical: TYPICAL_SLOTS, most }
    }

    /// Holds the pool to a device's limit. False if one stream alone needs more.
    fn limit_to(&mut self, largest: usize) -> bool {
        let fits = self.units(0) <= largest;
        self.most = self.most.min(largest);
        fits
    }

    /// The size of the pool when all pools have grown by this much; see [`GROWTH_PER_STREAM`].
    fn units(&self, growth: usize) -> usize {
        (self.typical * growth / GROWTH_PER_STREAM).max(self.least).min(self.most)
    }
}

/// The units that all streams and the prompt cache could use between them.
fn most_units(per_stream: usize, unit_bytes: usize, most_cached: usize, options: &Options) -> usize {
    let cached = options.prompt_cache_bytes.unwrap_or(usize::MAX) / unit_bytes.max(1);
    per_stream * options.parallel + cached.min(most_cached)
}

/// What one model wants, at one context.
struct ModelSizing<'a> {
    program: &'a Program,
    footprint: Footprint,
    /// For each page group.
    pages: Vec<Demand>,
    slots: Demand,
}

impl ModelSizing<'_> {
    fn pools(&self, growth: usize) -> Pools {
        Pools { pages: self.pages.iter().map(|demand| demand.units(growth)).collect(), slots: self.slots.units(growth) }
    }

    fn pool_bytes(&self, growth: usize) -> usize {
        let demands = self.pages.iter().chain([&self.slots]);
        demands.map(|demand| demand.units(growth).saturating_mul(demand.unit_bytes)).fold(0, usize::saturating_add)
    }
}

/// What all the models want, at one context.
struct Sizing<'a> {
    limits: Limits,
    models: Vec<ModelSizing<'a>>,
    tower: Option<TowerPlan>,
    /// False if some pool would have to be larger than the device allows.
    is_possible: bool,
}

impl<'a> Sizing<'a> {
    fn new(
        backend: &dyn Backend,
        programs: Programs<'a>,
        options: &Options,
        context: usize,
        states: usize,
    ) -> Result<Self, Error> {
        let limits = limits(options, programs.tower, context);
        let (mut models, mut is_possible) = (Vec::new(), true);
        for program in [programs.target].into_iter().chain(programs.drafter_in_use(options)) {
            let footprint = backend.footprint(program, &limits)?;
            let groups = program.page_groups().iter().zip(&footprint.page);
            let mut pages: Vec<Demand> =
                groups.map(|(&group, &bytes)| Demand::for_pages(group, bytes, options, &limits, states)).collect();
            let mut slots = match program.folds() {
                [] => Demand::default(),
                _ => Demand::for_slots(footprint.slot, options, states),
            };
            if let Some(largest) = backend.largest_pools(program, &limits) {
                for (demand, largest) in pages.iter_mut().zip(largest.pages).chain([(&mut slots, largest.slots)]) {
                    is_possible &= demand.limit_to(largest);
                }
            }
            models.push(ModelSizing { program, footprint, pages, slots });
        }
        let tower = programs.tower.map(|tower| TowerPlan::new(backend, tower, options, context)).transpose()?;
        if let Some((Tower { program, .. }, TowerPlan { limits, pools, .. })) = programs.tower.zip(tower.as_ref())
            && let Some(largest) = backend.largest_pools(program, limits)
        {
            is_possible &= pools.pages.iter().zip(&largest.pages).all(|(pages, largest)| pages <= largest);
        }
        Ok(Self { limits, models, tower, is_possible })
    }

    fn bytes(&self, growth: usize) -> usize {
        if !self.is_possible {
            return usize::MAX;
        }
        let of_model =
            |model: &ModelSizing| [model.footprint.weights, model.footprint.scratch, model.pool_bytes(growth)];
        let of_tower = self.tower.iter().flat_map(|tower| [tower.weight_bytes, tower.scratch_bytes]);
        self.models.iter().flat_map(of_model).chain(of_tower).fold(0, usize::saturating_add)
    }

    /// Grows all pools together until the budget is spent or none wants more.
    fn spend(self, options: &Options, budget: usize) -> MemoryPlan {
        let growth = largest(0, 1 << 32, |growth| self.bytes(growth) <= budget);
        let mut plan = MemoryPlan {
            parallel: options.parallel,
            context: self.limits.context,
            prefill_chunk: options.prefill_chunk,
            prefill_chunk_solo: options.prefill_chunk_solo,
            budget_bytes: budget,
            weight_bytes: self.models.iter().map(|model| model.footprint.weights).sum(),
            scratch_bytes: self.models.iter().map(|model| model.footprint.scratch).sum(),
            pool_bytes: self.models.iter().map(|model| model.pool_bytes(growth)).sum(),
            bytes_per_token: 0,
            bytes_per_stream: 0,
            models: Vec::new(),
            tower: None,
        };
        if let Some(tower) = self.tower {
            plan.weight_bytes += tower.weight_bytes;
            plan.scratch_bytes += tower.scratch_bytes;
            plan.tower = Some(tower);
        }
        for model in self.models {
            let pools = model.pools(growth);
            if !model.program.folds().is_empty() {
                plan.parallel = plan.parallel.min(pools.slots);
                plan.bytes_per_stream += model.footprint.slot;
            }
            for (group, &page_bytes) in model.program.page_groups().iter().zip(&model.footprint.page) {
                match group.window {
                    None => plan.bytes_per_token += page_bytes / PAGE_TOKENS,
                    Some(window) => plan.bytes_per_stream += page_bytes * (window.min(plan.context) / PAGE_TOKENS + 1),
                }
            }
            // The models divide the prompt cache as they do the pools.
            let share = model.pool_bytes(growth) as f64 / plan.pool_bytes.max(1) as f64;
            let cache_bytes = options.prompt_cache_bytes.map_or(usize::MAX, |bytes| (bytes as f64 * share) as usize);
            plan.models.push(ModelPlan { limits: self.limits, pools, footprint: model.footprint, cache_bytes });
        }
        plan
    }
}
