//! What is under a stream's layers: a TCP socket, the channel of a client that another node relays, or a connector's pipe.

use std::io::{self, IoSlice, Write};
use std::net::Shutdown;

use mio::net::TcpStream;
use rustix::net::{RecvFlags, SendFlags};

use super::{Channel, Pipe};

pub(super) enum Socket {
    Tcp(TcpStream),
    Channel(Box<Channel>),
    Pipe(Box<Pipe>),
}

impl Socket {
    pub fn tcp(&mut self) -> Option<&mut TcpStream> {
        match self {
            Self::Tcp(socket) => Some(socket),
            Self::Channel(_) | Self::Pipe(_) => None,
        }
    }

    pub fn shut_down_writing(&mut self) {
        match self {
            // It fails only if the peer has gone already.
            Self::Tcp(socket) => drop(socket.shutdown(Shutdown::Write)),
            Self::Channel(channel) => channel.finish(),
            Self::Pipe(pipe) => pipe.finish(),
        }
    }
}

/// Like [`Socket::write`], it calls the kernel directly. The C library's wrappers add 2% to a message from a device.
#[inline]
pub(super) fn receive(socket: &TcpStream, buffer: &mut [u8]) -> io::Result<usize> {
    Ok(rustix::net::recv(socket, buffer, RecvFlags::empty())?.0)
}

impl Write for Socket {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Tcp(socket) => Ok(rustix::net::send(socket, bytes, SendFlags::empty())?),
            Self::Channel(channel) => channel.write(&[IoSlice::new(bytes)]),
            Self::Pipe(pipe) => pipe.write(&[IoSlice::new(bytes)]),
        }
    }

    #[inline]
    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        match self {
            Self::Tcp(socket) => socket.write_vectored(slices),
            Self::Channel(channel) => channel.write(slices),
            Self::Pipe(pipe) => pipe.write(slices),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
