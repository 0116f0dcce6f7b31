//! Scheduler, state ledger, prompt cache and drafters.
