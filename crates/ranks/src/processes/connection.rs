//! A connection between rank 0 and a follower, which is watched even while neither has anything to say.
//!
//! One thread reads, and raises the alarm when the other side hangs up or falls silent. Another sends heartbeats, and
//! passes the alarm on. So a failure anywhere reaches every rank, with its first cause.

use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::net::Shutdown;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use verbatim_program::Result;

use super::wire::{FrameReader, FrameWriter};
use crate::alarm::{Alarm, Ending};
use crate::executor::spawn;

const HEARTBEAT: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
enum Frame<T> {
    Heartbeat,
    /// The sender's group has ended.
    Farewell(Ending),
    Message(T),
}

/// Sends `Out` and receives `In`.
pub struct Connection<Out, In> {
    own_rank: usize,
    alarm: Alarm,
    writer: Arc<Mutex<FrameWriter>>,
    inbox: Mutex<Receiver<In>>,
    sends: PhantomData<fn(Out)>,
}

impl<Out: Serialize, In: DeserializeOwned + Send + 'static> Connection<Out, In> {
    pub fn start(
        (writer, reader): (FrameWriter, FrameReader),
        [own_rank, other_rank]: [usize; 2],
        alarm: &Alarm,
    ) -> Result<Self> {
        let (writer, (messages, inbox)) = (Arc::new(Mutex::new(writer)), mpsc::channel());
        spawn(format!("verbatim-hear-{other_rank}"), {
            let alarm = alarm.clone();
            move || listen(reader, other_rank, &messages, &alarm)
        })?;
        spawn(format!("verbatim-beat-{other_rank}"), {
            let (writer, alarm) = (Arc::clone(&writer), alarm.clone());
            move || beat(&writer, &alarm)
        })?;
        Ok(Self { own_rank, alarm: alarm.clone(), writer, inbox: Mutex::new(inbox), sends: PhantomData })
    }

    pub fn send(&self, message: &Out) -> Result<()> {
        // The thread that reads is about to find out why, and may yet hear it from the other side.
        write(&self.writer, &Frame::Message(message)).map_err(|_| self.alarm.wait().into())
    }

    /// Waits for as long as the other side lives.
    pub fn receive(&self) -> Result<In> {
        let inbox = self.inbox.lock().unwrap_or_else(PoisonError::into_inner);
        inbox.recv().map_err(|_| self.alarm.wait().into())
    }

    pub fn alarm(&self) -> &Alarm {
        &self.alarm
    }
}

impl<Out, In> Drop for Connection<Out, In> {
    /// The process may exit before the heartbeat's thread has said farewell.
    fn drop(&mut self) {
        let ending = self.alarm.end(Ending::Failed(format!("rank {} has left", self.own_rank)));
        drop(write(&self.writer, &Frame::<()>::Farewell(ending)));
    }
}

fn write<T: Serialize>(writer: &Mutex<FrameWriter>, frame: &Frame<T>) -> io::Result<()> {
    writer.lock().unwrap_or_else(PoisonError::into_inner).write(frame)
}

fn listen<In: DeserializeOwned>(mut reader: FrameReader, rank: usize, messages: &Sender<In>, alarm: &Alarm) {
    let ending = loop {
        match reader.read(u64::MAX) {
            Ok(Frame::Heartbeat) => {}
            Ok(Frame::Message(message)) => drop(messages.send(message)),
            Ok(Frame::Farewell(ending)) => break ending,
            Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {
                break Ending::Failed(format!("rank {rank} is gone: its connection closed"));
            }
            Err(error) => break Ending::Failed(format!("rank {rank} is lost: {error}")),
        }
    };
    alarm.end(ending);
    // This ends a write that the other side will never take.
    drop(reader.stream().shutdown(Shutdown::Both));
}

fn beat(writer: &Mutex<FrameWriter>, alarm: &Alarm) {
    loop {
        match alarm.wait_for(HEARTBEAT) {
            None => drop(write(writer, &Frame::<()>::Heartbeat)),
            Some(ending) => return drop(write(writer, &Frame::<()>::Farewell(ending))),
        }
    }
}
