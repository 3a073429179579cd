//! One connection, with timeouts. After any failure it is closed for good.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use crate::backend::{self, Channel, Command, Value};
use crate::clock::Instant;
use crate::error::Reason;
use crate::protocol::batch::millis;
use crate::runtime::until;
use crate::target::Address;
use crate::{Error, Result, Runtime};

/// A heartbeat waits for replicas too, and the next is due in a second.
const LONGEST_WAIT: Duration = Duration::from_millis(500);

type SharedSleep = Shared<BoxFuture<'static, ()>>;

pub(crate) struct Connection {
    connection: Box<dyn backend::Connection>,
    address: Address,
    pub(super) timeout: Duration,
    pub(super) runtime: Arc<dyn Runtime>,
    is_closed: Arc<AtomicBool>,
    last_nonce: AtomicU64,
    /// Setting a timer can cost a system call, so requests sent close together share one.
    timer: Mutex<Option<(Instant, SharedSleep)>>,
}

impl Connection {
    pub(super) fn new(
        connection: Box<dyn backend::Connection>,
        address: Address,
        timeout: Duration,
        runtime: Arc<dyn Runtime>,
        is_closed: Arc<AtomicBool>,
    ) -> Self {
        let (last_nonce, timer) = Default::default();
        Self { connection, address, timeout, runtime, is_closed, last_nonce, timer }
    }

    pub(super) fn now(&self) -> Instant {
        Instant::now(&*self.runtime)
    }

    pub(super) fn fresh_nonce(&self) -> u64 {
        self.last_nonce.fetch_add(1, SeqCst)
    }

    /// Leaves most of the timeout to spare, so that a slow replica is not taken for a dead primary.
    pub(crate) fn wait_for(&self, replicas: u64, is_brief: bool) -> Command {
        let longest = if is_brief { LONGEST_WAIT / 20 } else { LONGEST_WAIT };
        Command::new("WAIT").number(replicas).number(millis(longest.min(self.timeout / 4)))
    }

    pub(crate) fn shorten_timeout(&mut self, most: Duration) {
        self.timeout = self.timeout.min(most);
        *self.timer.get_mut() = None;
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    pub(crate) fn close(&self) {
        self.is_closed.store(true, SeqCst);
    }

    pub(crate) async fn send(&self, commands: &[Command]) -> Result<Vec<Value>> {
        let replies = self.connection.send(commands).map(|replies| match replies? {
            replies if replies.len() == commands.len() => Ok(replies),
            _ => Err(Error::unreachable(Reason::Protocol, "replies are out of step with requests")),
        });
        self.in_time(replies).await
    }

    pub(crate) async fn ask<const N: usize>(&self, commands: [Command; N]) -> Result<[Value; N]> {
        let replies = self.send(&commands).await?;
        replies.try_into().map_err(|_| Error::unexpected_reply("a pipeline"))
    }

    pub(crate) async fn subscribe(&self, channel: &Channel) -> Result<()> {
        self.in_time(self.connection.subscribe(channel)).await
    }

    pub(crate) async fn unsubscribe(&self, channel: &Channel) -> Result<()> {
        self.in_time(self.connection.unsubscribe(channel)).await
    }

    async fn in_time<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let timed_out = || {
            Err(Error::unreachable(Reason::NoAnswer, format!("no reply within {:?}", self.timeout)))
        };
        until(self.timer(), request).await.unwrap_or_else(timed_out).map_err(|error| {
            self.close();
            self.named(error)
        })
    }

    pub(crate) fn named(&self, error: Error) -> Error {
        error.map_cause(|cause| format!("{}: {cause}", self.address))
    }

    fn timer(&self) -> SharedSleep {
        let now = self.now();
        let mut timer = self.timer.lock();
        // The last request to share it still gets the whole timeout.
        let shared_for = self.timeout / 16;
        timer.take_if(|(set_at, _)| now - *set_at > shared_for);
        let set = || (now, self.runtime.sleep(self.timeout + shared_for).shared());
        timer.get_or_insert_with(set).1.clone()
    }
}
