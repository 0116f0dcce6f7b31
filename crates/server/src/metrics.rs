//! Prometheus metrics, under vLLM's names where it has one.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use verbatim_core::Reply;
use verbatim_engine::Engine;

type Labelled = Family<[(&'static str, String); 1], Counter>;

pub(crate) struct Metrics {
    registry: Registry,
    successes: Labelled,
    refusals: Labelled,
    first_token: Histogram,
    per_token: Histogram,
    latency: Histogram,
    /// The intake keeps its count here.
    pub(crate) request_bytes: Gauge,
}

impl Metrics {
    pub(crate) fn new(engine: Engine, model: &str) -> Self {
        // The encoder does not escape label values.
        let model = model.replace(|character: char| character.is_control() || "\"\\".contains(character), "_");
        let mut registry = Registry::with_labels([("model_name".into(), model.into())].into_iter());
        registry.register_collector(Box::new(EngineCollector(engine)));
        let mut seconds = |name: &str, help: &str| {
            let histogram = Histogram::new(exponential_buckets(0.001, 2.0, 20));
            registry.register(name, help, histogram.clone());
            histogram
        };
        let first_token = seconds("vllm:time_to_first_token_seconds", "From submission to the first token");
        let per_token =
            seconds("vllm:request_time_per_output_token_seconds", "A request's mean, after its first token");
        let latency = seconds("vllm:e2e_request_latency_seconds", "From submission to the last token");
        let (successes, refusals) = (Labelled::default(), Labelled::default());
        registry.register("vllm:request_success", "Choices of requests that ran to their end", successes.clone());
        registry.register("verbatim:requests_refused", "Requests answered with an error status", refusals.clone());
        let request_bytes = Gauge::default();
        registry.register(
            "verbatim:request_bytes",
            "Bodies in flight, and what is kept of them",
            request_bytes.clone(),
        );
        Self { registry, successes, refusals, first_token, per_token, latency, request_bytes }
    }

    pub(crate) fn observe(&self, reply: &Reply, completed: bool, seconds: f64) {
        if reply.completion_tokens() > 0 {
            self.first_token.observe(reply.time_to_first_token);
        }
        if reply.tokens_per_second > 0.0 {
            self.per_token.observe(reply.tokens_per_second.recip());
        }
        if completed {
            self.latency.observe(seconds);
            for choice in &reply.choices {
                let reason = if choice.is_cut_off() { "length" } else { "stop" };
                self.successes.get_or_create(&[("finished_reason", reason.to_owned())]).inc();
            }
        }
    }

    pub(crate) fn observe_refusal(&self, status: u16) {
        self.refusals.get_or_create(&[("status", status.to_string())]).inc();
    }

    pub(crate) fn encode(&self) -> Result<String, fmt::Error> {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)?;
        Ok(text)
    }
}

struct EngineCollector(Engine);

impl fmt::Debug for EngineCollector {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.statistics().fmt(formatter)
    }
}

impl Collector for EngineCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let now = self.0.statistics();
        let share = |bytes: usize| bytes as f64 / now.pool_bytes.max(1) as f64;
        let gauges = [
            ("vllm:num_requests_running", "Streams that hold state", now.running as f64),
            ("vllm:num_requests_waiting", "Streams that are queued or paused", now.waiting as f64),
            ("vllm:kv_cache_usage_perc", "Share of the state pools held by running streams", share(now.running_bytes)),
            ("verbatim:prompt_cache_bytes", "State held only for later requests", now.cached_bytes as f64),
            ("verbatim:pool_bytes", "Size of the state pools", now.pool_bytes as f64),
        ];
        let counters = [
            ("vllm:prompt_tokens", "Prompt tokens, cached ones included", now.prompt_tokens),
            ("vllm:generation_tokens", "Tokens generated", now.generated_tokens),
            ("vllm:prefix_cache_queries", "Prompt tokens looked up in the cache", now.prompt_tokens),
            ("vllm:prefix_cache_hits", "Prompt tokens taken from the cache", now.cached_tokens),
            ("vllm:spec_decode_num_drafts", "Rounds that verified drafts", now.drafts.rounds),
            ("vllm:spec_decode_num_draft_tokens", "Tokens drafted", now.drafts.drafted),
            ("vllm:spec_decode_num_accepted_tokens", "Drafted tokens that were kept", now.drafts.accepted),
            ("vllm:num_preemptions", "Times that a stream gave up its state", now.pauses),
            ("verbatim:steps", "Engine steps", now.steps),
            ("verbatim:pictures_encoded", "Images, or tiles of them, that the vision tower read", now.pictures),
            ("verbatim:cache_evictions", "Evictions from the prompt cache", now.evictions),
            ("verbatim:choices_failed", "Choices that ended in a fault", now.failed),
        ];
        // A system with no `/proc` has neither of these.
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let resident = [
            ("process_resident_memory_bytes", "Host memory in use", "VmRSS:"),
            ("verbatim:peak_resident_bytes", "The most host memory that was in use", "VmHWM:"),
        ];
        let resident = resident.into_iter().filter_map(|(name, help, key)| Some((name, help, bytes_in(&status, key)?)));
        for (name, help, value) in gauges.into_iter().chain(resident) {
            encode_one(&mut encoder, name, help, &ConstGauge::new(value))?;
        }
        counters
            .into_iter()
            .try_for_each(|(name, help, value)| encode_one(&mut encoder, name, help, &ConstCounter::new(value)))
    }
}

fn bytes_in(status: &str, key: &str) -> Option<f64> {
    let kib = status.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB"))?;
    Some(kib.trim().parse::<f64>().ok()? * 1024.0)
}

fn encode_one(encoder: &mut DescriptorEncoder, name: &str, help: &str, metric: &impl EncodeMetric) -> fmt::Result {
    metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
}
