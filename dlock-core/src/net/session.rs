//! One connection, with timeouts. After any failure it is closed for good.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use super::Context;
use crate::backend::{Channel, Command, Connection, Event, Events, Value};
use crate::clock::Instant;
use crate::machine::Lane;
use crate::runtime::until;
use crate::target::{Address, Endpoint};
use crate::{Error, Result, Runtime};

type SharedSleep = Shared<BoxFuture<'static, ()>>;

pub(super) struct Session {
    connection: Box<dyn Connection>,
    pub(super) address: Address,
    pub(super) timeout: Duration,
    pub(super) opened_at: Instant,
    runtime: Arc<dyn Runtime>,
    is_closed: Arc<AtomicBool>,
    /// Setting a timer can cost a system call, so requests sent close together share one.
    timer: Mutex<Option<(Instant, SharedSleep)>>,
}

impl Session {
    /// `events` hears of a close only if the session did not end by our own doing.
    pub(super) async fn open(
        context: &Context,
        lane: Lane,
        endpoint: &Endpoint,
        events: impl Fn(Event<'_>) + Send + Sync + 'static,
    ) -> Result<Self> {
        let is_closed = Arc::new(AtomicBool::new(false));
        let flag = Arc::downgrade(&is_closed);
        let events: Events = Arc::new(move |event| match event {
            Event::Closed if flag.upgrade().is_none_or(|flag| flag.swap(true, SeqCst)) => {}
            event => events(event),
        });
        let runtime = context.runtime(lane).clone();
        let limit = context.settings.connect_timeout;
        let connecting = context.backend.connect(endpoint, runtime.clone(), events);
        let connection = until(runtime.sleep(limit), connecting)
            .await
            .unwrap_or_else(|| Err(Error::Unreachable(format!("no connection within {limit:?}"))))
            .map_err(|error| {
                error.map_cause(|cause| {
                    // A server that does not know HELLO quotes its arguments.
                    let cause = cause.split(", with args").next().unwrap_or_default();
                    format!("{}: {cause}", endpoint.address)
                })
            })?;
        Ok(Self {
            connection,
            address: endpoint.address.clone(),
            timeout: context.settings.response_timeout,
            opened_at: context.now(),
            runtime,
            is_closed,
            timer: Mutex::default(),
        })
    }

    pub(super) fn shorten_timeout(&mut self, most: Duration) {
        self.timeout = self.timeout.min(most);
        *self.timer.get_mut() = None;
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    pub(super) fn close(&self) {
        self.is_closed.store(true, SeqCst);
    }

    pub(super) async fn send(&self, commands: &[Command]) -> Result<Vec<Value>> {
        let replies = self.connection.send(commands).map(|replies| match replies? {
            replies if replies.len() == commands.len() => Ok(replies),
            _ => Err(Error::Unreachable("replies are out of step with requests".into())),
        });
        self.in_time(replies).await
    }

    pub(super) async fn ask<const N: usize>(&self, commands: [Command; N]) -> Result<[Value; N]> {
        let replies = self.send(&commands).await?;
        replies.try_into().map_err(|_| Error::unexpected_reply("a pipeline"))
    }

    pub(super) async fn subscribe(&self, channel: &Channel) -> Result<()> {
        self.in_time(self.connection.subscribe(channel)).await
    }

    pub(super) async fn unsubscribe(&self, channel: &Channel) -> Result<()> {
        self.in_time(self.connection.unsubscribe(channel)).await
    }

    async fn in_time<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let timed_out = || Err(Error::Unreachable(format!("no reply within {:?}", self.timeout)));
        until(self.timer(), request).await.unwrap_or_else(timed_out).map_err(|error| {
            self.close();
            self.named(error)
        })
    }

    pub(super) fn named(&self, error: Error) -> Error {
        error.map_cause(|cause| format!("{}: {cause}", self.address))
    }

    fn timer(&self) -> SharedSleep {
        let now = Instant::now(&*self.runtime);
        let mut timer = self.timer.lock();
        timer.take_if(|(set_at, _)| now - *set_at > self.timeout / 16);
        timer.get_or_insert_with(|| (now, self.runtime.sleep(self.timeout).shared())).1.clone()
    }
}
