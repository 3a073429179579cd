//! One client's connection through the proxy.

use std::{
    io::{self, Read},
    net::{Ipv4Addr, Shutdown, TcpStream},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    thread,
};

use parking_lot::Mutex;

use super::{
    Then, replies, requests,
    resp::{self, NoFrame},
    state::{Mode, State},
};

pub(super) struct Link {
    pub client: TcpStream,
    /// None if the client connected into a black hole.
    server: Option<TcpStream>,
    silent: AtomicBool,
    /// Set once the traffic is no longer requests and replies: TLS, or a replication stream.
    opaque: AtomicBool,
    client_left: AtomicBool,
}

impl Link {
    /// Carries the connection until both ends are done with it.
    pub fn serve(client: TcpStream, state: &Mutex<State>) -> io::Result<()> {
        let Some(link) = Self::open(client, state)? else { return Ok(()) };
        let link = &*link;
        match &link.server {
            Some(server) => thread::scope(|scope| {
                let (expect, expected) = mpsc::channel();
                let (send, deliveries) = mpsc::channel();
                scope.spawn(move || replies::read(link, server, state, expected, send));
                scope.spawn(move || replies::deliver(link, state, deliveries));
                let _ = requests::forward(link, server, state, expect);
                link.client_left.store(true, SeqCst);
                if state.lock().carries(link) {
                    // Only this half, so that the server still runs what it was sent.
                    let _ = server.shutdown(Shutdown::Write);
                }
            }),
            None => drop(io::copy(&mut &link.client, &mut io::sink())),
        }
        link.end(Then::Close, state);
        Ok(())
    }

    fn open(client: TcpStream, state: &Mutex<State>) -> io::Result<Option<Arc<Self>>> {
        let (mode, port) = {
            let state = state.lock();
            (state.mode, state.server_port)
        };
        let server = match mode {
            Mode::Forward => Some(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?),
            Mode::Blackhole => None,
            Mode::Refuse | Mode::Stopped => return Ok(None),
        };
        server.iter().chain([&client]).try_for_each(|socket| socket.set_nodelay(true))?;
        let link = Arc::new(Self {
            client,
            silent: server.is_none().into(),
            server,
            opaque: false.into(),
            client_left: false.into(),
        });
        let mut state = state.lock();
        // A fault that was set while we connected has missed this link.
        if (state.mode, state.server_port) != (mode, port) {
            return Ok(None);
        }
        state.links.push(link.clone());
        Ok(Some(link))
    }

    pub fn end(&self, then: Then, state: &Mutex<State>) {
        match then {
            Then::Close => state.lock().close_links(|link| ptr::eq(link, self)),
            Then::Silence => self.silence(),
        }
    }

    pub fn close(&self) {
        self.silence();
        for socket in self.server.iter().chain([&self.client]) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    pub fn silence(&self) {
        self.silent.store(true, SeqCst);
    }

    pub fn is_silent(&self) -> bool {
        self.silent.load(SeqCst)
    }

    pub fn make_opaque(&self) {
        self.opaque.store(true, SeqCst);
    }

    pub fn has_client(&self) -> bool {
        !self.client_left.load(SeqCst)
    }
}

pub(super) enum Piece<'a> {
    Frame(&'a [u8]),
    Opaque(&'a [u8]),
}

/// Cuts what one end of a link sends into frames.
pub(super) struct Framer<'a> {
    link: &'a Link,
    socket: &'a TcpStream,
    chunk: Vec<u8>,
    buffer: Vec<u8>,
    consumed: usize,
}

impl<'a> Framer<'a> {
    pub fn new(link: &'a Link, socket: &'a TcpStream) -> Self {
        Self { link, socket, chunk: vec![0; 64 * 1024], buffer: Vec::new(), consumed: 0 }
    }

    /// Blocks for more bytes, and says whether any came before the connection ended.
    pub fn fill(&mut self) -> bool {
        self.buffer.drain(..self.consumed);
        self.consumed = 0;
        let length = loop {
            match self.socket.read(&mut self.chunk) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => break outcome.unwrap_or(0),
            }
        };
        self.buffer.extend_from_slice(&self.chunk[..length]);
        length > 0
    }

    pub fn next_piece(&mut self) -> Option<Piece<'_>> {
        let rest = Some(&self.buffer[self.consumed..]).filter(|rest| !rest.is_empty())?;
        if !self.link.opaque.load(SeqCst) {
            match resp::frame_length(rest) {
                Ok(length) => {
                    self.consumed += length;
                    return Some(Piece::Frame(&rest[..length]));
                }
                Err(NoFrame::Incomplete) => return None,
                Err(NoFrame::NotResp) => self.link.make_opaque(),
            }
        }
        self.consumed = self.buffer.len();
        Some(Piece::Opaque(rest))
    }
}
