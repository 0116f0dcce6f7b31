//! Frames on a TCP connection, each signed with a key that only holders of the shared one can derive.
//!
//! Each side first sends [`GREETING`] and a random nonce. The shared key and both nonces give a key for each direction.
//! A frame is its length, its bytes, and their keyed BLAKE3 hash with the frame's number. So no frame can be forged,
//! replayed or dropped unnoticed, and the key never travels. Frames are not encrypted.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use blake3::{Hash, Hasher};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::patience::{PATIENCE, SLICES};

/// It holds the version of the frames and of the introduction. All later messages are between equal builds.
const GREETING: &[u8; 16] = b"verbatim ranks 1";
const KEY_CONTEXT: &str = "verbatim ranks 1 frames";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Leader,
    Follower,
}

/// Greets the other side. Whether it has the same `key` shows in its first frame.
pub fn open(stream: TcpStream, side: Side, key: &str) -> io::Result<(FrameWriter, FrameReader)> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE / SLICES))?;
    let mut own = [0; 32];
    getrandom::fill(&mut own).map_err(|cause| io::Error::other(cause.to_string()))?;
    (&stream).write_all(&[&GREETING[..], &own].concat())?;

    let mut input = PatientStream(stream.try_clone()?);
    if read_array(&mut input)? != *GREETING {
        return Err(io::Error::new(ErrorKind::InvalidData, "it is not a rank of this version of Verbatim"));
    }
    let other: [u8; 32] = read_array(&mut input)?;
    let nonces = if side == Side::Leader { [own, other] } else { [other, own] };
    let signer = |is_from_leader: bool| {
        let material = [&[u8::from(is_from_leader)], nonces.as_flattened(), key.as_bytes()].concat();
        Signer { key: blake3::derive_key(KEY_CONTEXT, &material), frames: 0 }
    };
    let writer = FrameWriter { stream, signer: signer(side == Side::Leader) };
    Ok((writer, FrameReader { input, signer: signer(side == Side::Follower) }))
}

/// Signs the frames of one direction, in order.
struct Signer {
    key: [u8; 32],
    frames: u64,
}

impl Signer {
    fn sign(&mut self, body: &[u8]) -> Hash {
        self.frames += 1;
        Hasher::new_keyed(&self.key).update(&self.frames.to_le_bytes()).update(body).finalize()
    }
}

pub struct FrameWriter {
    stream: TcpStream,
    signer: Signer,
}

impl FrameWriter {
    pub fn write(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut frame = postcard::to_extend(message, vec![0; size_of::<u64>()]).map_err(io::Error::other)?;
        let (length, body) = frame.split_at_mut(size_of::<u64>());
        length.copy_from_slice(&(body.len() as u64).to_le_bytes());
        let signature = self.signer.sign(body);
        frame.extend(signature.as_bytes());
        self.stream.write_all(&frame)
    }
}

pub struct FrameReader {
    input: PatientStream,
    signer: Signer,
}

impl FrameReader {
    /// Fails with [`ErrorKind::TimedOut`] if the other side is silent for [`PATIENCE`].
    pub fn read<T: DeserializeOwned>(&mut self, most_bytes: u64) -> io::Result<T> {
        let length = u64::from_le_bytes(read_array(&mut self.input)?);
        if length > most_bytes {
            return Err(io::Error::new(ErrorKind::InvalidData, format!("it sent a message of {length} bytes")));
        }
        // The length is not yet known to be genuine, so memory is taken only as bytes come.
        let mut body = Vec::new();
        (&mut self.input).take(length).read_to_end(&mut body)?;
        // Comparing with a `Hash` takes constant time.
        if Hash::from_bytes(read_array(&mut self.input)?) != self.signer.sign(&body) {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "its message was not signed with this rank's key"));
        }
        postcard::from_bytes(&body).map_err(|cause| io::Error::new(ErrorKind::InvalidData, cause))
    }

    pub fn stream(&self) -> &TcpStream {
        &self.input.0
    }
}

fn read_array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

/// Counts the socket's timeouts and reads no clock, as [`patiently`](crate::patience::patiently) does.
struct PatientStream(TcpStream);

impl Read for PatientStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        for _ in 0..SLICES {
            match self.0.read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
        }
        Err(io::Error::new(ErrorKind::TimedOut, format!("it has been silent for {PATIENCE:?}")))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{ErrorKind, Write};
    use std::net::{TcpListener, TcpStream};
    use std::thread;

    use super::{FrameReader, FrameWriter, Side, open};

    /// The follower's writer and the leader's reader.
    fn connect(follower_key: &str, leader_key: &str) -> (FrameWriter, FrameReader) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        thread::scope(|scope| {
            let follower = scope.spawn(|| open(stream, Side::Follower, follower_key).unwrap().0);
            let (_, reader) = open(listener.accept().unwrap().0, Side::Leader, leader_key).unwrap();
            (follower.join().unwrap(), reader)
        })
    }

    #[test]
    fn only_the_next_frame_under_the_same_key_is_read() {
        let refusal = |reader: &mut FrameReader| reader.read::<String>(100).unwrap_err().kind();
        let (mut writer, mut reader) = connect("same", "same");
        writer.write(&"first").unwrap();
        assert_eq!(reader.read::<String>(100).unwrap(), "first");
        writer.signer.frames = 0;
        writer.write(&"first").unwrap();
        assert_eq!(refusal(&mut reader), ErrorKind::PermissionDenied);
        writer.stream.write_all(&u64::MAX.to_le_bytes()).unwrap();
        assert_eq!(refusal(&mut reader), ErrorKind::InvalidData);

        let (mut writer, mut reader) = connect("", "other");
        writer.write(&"first").unwrap();
        assert_eq!(refusal(&mut reader), ErrorKind::PermissionDenied);
    }
}
