//! Ends a text at its first stop string, in time that is linear in the text however many stops there are.

use std::collections::VecDeque;
use std::sync::Arc;

use aho_corasick::automaton::{Automaton, StateID};
use aho_corasick::nfa::noncontiguous::NFA;
use aho_corasick::{Anchored, MatchKind};

/// Some stop strings, as an automaton that all the choices of a request share.
struct StopSet {
    stops: Vec<String>,
    automaton: NFA,
    start: StateID,
    /// For each state, the length of the beginning of a stop that it stands for.
    depths: Vec<usize>,
}

impl StopSet {
    fn new(stops: Vec<String>) -> Self {
        // Up to the first match all kinds agree, and this one keeps a single match in each state.
        let automaton = NFA::builder().match_kind(MatchKind::LeftmostLongest).prefilter(false).build(&stops);
        let automaton = automaton.expect("stop strings are far under the automaton's 2 GiB");
        let start = automaton.start_state(Anchored::No).expect("this automaton has both kinds of start");
        let mut depths = Vec::new();
        for stop in &stops {
            let mut state = start;
            for (byte, depth) in stop.bytes().zip(1..) {
                state = automaton.next_state(Anchored::No, state, byte);
                depths.resize(depths.len().max(state.as_usize() + 1), 0);
                depths[state.as_usize()] = depth;
            }
        }
        Self { stops, automaton, start, depths }
    }
}

/// How far one text has got in one set of stops.
struct Search {
    set: Arc<StopSet>,
    state: StateID,
    /// For each byte that may yet be part of a stop, how many bytes were printed before it.
    places: VecDeque<usize>,
}

impl Search {
    fn new(set: Arc<StopSet>) -> Self {
        Self { state: set.start, places: VecDeque::new(), set }
    }

    /// If `byte` ends a stop: the place where the longest such begins, and the stop.
    fn step(&mut self, byte: u8, place: usize) -> Option<(usize, String)> {
        let StopSet { stops, automaton, depths, .. } = &*self.set;
        self.state = automaton.next_state(Anchored::No, self.state, byte);
        self.places.push_back(place);
        let depth = depths.get(self.state.as_usize()).copied().unwrap_or(0);
        self.places.drain(..self.places.len() - depth);
        automaton.is_match(self.state).then(|| {
            let stop = &stops[automaton.match_pattern(self.state, 0).as_usize()];
            (self.places[depth - stop.len()], stop.clone())
        })
    }

    /// Goes on as if `stop`, which has just ended, had not been one. Another may begin inside it.
    fn pass_over(&mut self, stop: &str) {
        let StopSet { automaton, depths, start, .. } = &*self.set;
        let state_after = |tail: &[u8]| {
            let step = |state, &byte: &u8| Some(automaton.next_state(Anchored::No, state, byte));
            tail.iter().try_fold(*start, |state, byte| step(state, byte).filter(|&next| !automaton.is_match(next)))
        };
        self.state = (1..stop.len()).find_map(|skipped| state_after(&stop.as_bytes()[skipped..])).unwrap_or(*start);
        self.places.drain(..self.places.len() - depths.get(self.state.as_usize()).copied().unwrap_or(0));
    }

    /// As [`step`](Self::step). A stop that ends while the search `is_muted` does not count.
    fn step_unless(&mut self, is_muted: bool, byte: u8, place: usize) -> Option<(usize, String)> {
        let found = self.step(byte, place)?;
        if is_muted {
            self.pass_over(&found.1);
        }
        (!is_muted).then_some(found)
    }
}

/// Holds back only the text that may be the beginning of a stop.
#[derive(Default)]
pub(super) struct Stops {
    /// All the stops, in the printed text.
    printed: Option<Search>,
    /// The stops that hold a control token, in the text together with the tokens that are not printed. Other stops
    /// must not see those: `end` does not stop at `<|end|>`.
    marked: Option<Search>,
    held: String,
    /// How many bytes came before `held`.
    released: usize,
    hit: Option<String>,
    /// Whether the text ends after its stop, and not before it.
    pub(super) keeps_stop: bool,
    /// Whether stops are passed over for now.
    pub(super) is_muted: bool,
}

impl Stops {
    pub(super) fn new(stops: &[String], holds_control: impl Fn(&str) -> bool) -> Self {
        let search = |stops: Vec<String>| (!stops.is_empty()).then(|| Search::new(Arc::new(StopSet::new(stops))));
        Self {
            printed: search(stops.iter().filter(|stop| !stop.is_empty()).cloned().collect()),
            marked: search(stops.iter().filter(|stop| holds_control(stop)).cloned().collect()),
            ..Self::default()
        }
    }

    /// The same stops, for a text that has not begun.
    pub(super) fn fresh(&self) -> Self {
        let fresh = |search: &Search| Search::new(search.set.clone());
        Self {
            printed: self.printed.as_ref().map(fresh),
            marked: self.marked.as_ref().map(fresh),
            keeps_stop: self.keeps_stop,
            is_muted: self.is_muted,
            ..Self::default()
        }
    }

    pub(super) fn hit(&self) -> Option<&str> {
        self.hit.as_deref()
    }

    pub(super) fn watches_control_tokens(&self) -> bool {
        self.marked.is_some()
    }

    /// Takes printed text, and gives the text that is now known to come before any stop.
    pub(super) fn push(&mut self, text: &str) -> String {
        if self.hit.is_some() {
            return String::new();
        }
        let start = self.released + self.held.len();
        self.held.push_str(text);
        let found = text.bytes().zip(start..).find_map(|(byte, place)| {
            let searches = self.printed.iter_mut().chain(&mut self.marked);
            let (start, stop) = searches.filter_map(|search| search.step_unless(self.is_muted, byte, place)).min()?;
            Some((if self.keeps_stop { place + 1 } else { start }, stop))
        });
        self.release(found)
    }

    /// As [`push`](Self::push), for a token or a marker that is not printed.
    pub(super) fn push_unprinted(&mut self, bytes: &[u8]) -> String {
        let Some(search) = self.marked.as_mut().filter(|_| self.hit.is_none()) else { return String::new() };
        let place = self.released + self.held.len();
        let found = bytes.iter().find_map(|&byte| search.step_unless(self.is_muted, byte, place));
        self.release(found.map(|(start, stop)| (if self.keeps_stop { place } else { start }, stop)))
    }

    /// Gives what is held. No stop can begin before here.
    pub(super) fn flush(&mut self) -> String {
        let held = std::mem::take(&mut self.held);
        *self = Self { hit: self.hit.take(), ..self.fresh() };
        held
    }

    /// `found` has the place where the text ends, and the stop that ends it.
    fn release(&mut self, found: Option<(usize, String)>) -> String {
        if let Some((end, stop)) = found {
            self.hit = Some(stop);
            self.held.truncate(end - self.released);
            return std::mem::take(&mut self.held);
        }
        let undecided = self.printed.iter().chain(&self.marked).filter_map(|search| search.places.front()).min();
        let length = undecided.map_or(self.held.len(), |place| place - self.released);
        self.released += length;
        self.held.drain(..length).collect()
    }
}
