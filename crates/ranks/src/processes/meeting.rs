//! How ranks find each other, and make sure that they would compute one model.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use verbatim_program::{Error, Program, RankBackend, Result};

use super::connection::Connection;
use super::messages::{Order, Report};
use super::wire::{self, FrameReader, FrameWriter, Side};
use crate::alarm::Alarm;
use crate::executor::spawn;
use crate::patience::PATIENCE;

/// The environment variable that users put the key in.
pub const KEY_VARIABLE: &str = "VERBATIM_RANK_KEY";
/// Whoever records a meeting can try keys at leisure.
const SHORTEST_KEY: usize = 16;
/// A rank may have to fetch and hash hundreds of gigabytes before it comes.
const MEETING_TIME: Duration = Duration::from_secs(30 * 60);
const PAUSE_BETWEEN_TRIES: Duration = Duration::from_millis(50);
const MOST_INTRODUCTION_BYTES: u64 = 1 << 16;

/// Where rank 0 listens, and the key that all ranks share.
#[derive(Clone)]
pub struct Meeting {
    address: SocketAddr,
    key: String,
}

/// What must be equal on all ranks, by the names that users know.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Facts {
    named: BTreeMap<String, String>,
    /// A hash of every op and small weight. It catches what no name covers.
    programs: String,
}

/// A model as one rank has opened it.
pub struct OpenModel {
    pub facts: Facts,
    /// All that rank 0 may load, in the same order on every rank.
    pub programs: Vec<Program>,
}

/// A follower's first frame. Rank 0 answers with an empty one, which shows that it has the key too.
#[derive(Serialize, Deserialize)]
struct Introduction {
    rank: usize,
    facts: Facts,
}

impl Facts {
    /// Those that this crate knows: the count of ranks, the arithmetic, and the `programs` that may be loaded.
    pub fn new(ranks: usize, backend: &dyn RankBackend, programs: &[Program]) -> Self {
        struct Hashing(blake3::Hasher);
        impl Write for Hashing {
            fn write_str(&mut self, text: &str) -> fmt::Result {
                self.0.update(text.as_bytes());
                Ok(())
            }
        }
        let mut hashing = Hashing(blake3::Hasher::new());
        for program in programs {
            // Whether a program takes adapters is rank 0's choice at each load.
            write!(hashing, "{:?}", program.clone().with_adapters()).expect("hashing does not fail");
        }
        let facts = Self { named: BTreeMap::new(), programs: hashing.0.finalize().to_string() };
        facts.with("--tp", ranks).with("the arithmetic", backend.arithmetic())
    }

    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.named.insert(name.to_owned(), value.to_string());
        self
    }

    /// Names each way in which `rank`'s facts differ from these, which are rank 0's.
    pub(super) fn difference(&self, rank: usize, theirs: &Self) -> Option<String> {
        let value =
            |facts: &Self, name| facts.named.get(name).map_or("unset".into(), |it| it.escape_debug().to_string());
        let mut differences = Vec::new();
        for name in self.named.keys().chain(theirs.named.keys()).collect::<BTreeSet<_>>() {
            let (here, there) = (value(self, name), value(theirs, name));
            if here != there {
                differences.push(format!("{} ({there} on rank {rank}, {here} on rank 0)", name.escape_default()));
            }
        }
        if differences.is_empty() && self.programs != theirs.programs {
            differences.push("the ops that it has built from the model's files and its flags".to_owned());
        }
        (!differences.is_empty()).then(|| format!("rank {rank} differs from rank 0 in {}", differences.join("; ")))
    }
}

impl Meeting {
    /// Beyond loopback there must be a `key`.
    pub fn new(address: SocketAddr, key: Option<&str>) -> Result<Self> {
        // A key that is read from a file often ends in a line break on only some machines.
        let key = key.unwrap_or_default().trim();
        if key.len() < SHORTEST_KEY && !(key.is_empty() && address.ip().is_loopback()) {
            return Err(Error::Rank(format!(
                "ranks that meet at {} need the same {KEY_VARIABLE}, of at least {SHORTEST_KEY} characters, such as \
                 `openssl rand -hex 16` prints",
                address.ip()
            )));
        }
        Ok(Self { address, key: key.to_owned() })
    }

    /// A free loopback port and a fresh key, for ranks that rank 0 starts itself.
    pub fn private() -> Result<Self> {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).map_err(|cause| Error::Rank(format!("cannot make a key: {cause}")))?;
        Ok(Self { address: ([127, 0, 0, 1], 0).into(), key: blake3::Hash::from_bytes(secret).to_string() })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    /// Rank 0's side.
    pub fn listen(self) -> Result<Lobby> {
        let bind = || -> io::Result<_> {
            let listener = TcpListener::bind(self.address)?;
            listener.set_nonblocking(true)?;
            Ok((listener.local_addr()?, listener))
        };
        let (address, listener) =
            bind().map_err(|cause| Error::Rank(format!("rank 0 cannot listen on {}: {cause}", self.address)))?;
        Ok(Lobby { meeting: Self { address, ..self }, listener, alarm: Alarm::default() })
    }

