//! The host of an engine: its clock, its connections, and whether it is up.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use dlock_core::error::{Cause, Reason};
use dlock_core::{Error, Result, Value};
use futures::channel::mpsc::UnboundedSender;
use parking_lot::Mutex;

use crate::engine::{Engine, Message, Subscriber};
use crate::info::Run;

/// A lone primary inside the process. Its clones are the same server.
///
/// It has no thread: a command runs on the thread that sends it. As a backend it takes any address
/// and any login.
#[derive(Clone)]
pub struct Server(pub(crate) Arc<Mutex<State>>);

pub(crate) struct State {
    pub(crate) engine: Engine,
    run: Run,
    is_up: bool,
    /// The open connections. Dropping a sender closes one.
    inboxes: BTreeMap<Subscriber, UnboundedSender<Message>>,
    last_connection: Subscriber,
    /// The wall clock is read once, so that setting it cannot end a lease early.
    created_at: (Instant, Duration),
}

impl Server {
    /// A server that is up, and empty.
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State {
            engine: Engine::default(),
            run: Run::start(),
            is_up: true,
            inboxes: BTreeMap::new(),
            last_connection: 0,
            created_at: (Instant::now(), UNIX_EPOCH.elapsed().unwrap_or_default()),
        })))
    }

    /// Runs one command, whose first word is its name, even while the server is down.
    pub fn run(&self, words: &[impl AsRef<[u8]>]) -> Value {
        self.0.lock().run(&words.iter().map(AsRef::as_ref).collect::<Vec<_>>())
    }

    /// Closes every connection. A client then asks at once whether its holds still stand.
    pub fn disconnect(&self) {
        self.0.lock().close_all();
    }

    /// Closes every connection and refuses new ones. The keys stay, and go on expiring.
    pub fn stop(&self) {
        let mut state = self.0.lock();
        state.is_up = false;
        state.engine.flush_scripts();
        state.close_all();
    }

    /// Comes back after [`stop`](Self::stop), with its keys.
    pub fn start(&self) {
        self.0.lock().is_up = true;
    }
}

impl Default for Server {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_up = self.0.lock().is_up;
        f.debug_struct("Server").field("is_up", &is_up).finish_non_exhaustive()
    }
}

impl State {
    pub(crate) fn accept(&mut self, inbox: UnboundedSender<Message>) -> Result<Subscriber> {
        if !self.is_up {
            return Err(Error::Unreachable(Cause::new(
                Reason::Connection,
                "the server is stopped",
            )));
        }
        self.last_connection += 1;
        self.inboxes.insert(self.last_connection, inbox);
        Ok(self.last_connection)
    }

    pub(crate) fn is_open(&self, connection: Subscriber) -> bool {
        self.inboxes.contains_key(&connection)
    }

    pub(crate) fn close(&mut self, connection: Subscriber) {
        self.inboxes.remove(&connection);
        self.engine.unsubscribe(connection, |_| true);
    }

    fn close_all(&mut self) {
        while let Some(&connection) = self.inboxes.keys().next() {
            self.close(connection);
        }
    }

    pub(crate) fn run(&mut self, words: &[&[u8]]) -> Value {
        self.run.was_flushed |=
            words.first().is_some_and(|name| name.eq_ignore_ascii_case(b"FLUSHALL"));
        let reply = match words {
            [name, sections @ ..] if name.eq_ignore_ascii_case(b"INFO") => {
                Value::Bytes(self.run.info(sections).into())
            }
            // No replica will ever confirm, so there is nothing to wait for.
            [name, _replicas, _timeout] if name.eq_ignore_ascii_case(b"WAIT") => Value::Int(0),
            _ => self.engine.run(self.created_at.1 + self.created_at.0.elapsed(), words),
        };
        for message in self.engine.take_messages() {
            if let Some(inbox) = self.inboxes.get(&message.to) {
                // It fails only if the listener's runtime has stopped.
                let _ = inbox.unbounded_send(message);
            }
        }
        reply
    }
}
