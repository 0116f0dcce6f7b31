//! A constrained reply, or its failure, depends on the grammar and the kept tokens alone.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use verbatim_chat::{Chat, Format, Guide, Rules};

use crate::support::{Random, VOCABULARY, allows, byte_level, folder};

const WORDS: usize = 3000;
const MAX_TOKENS: usize = 40;

type Mask = Option<Arc<[u32]>>;

/// Each token with a hash of the mask that it was picked under, and the failure that ended the reply, if one did.
#[derive(Debug, Default, PartialEq)]
struct Reply {
    steps: Vec<(u32, u64)>,
    failure: Option<String>,
}

struct Model {
    chat: Chat,
    seed: u64,
}

impl Model {
    /// A function of the seed, the place and the mask. It ends only when it must.
    fn pick(&self, place: usize, mask: &Mask) -> Option<u32> {
        let tokens = (0..(WORDS + VOCABULARY) as u32).filter(|token| !self.chat.end_tokens().contains(token));
        let allowed: Vec<u32> = tokens.filter(|&token| allows(mask, token)).collect();
        (place < MAX_TOKENS && !allowed.is_empty()).then(|| Random(self.seed << 16 | place as u64).pick(&allowed))
    }

    /// Adds a token to `reply` under the guide's mask, or ends it.
    fn step(&self, guide: &Guide, reply: &mut Reply) -> Option<u32> {
        let mask = guide.allowed().map_err(|failure| reply.failure = Some(failure)).ok()?;
        let (token, mut hasher) = (self.pick(reply.steps.len(), &mask)?, DefaultHasher::new());
        mask.hash(&mut hasher);
        reply.steps.push((token, hasher.finish()));
        Some(token)
    }

    /// `between` may do anything to the guide between tokens but leave it at another place.
    fn generate(&self, mut guide: Guide, mut between: impl FnMut(&mut Guide, &Reply)) -> Reply {
        let mut reply = Reply::default();
        while let Some(token) = self.step(&guide, &mut reply) {
            guide.consume(token);
            between(&mut guide, &reply);
        }
        reply
    }
}

/// Masks and forced tokens for some drafts, none of which is kept.
fn try_drafts(guide: &Guide, chat: &Chat, random: &mut Random) {
    let mut fork = guide.clone();
    for _ in 0..random.below(4) {
        let Ok(mask) = fork.allowed() else { return };
        let guesses = fork.forced().into_iter().chain((0..200).map(|_| random.below(256 + WORDS) as u32));
        let Some(draft) =
            guesses.filter(|token| !chat.end_tokens().contains(token)).find(|&token| allows(&mask, token))
        else {
            return;
        };
        fork.consume(draft);
    }
}

/// Grammars on both sides of the lexer's and the parser's limits, and one whose rows differ where its lexer does not.
fn grammars() -> Vec<Format> {
    let words =
        [(5, 20), (5, 200), (9, 200), (20, 100)].map(|(letters, count)| format!(r"(\w{{1,{letters}}} ?){{1,{count}}}"));
    let others = [
        "start: e\ne: e e | /[a-z ]/",
        "start: (/[a-m][a-z]*/ \" \" /[a-z]+/ \",\" | /[n-z][a-z]*/ \" \" /[a-z]+/ \";\")+",
    ];
    words.map(Format::Regex).into_iter().chain(others.map(|source| Format::Lark(source.into()))).collect()
}

#[test]
fn a_reply_or_its_failure_is_the_same_plain_drafted_paused_and_replayed() {
    let folder = folder(&[("tokenizer.json", byte_level(WORDS))]);
    let load = || Chat::load(folder.path(), None, WORDS + VOCABULARY).unwrap();
    let (mut model, other_server) = (Model { chat: load(), seed: 0 }, load());
    let (mut whole, mut failed_midway) = (0, 0);
    for format in grammars() {
        let rules = Rules { format: Some(format), ..Rules::default() };
        // The choices of a request, and here the seeds too, begin from one guide.
        let compiled = model.chat.guide(&rules).unwrap().unwrap();
        for seed in 0..2 {
            model.seed = seed;
            let plain = model.generate(compiled.clone(), |_, _| {});
            let mut random = Random(seed);
            let drafted = model.generate(compiled.clone(), |guide, _| try_drafts(guide, &model.chat, &mut random));
            assert_eq!(drafted, plain, "drafted, {rules:?}");

            let pause_after = 1 + random.below(plain.steps.len());
            let paused = model.generate(compiled.clone(), |guide, reply| {
                if reply.steps.len() == pause_after {
                    *guide = compiled.clone();
                    reply.steps.iter().for_each(|&(token, _)| guide.consume(token));
                }
            });
            assert_eq!(paused, plain, "paused, {rules:?}");
            let replayed = model.generate(other_server.guide(&rules).unwrap().unwrap(), |_, _| {});
            assert_eq!(replayed, plain, "replayed, {rules:?}");

            *if plain.failure.is_some() { &mut failed_midway } else { &mut whole } += 1;
        }
    }
    assert!(whole >= 4 && failed_midway >= 6, "the grammars are not near the limits: {whole}, {failed_midway}");
}