    /// A follower's side. If it is `patient`, it waits for rank 0 to start.
    pub(super) fn join(&self, rank: usize, facts: Facts, patient: bool) -> Result<Connection<Report, Order>> {
        let failed =
            |cause: String| Error::Rank(format!("rank {rank} cannot join rank 0 at {}: {cause}", self.address));
        let started = Instant::now();
        let stream = loop {
            match TcpStream::connect_timeout(&self.address, PATIENCE) {
                Ok(stream) => break stream,
                Err(_) if patient && started.elapsed() < MEETING_TIME => thread::sleep(PAUSE_BETWEEN_TRIES),
                Err(cause) => return Err(failed(cause.to_string())),
            }
        };
        let (mut writer, mut reader) =
            wire::open(stream, Side::Follower, &self.key).map_err(|cause| failed(cause.to_string()))?;
        let welcomed = writer.write(&Introduction { rank, facts }).and_then(|()| reader.read::<()>(0));
        welcomed.map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof => failed(format!("it hung up, as it does unless {KEY_VARIABLE} is the same")),
            _ => failed(cause.to_string()),
        })?;
        Connection::start((writer, reader), [rank, 0], &Alarm::default())
    }
}

/// Rank 0's open port, until all ranks have come.
pub struct Lobby {
    meeting: Meeting,
    listener: TcpListener,
    alarm: Alarm,
}

impl Lobby {
    /// With the port that was taken.
    pub fn meeting(&self) -> &Meeting {
        &self.meeting
    }

    /// That of the ranks that meet here. Raising it ends the wait for them.
    pub fn alarm(&self) -> &Alarm {
        &self.alarm
    }

    /// Waits for ranks 1 to `ranks - 1`, and returns their connections in order. One that has the key and other `facts`
    /// ends the meeting for all. Whoever lacks the key changes nothing.
    pub(super) fn gather(self, ranks: usize, facts: &Facts) -> Result<Vec<Connection<Order, Report>>> {
        let (started, (arrivals, arrived)) = (Instant::now(), mpsc::channel());
        let mut connections = BTreeMap::new();
        while let Some(missing) = (1..ranks).find(|rank| !connections.contains_key(rank)) {
            self.alarm.check()?;
            if started.elapsed() > MEETING_TIME {
                return Err(self.alarm.raise(format!("rank {missing} did not come within {MEETING_TIME:?}")));
            }
            if let Ok((stream, address)) = self.listener.accept() {
                // On a thread of its own, so that a silent caller holds up nobody.
                let (key, arrivals) = (self.meeting.key.clone(), arrivals.clone());
                spawn("verbatim-greet".to_owned(), move || match greet(stream, &key) {
                    Ok(arrival) => drop(arrivals.send(arrival)),
                    Err(cause) => tracing::warn!("ignoring a connection from {}: {cause}", address.ip()),
                })?;
            }
            let Ok((Introduction { rank, facts: theirs }, frames)) = arrived.recv_timeout(PAUSE_BETWEEN_TRIES) else {
                continue;
            };
            let connection = Connection::start(frames, [0, rank], &self.alarm)?;
            if let Some(difference) = facts.difference(rank, &theirs) {
                return Err(self.alarm.raise(difference));
            }
            if !(1..ranks).contains(&rank) || connections.contains_key(&rank) {
                return Err(self.alarm.raise(format!("two processes were started with --rank {rank}")));
            }
            connections.insert(rank, connection);
        }
        Ok(connections.into_values().collect())
    }
}

fn greet(stream: TcpStream, key: &str) -> io::Result<(Introduction, (FrameWriter, FrameReader))> {
    // On some systems it inherits the listener's mode.
    stream.set_nonblocking(false)?;
    let (mut writer, mut reader) = wire::open(stream, Side::Leader, key)?;
    let introduction = reader.read(MOST_INTRODUCTION_BYTES)?;
    writer.write(&())?;
    Ok((introduction, (writer, reader)))
}

#[cfg(test)]
mod tests {
    use super::Meeting;

    /// Nothing is opened here.
    #[test]
    fn beyond_loopback_ranks_need_a_long_key() {
        let takes = |address: &str, key| Meeting::new(address.parse().unwrap(), key).is_ok();
        let long = Some("0123456789abcdef");
        assert!(takes("127.0.0.1:1", None) && takes("[::1]:1", Some("")) && takes("192.0.2.1:1", long));
        for address in ["192.0.2.1:1", "0.0.0.0:1", "[::]:1"] {
            assert!(!takes(address, None) && !takes(address, Some(" \n")) && !takes(address, Some("short")));
        }
    }
}
