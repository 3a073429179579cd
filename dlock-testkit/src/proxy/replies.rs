//! The way from the server to the client. One thread reads and another writes, so that a reply is
//! timed from its arrival while those before it are still held back.

use std::{
    io::Write,
    mem,
    net::TcpStream,
    sync::mpsc::{Receiver, Sender},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    Request, Then,
    link::{Framer, Link, Piece},
    resp,
    state::State,
};

/// What to do with a reply.
#[derive(Clone, Copy)]
pub(super) enum Fate {
    Pass,
    Delay(Duration),
    Swallow,
    Lose(Then),
    Replace(&'static str),
    Censor,
}

/// A request that the server has yet to answer.
pub(super) struct Expected {
    fate: Fate,
    /// For a subscription, the command that its confirmations name.
    subscription: Option<String>,
    confirmations: usize,
}

impl Expected {
    pub fn new(request: &Request, fate: Fate) -> Self {
        let subscription = request.is_subscription().then(|| request.name().to_ascii_lowercase());
        let confirmations = subscription.as_ref().map_or(0, |_| request.arguments().count().max(1));
        Self { fate, subscription, confirmations }
    }
}

/// Pairs frames from the server with the requests that caused them.
struct Matcher {
    expected: Receiver<Expected>,
    oldest: Option<Expected>,
    /// RESP2 has no push type: on a connection that subscribes, arrays play that part.
    has_subscribed: bool,
    has_push_type: bool,
}

impl Matcher {
    fn fate_of(&mut self, frame: &[u8], drop_pushes: bool) -> Fate {
        self.oldest = self.oldest.take().or_else(|| self.expected.try_recv().ok());
        self.has_subscribed |= self.oldest.as_ref().is_some_and(|it| it.subscription.is_some());
        self.has_push_type |= frame[0] == b'>';
        let may_be_push = frame[0] == b'>' || (self.has_subscribed && !self.has_push_type);
        let kind = resp::words(frame).next().unwrap_or_default();
        if may_be_push && kind.ends_with(b"subscribe") {
            self.confirm(kind)
        } else if frame[0] == b'>' || (may_be_push && kind.ends_with(b"message")) {
            if drop_pushes { Fate::Swallow } else { Fate::Pass }
        } else {
            self.oldest.take().map_or(Fate::Pass, |request| request.fate)
        }
    }

    fn confirm(&mut self, kind: &[u8]) -> Fate {
        let asked =
            |it: &&mut Expected| it.subscription.as_ref().map(String::as_bytes) == Some(kind);
        // The server also unsubscribes clients unasked, when a slot moves.
        let Some(request) = self.oldest.as_mut().filter(asked) else { return Fate::Pass };
        request.confirmations -= 1;
        let fate = request.fate;
        self.oldest.take_if(|request| request.confirmations == 0);
        fate
    }
}

pub(super) struct Delivery {
    due: Instant,
    bytes: Vec<u8>,
    end: Option<Then>,
}

/// Reads until the server hangs up, and queues what the client is to get, and when.
pub(super) fn read(
    link: &Link,
    server: &TcpStream,
    state: &Mutex<State>,
    expected: Receiver<Expected>,
    deliveries: Sender<Delivery>,
) {
    let mut matcher =
        Matcher { expected, oldest: None, has_subscribed: false, has_push_type: false };
    let mut framer = Framer::new(link, server);
    let queue = |due, bytes, end| drop(deliveries.send(Delivery { due, bytes, end }));
    while framer.fill() {
        let (mut due, drop_pushes) = {
            let state = state.lock();
            if !state.carries(link) {
                while framer.next_piece().is_some() {}
            }
            (Instant::now() + state.latency, state.drop_pushes)
        };
        let mut batch = Vec::new();
        while let Some(piece) = framer.next_piece() {
            let (bytes, fate) = match piece {
                Piece::Frame(frame) => (frame, matcher.fate_of(frame, drop_pushes)),
                Piece::Opaque(bytes) => (bytes, Fate::Pass),
            };
            match fate {
                Fate::Pass => batch.extend_from_slice(bytes),
                Fate::Delay(delay) => {
                    queue(due, mem::replace(&mut batch, bytes.to_vec()), None);
                    due += delay;
                }
                Fate::Swallow => {}
                Fate::Replace(reply) => batch.extend_from_slice(reply.as_bytes()),
                Fate::Censor => batch.extend(state.lock().disguise.censor(bytes)),
                Fate::Lose(then) => queue(due, mem::take(&mut batch), Some(then)),
            }
        }
        queue(due, batch, None);
    }
    queue(Instant::now(), Vec::new(), Some(Then::Close));
}

/// Writes each delivery to the client when it is due.
pub(super) fn deliver(link: &Link, state: &Mutex<State>, deliveries: Receiver<Delivery>) {
    for Delivery { due, bytes, end } in deliveries {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        if !state.lock().carries(link) {
            continue;
        }
        // If the client is gone, the way to the server notices, and first forwards what is left.
        let _ = (&link.client).write_all(&bytes);
        if let Some(then) = end {
            link.end(then, state);
        }
    }
}
