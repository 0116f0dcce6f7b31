//! A [`Masker`] computes a stream's masks on a thread of its own, so that a slow grammar holds up no other stream.
//!
//! The engine thread asks for the next mask as soon as it has a token, and waits for it only briefly when it builds the
//! next step. A stream whose mask is late sits that step out.

mod cursor;

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, SyncSender, channel, sync_channel};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::event::Failure;
pub use cursor::{Cursor, HeavyWork, Mask, Outlook, SharedConstraint, allows};

/// Work for a masker's thread. Each job has its own channel back, so a late answer goes nowhere.
enum MaskJob {
    /// Wakes the `asker` when it has answered.
    Advance {
        tokens: Vec<u32>,
        answer: SyncSender<TimedOutlook>,
        asker: Thread,
    },
    TryDrafts {
        drafts: Vec<u32>,
        deadline: Instant,
        answer: SyncSender<Vec<Mask>>,
    },
}

struct TimedOutlook {
    outlook: Result<Outlook, Failure>,
    finished: Instant,
}

enum NextMask {
    Asked { at: Instant, answer: Receiver<TimedOutlook> },
    Known(Result<Outlook, Failure>),
}

/// The engine thread's end of a stream's constraint. Its thread ends when it is dropped.
pub struct Masker {
    jobs: Sender<MaskJob>,
    next: NextMask,
    /// Whether the last mask took longer than the engine waits. The next is then not waited for, and gets no drafts.
    is_slow: bool,
}

impl Masker {
    /// Starts the thread, and asks for the mask of the reply's first token.
    pub fn start(constraint: SharedConstraint, wants_drafts: bool) -> Self {
        let (jobs, inbox) = channel();
        let serve = move || serve(Cursor::new(&constraint, wants_drafts), inbox);
        let next = match thread::Builder::new().name("constraint".to_owned()).spawn(serve) {
            Ok(_detached) => ask(&jobs, Vec::new()),
            Err(error) => NextMask::Known(Err(Failure::Engine(format!("no thread for the constraint: {error}")))),
        };
        Self { jobs, next, is_slow: false }
    }

    /// Asks for the mask after the reply's newest `tokens`.
    pub fn advance(&mut self, tokens: Vec<u32>) {
        self.next = ask(&self.jobs, tokens);
    }

    /// Waits for the next mask until `patience` has passed since it was asked for. False if it is still to come.
    pub fn wait(&mut self, patience: Duration) -> Result<bool, Failure> {
        if let NextMask::Asked { at, answer } = &self.next {
            let time_left = if self.is_slow { Duration::ZERO } else { patience.saturating_sub(at.elapsed()) };
            match answer.recv_timeout(time_left) {
                Ok(TimedOutlook { outlook, finished }) => {
                    self.is_slow = finished.duration_since(*at) > patience;
                    self.next = NextMask::Known(outlook);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Failure::Engine("the constraint's thread panicked".to_owned()));
                }
            }
        }
        match &self.next {
            NextMask::Asked { .. } => Ok(false),
            NextMask::Known(Ok(_)) => Ok(true),
            NextMask::Known(Err(failure)) => Err(failure.clone()),
        }
    }

    /// What is known about the next token, once [`wait`](Self::wait) has returned true.
    pub fn outlook(&self) -> Option<&Outlook> {
        match &self.next {
            NextMask::Known(outlook) => outlook.as_ref().ok(),
            NextMask::Asked { .. } => None,
        }
    }

    pub fn takes_drafts(&self) -> bool {
        !self.is_slow && self.outlook().is_some_and(|outlook| outlook.takes_drafts)
    }

    /// Asks for the masks after `drafts`, for as many as can be begun within `patience`. `None` if the first is forbidden.
    pub fn try_drafts(&self, drafts: &[u32], patience: Duration) -> Option<DraftMasks> {
        if !allows(&self.outlook()?.mask, *drafts.first()?) {
            return None;
        }
        let (answer, masks) = sync_channel(1);
        let deadline = Instant::now() + patience;
        self.jobs.send(MaskJob::TryDrafts { drafts: drafts.to_vec(), deadline, answer }).ok()?;
        Some(DraftMasks { masks, give_up_at: deadline + patience })
    }
}

/// Masks that a masker's thread is working on.
pub struct DraftMasks {
    masks: Receiver<Vec<Mask>>,
    give_up_at: Instant,
}

impl DraftMasks {
    /// The mask after each draft that may be verified: none, if they are late.
    pub fn wait(self) -> Vec<Mask> {
        self.masks.recv_timeout(self.give_up_at.saturating_duration_since(Instant::now())).unwrap_or_default()
    }
}

fn ask(jobs: &Sender<MaskJob>, tokens: Vec<u32>) -> NextMask {
    let (sender, answer) = sync_channel(1);
    let at = Instant::now();
    // If the thread is gone then so is the sender, which `wait` reports.
    drop(jobs.send(MaskJob::Advance { tokens, answer: sender, asker: thread::current() }));
    NextMask::Asked { at, answer }
}

/// A masker's thread. An answer that cannot be sent is one that nobody waits for any more.
fn serve(mut cursor: Result<Cursor, Failure>, jobs: Receiver<MaskJob>) {
    for job in jobs {
        match job {
            MaskJob::Advance { tokens, answer, asker } => {
                let outlook = match &mut cursor {
                    Ok(cursor) => cursor.advance(&tokens),
                    Err(failure) => Err(failure.clone()),
                };
                drop(answer.send(TimedOutlook { outlook, finished: Instant::now() }));
                asker.unpark();
            }
            MaskJob::TryDrafts { drafts, deadline, answer } => {
                if let Ok(cursor) = &mut cursor {
                    drop(answer.send(cursor.try_drafts(&drafts, deadline)));
                }
            }
        }
    }
}
