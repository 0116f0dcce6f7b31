//! A service, with what the server notes about its requests.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};

use verbatim_core::{Generation, Service};

use crate::metrics::Metrics;

/// Most names of ignored fields and tools that are logged, and so remembered.
const MAX_IGNORED: usize = 256;

pub(crate) struct Served {
    pub(crate) service: Service,
    pub(crate) metrics: Metrics,
    ignored: Mutex<HashSet<String>>,
}

impl Served {
    pub(crate) fn new(service: Service) -> Self {
        let metrics = Metrics::new(service.engine().clone(), &service.profile().name);
        Self { service, metrics, ignored: Mutex::default() }
    }

    /// Logs each of these the first time that it comes.
    pub(crate) fn note_ignored(&self, ignored: &[String]) {
        for what in ignored {
            let mut seen = self.ignored.lock().unwrap_or_else(PoisonError::into_inner);
            if seen.len() < MAX_IGNORED && seen.insert(what.clone()) {
                tracing::info!("ignoring {what}");
            }
        }
    }
}

/// A generation that is logged and counted when it is dropped.
pub(crate) struct Observed {
    pub(crate) generation: Generation,
    pub(crate) served: Arc<Served>,
    pub(crate) route: &'static str,
}

impl Drop for Observed {
    /// The one line that a request leaves in the log, which holds none of its text.
    fn drop(&mut self) {
        let Self { generation, served, route } = self;
        let (reply, seconds) = (generation.reply(), generation.seconds());
        let outcome = match generation.failure() {
            // The problem may quote the request's text.
            Some(verbatim_core::Error::Invalid { field, .. }) => format!("failed (for {field})"),
            Some(failure) => format!("failed ({failure})"),
            None if generation.is_done() => "done".to_owned(),
            None => "cancelled".to_owned(),
        };
        served.metrics.observe(reply, generation.is_done(), seconds);
        tracing::info!(
            "{route} {outcome} in {seconds:.2} s: {} prompt tokens ({} cached), {} generated ({} from drafts), {:.1} a second",
            reply.prompt_tokens,
            reply.cached_tokens,
            reply.completion_tokens(),
            reply.drafts.accepted,
            reply.tokens_per_second,
        );
    }
}
