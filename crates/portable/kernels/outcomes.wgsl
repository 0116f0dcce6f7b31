// What the host reads of a pick: an `Outcome`, and then its reported tokens, each with its logprob.

fn outcome_start(pick: u32) -> u32 { return frame.outcomes + pick * OUTCOME_STRIDE; }

// A row with no pick gives token 0 to the next step.
fn report(pick: u32, outcome: Outcome) {
    scratch[frame.tokens + pick] = outcome.token;
    write_outcome(outcome_start(pick), outcome);
}

fn report_failure(pick: u32, status: u32) { report(pick, Outcome(status, 0u, zero(), 0u, zero(), 0u)); }
