//! The figures of a comparison. Sums are in f64 and in the text's order, so they do not depend on threads.

/// What one or two models made of one token. With one, the figures about the other are zero.
#[derive(Debug, Clone, Copy, Default)]
pub struct Prediction {
    /// Of the token, in nats, for each model.
    losses: [f64; 2],
    kl: f64,
    is_agreed: bool,
}

impl Prediction {
    /// From finite logits. `next` is within both.
    pub fn new(own: &[f32], other: Option<&[f32]>, next: u32) -> Self {
        let own = Softmax::new(own);
        let loss = -own.logprob(next as usize);
        let Some(other) = other.map(Softmax::new) else { return Self { losses: [loss, 0.0], ..Self::default() } };
        let term = |token: usize| own.probability(token) * (own.logprob(token) - other.logprob(token));
        let kl = (0..own.logits.len().min(other.logits.len())).map(term).sum();
        Self { losses: [loss, -other.logprob(next as usize)], kl, is_agreed: own.top == other.top }
    }
}

struct Softmax<'a> {
    logits: &'a [f32],
    /// The likeliest token, with ties to the lower id.
    top: usize,
    /// Relative to that token's.
    masses: Vec<f64>,
    total: f64,
    log_total: f64,
}

impl<'a> Softmax<'a> {
    fn new(logits: &'a [f32]) -> Self {
        let top = (0..logits.len()).fold(0, |top, token| if logits[token] > logits[top] { token } else { top });
        let masses: Vec<f64> =
            logits.iter().map(|&logit| libm::exp(f64::from(logit) - f64::from(logits[top]))).collect();
        let total = masses.iter().sum();
        Self { logits, top, masses, total, log_total: f64::from(logits[top]) + libm::log(total) }
    }

    fn probability(&self, token: usize) -> f64 {
        self.masses[token] / self.total
    }

    fn logprob(&self, token: usize) -> f64 {
        f64::from(self.logits[token]) - self.log_total
    }
}

#[derive(Debug, Default)]
pub struct Tally {
    tokens: usize,
    losses: [f64; 2],
    kl: f64,
    agreed: usize,
}

impl Tally {
    pub fn add(&mut self, predictions: &[Prediction]) {
        for prediction in predictions {
            self.tokens += 1;
            self.losses = [0, 1].map(|model| self.losses[model] + prediction.losses[model]);
            self.kl += prediction.kl;
            self.agreed += usize::from(prediction.is_agreed);
        }
    }

    pub fn tokens(&self) -> usize {
        self.tokens
    }

    pub fn perplexities(&self) -> [f64; 2] {
        self.losses.map(|loss| libm::exp(loss / self.tokens as f64))
    }

    /// The mean divergence of the other model's distribution from the reference's, `sum p ln(p / q)`.
    pub fn kl(&self) -> f64 {
        self.kl / self.tokens as f64
    }

    pub fn top1_agreement(&self) -> f64 {
        self.agreed as f64 / self.tokens as f64
    }
}
