//! Sockets: listening on TCP or a Unix socket, and giving up on a peer that stops reading.

use std::io::{self, ErrorKind, IoSlice};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, UnixListener, UnixSocket};
use tokio::time::Sleep;

use super::Options;

const BACKLOG: u32 = 4096;
/// How long a write may wait for the peer to read.
const STALL_TIME: Duration = Duration::from_secs(120);

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Socket for S {}

pub(super) enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, PathBuf),
}

impl Listener {
    pub(super) fn bind(options: &Options) -> io::Result<Self> {
        let (bound, place) = match &options.unix_socket {
            Some(path) => (Self::bind_unix(path), path.display().to_string()),
            None => (Self::bind_tcp(&options.host, options.port), format!("{}:{}", options.host, options.port)),
        };
        bound.map_err(|error| io::Error::new(error.kind(), format!("cannot listen on {place}: {error}")))
    }

    fn bind_tcp(host: &str, port: u16) -> io::Result<Self> {
        let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs()?;
        let address = addresses.min_by_key(SocketAddr::is_ipv6).ok_or(ErrorKind::AddrNotAvailable)?;
        let socket = if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG).map(Self::Tcp)
    }

    /// Nobody can connect before `listen`, by when the socket is private. One that a dead server left is replaced.
    fn bind_unix(path: &Path) -> io::Result<Self> {
        let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
        let is_dead = || {
            std::os::unix::net::UnixStream::connect(path)
                .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        };
        if is_socket && is_dead() {
            std::fs::remove_file(path)?;
        }
        let socket = UnixSocket::new_stream()?;
        socket.bind(path)?;
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o600))?;
        Ok(Self::Unix(socket.listen(BACKLOG)?, path.to_owned()))
    }

    /// A URL, or `unix:PATH`.
    pub(super) fn address(&self) -> io::Result<String> {
        Ok(match self {
            Self::Tcp(listener) => format!("http://{}", listener.local_addr()?),
            Self::Unix(_, path) => format!("unix:{}", path.display()),
        })
    }

    pub(super) async fn accept(&self) -> io::Result<Connection> {
        let socket: Box<dyn Socket> = match self {
            Self::Tcp(listener) => {
                let (socket, _) = listener.accept().await?;
                // It fails only if the peer has gone, which the first read shows as well.
                _ = socket.set_nodelay(true);
                Box::new(socket)
            }
            Self::Unix(listener, _) => Box::new(listener.accept().await?.0),
        };
        Ok(Connection { socket, stall: None })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
            _ = std::fs::remove_file(path);
        }
    }
}

pub(super) struct Connection {
    socket: Box<dyn Socket>,
    /// Runs while a write is waiting.
    stall: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        if let Poll::Ready(written) = Pin::new(&mut self.socket).poll_write_vectored(context, slices) {
            self.stall = None;
            return Poll::Ready(written);
        }
        ready!(self.stall.get_or_insert_with(|| Box::pin(tokio::time::sleep(STALL_TIME))).as_mut().poll(context));
        Poll::Ready(Err(ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
