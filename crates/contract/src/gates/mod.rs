//! The properties that a loaded subject must have.

mod accuracy;
pub mod adapters;
mod drafts;
mod invariance;
mod non_finite;
pub mod pictures;
mod reports;
mod rounds;
mod sampler;
mod state;

use crate::gate::Gate;
use crate::report::Checked;
use crate::trial::Trial;

pub fn check(gate: Gate, trial: &mut Trial) -> Checked {
    match gate {
        Gate::Accuracy => accuracy::within_bounds(trial),
        Gate::Closeness => accuracy::close(trial),
        Gate::WideSums => accuracy::exact(trial),
        Gate::Width => invariance::width(trial),
        Gate::Batch => invariance::batch(trial),
        Gate::Fusion => invariance::fusion(trial),
        Gate::Repeat => invariance::repeat(trial),
        Gate::Rollback => state::rollback(trial),
        Gate::Transfer => state::transfer(trial),
        Gate::Restore => state::restore(trial),
        Gate::Reload => state::reload(trial),
        Gate::Guards => state::guards(trial),
        Gate::RunAhead => state::run_ahead(trial),
        Gate::NonFinite => non_finite::reach(trial),
        Gate::Stale => non_finite::stale(trial),
        Gate::Picks => sampler::picks(trial),
        Gate::PickInvariance => sampler::invariance(trial),
        Gate::Reports => reports::processed_and_listed(trial),
        Gate::Adapters => adapters::alone_and_mixed(trial),
        Gate::Release => adapters::release(trial),
        Gate::DraftAccuracy => drafts::within_bounds(trial),
        Gate::DraftCloseness => drafts::close(trial),
        Gate::DraftRunAhead => drafts::run_ahead(trial),
        Gate::Undisturbed => drafts::undisturbed(trial),
        Gate::Pictures => pictures::right_at_any_cut(trial),
    }
}
