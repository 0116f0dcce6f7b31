//! The sampler, as [`verbatim_program::Pick`] defines it.

use verbatim_program::{NoPick, Pick, Sampler, noise_bits};

/// How far f32 sums and exponentials may move the edge of `top_p` or `min_p`, relatively.
const EDGE_SLACK: f64 = 1e-4;
/// The lead in the race below which f32 logarithms may choose either token.
pub const CLEAR_LEAD: f64 = 1e-3;

/// The token that will stand at `position`, or `None` if rounding may decide it.
pub fn pick(logits: &[f32], pick: &Pick, position: usize) -> Result<Option<u32>, NoPick> {
    if logits.iter().any(|logit| !logit.is_finite()) {
        return Err(NoPick::NonFinite);
    }
    let ranked = ranked(&adjusted(logits, pick));
    let &(best, _) = ranked.first().ok_or(NoPick::NothingAllowed)?;
    if pick.sampler.temperature == 0.0 {
        return Ok(Some(best));
    }
    let [fewest, most] = [-EDGE_SLACK, EDGE_SLACK].map(|slack| admitted(&ranked, &pick.sampler, slack));
    let race = |&(token, x): &(u32, f32)| exponent(x, &ranked, &pick.sampler) + gumbel(&pick.sampler, position, token);
    let times: Vec<f64> = ranked[..most].iter().map(race).collect();
    let winner = (0..most).fold(0, |best, index| if times[index] > times[best] { index } else { best });
    let clear = winner < fewest && (0..most).all(|other| other == winner || times[winner] - times[other] > CLEAR_LEAD);
    Ok(clear.then_some(ranked[winner].0))
}

/// The distribution that a pick samples, as far as rounding leaves it certain.
pub struct Processed {
    /// Each token that may be admitted, with the logarithm of its mass, largest first.
    pub exponents: Vec<(u32, f64)>,
    /// How many of them surely are.
    pub certain: usize,
}

/// `logits` are finite, and `pick` allows some token.
pub fn processed(logits: &[f32], pick: &Pick) -> Processed {
    let ranked = ranked(&adjusted(logits, pick));
    if pick.sampler.temperature == 0.0 {
        return Processed { exponents: vec![(ranked[0].0, 0.0)], certain: 1 };
    }
    let [certain, most] = [-EDGE_SLACK, EDGE_SLACK].map(|slack| admitted(&ranked, &pick.sampler, slack));
    let exponents = ranked[..most].iter().map(|&(token, x)| (token, exponent(x, &ranked, &pick.sampler))).collect();
    Processed { exponents, certain }
}

/// What to subtract from a logit to get its logprob.
pub fn log_total(logits: &[f32]) -> f64 {
    let largest = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    largest + logits.iter().map(|&logit| (f64::from(logit) - largest).exp()).sum::<f64>().ln()
}

/// The tokens above minus infinity, largest first and ties to the lower id.
pub fn ranked(values: &[f32]) -> Vec<(u32, f32)> {
    // Adding zero turns -0 into +0, which it ties with.
    let mut ranked: Vec<_> =
        (0..).zip(values.iter().map(|x| x + 0.0)).filter(|&(_, x)| x > f32::NEG_INFINITY).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    ranked
}

fn adjusted(logits: &[f32], pick: &Pick) -> Vec<f32> {
    let mut values = logits.to_vec();
    for adjustment in &pick.adjustments {
        let x = &mut values[adjustment.token as usize];
        *x = if *x > 0.0 { *x / adjustment.repetition } else { *x * adjustment.repetition } + adjustment.offset;
    }
    if let Some(allowed) = &pick.allowed {
        for (token, x) in values.iter_mut().enumerate() {
            if allowed.get(token / 32).is_none_or(|word| word >> (token % 32) & 1 == 0) {
                *x = f32::NEG_INFINITY;
            }
        }
    }
    values
}

fn exponent(x: f32, ranked: &[(u32, f32)], sampler: &Sampler) -> f64 {
    (f64::from(x) - f64::from(ranked[0].1)) / f64::from(sampler.temperature)
}

/// How many of `ranked` are admitted, with the edges moved outward by `slack`.
fn admitted(ranked: &[(u32, f32)], sampler: &Sampler, slack: f64) -> usize {
    let weight = |x: f32| exponent(x, ranked, sampler).exp();
    let within_top_k = match (sampler.top_k as usize).checked_sub(1).and_then(|last| ranked.get(last)) {
        Some(&(_, least)) => &ranked[..ranked.partition_point(|&(_, x)| x >= least)],
        None => ranked,
    };
    let total: f64 = within_top_k.iter().map(|&(_, x)| weight(x)).sum();
    let (mut count, mut larger_mass) = (0, 0.0);
    for equals in within_top_k.chunk_by(|a, b| a.1 == b.1) {
        let each = weight(equals[0].1);
        let past_top_p = sampler.top_p < 1.0 && larger_mass >= f64::from(sampler.top_p) * (1.0 + slack) * total;
        if count > 0 && (past_top_p || each < f64::from(sampler.min_p) * (1.0 - slack)) {
            break;
        }
        count += equals.len();
        larger_mass += each * equals.len() as f64;
    }
    count
}

pub fn gumbel(sampler: &Sampler, position: usize, token: u32) -> f64 {
    let word = noise_bits(sampler.seed, sampler.choice, position as u32, token / 4)[token as usize % 4];
    let uniform = ((f64::from(word) + 0.5) / 2f64.powi(32)).min(1.0 - 2f64.powi(-24));
    -(-(-uniform).ln_1p()).ln()
}

#[cfg(test)]
mod tests {
    use verbatim_program::{Pick, Sampler};

    fn frequencies(sampler: Sampler) -> [f64; 4] {
        let logits = [0.1f32, 0.4, 0.3, 0.2].map(f32::ln);
        let mut shares = [0.0; 4];
        for position in 0..10_000 {
            if let Ok(Some(token)) = super::pick(&logits, &Pick { sampler, ..Pick::default() }, position) {
                shares[token as usize] += 1e-4;
            }
        }
        shares
    }

    #[test]
    fn picks_follow_the_truncated_distribution() {
        let warm = Sampler { temperature: 1.0, ..Sampler::GREEDY };
        let top_two = [0.0, 4.0 / 7.0, 3.0 / 7.0, 0.0];
        for (sampler, wanted) in [
            (warm, [0.1, 0.4, 0.3, 0.2]),
            (Sampler { top_k: 2, ..warm }, top_two),
            (Sampler { top_p: 0.6, ..warm }, top_two),
            (Sampler { min_p: 0.6, ..warm }, top_two),
        ] {
            let got = frequencies(sampler);
            assert!(got.iter().zip(wanted).all(|(got, wanted)| (got - wanted).abs() < 0.02), "{sampler:?}: {got:?}");
        }
    }
}
