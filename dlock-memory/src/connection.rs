//! The server as a backend.

use std::iter::once;
use std::sync::Arc;

use dlock_core::backend::{self, Backend, Channel, Command, Event, Events};
use dlock_core::error::{Cause, Reason};
use dlock_core::target::Endpoint;
use dlock_core::{Error, Result, Runtime, Value};
use futures::channel::mpsc::{UnboundedReceiver, unbounded};
use futures::future::{BoxFuture, ready};
use futures::{FutureExt, StreamExt};

use crate::engine::{Message, Subscriber};
use crate::server::{Server, State};

struct Connection {
    server: Server,
    id: Subscriber,
}

impl Backend for Server {
    fn connect(
        &self,
        endpoint: &Endpoint,
        runtime: Arc<dyn Runtime>,
        events: Events,
    ) -> BoxFuture<'static, Result<Box<dyn backend::Connection>>> {
        let (server, is_plain) = (self.clone(), !endpoint.tls && endpoint.database == 0);
        Box::pin(async move {
            if !is_plain {
                return Err(Error::BadInput(
                    "the server in memory has no TLS, and only database 0".into(),
                ));
            }
            let (inbox, messages) = unbounded();
            let id = server.0.lock().accept(inbox)?;
            runtime.spawn(report(messages, events).boxed());
            Ok(Box::new(Connection { server, id }) as _)
        })
    }
}

/// A task of its own, so that `events` runs in order and never under the server's mutex.
async fn report(mut messages: UnboundedReceiver<Message>, events: Events) {
    while let Some(Message { channel, payload, .. }) = messages.next().await {
        events(Event::Message { channel: &channel, payload: &payload });
    }
    events(Event::Closed);
}

impl Connection {
    /// The answer is ready at once, so a runtime whose clock is paused has no wait to time out.
    fn ask<T: Send + 'static>(
        &self,
        request: impl FnOnce(&mut State) -> T,
    ) -> BoxFuture<'static, Result<T>> {
        let mut state = self.server.0.lock();
        let answer = state.is_open(self.id).then(|| request(&mut state));
        ready(answer.ok_or_else(|| {
            Error::Unreachable(Cause::new(Reason::Connection, "the server closed the connection"))
        }))
        .boxed()
    }
}

impl backend::Connection for Connection {
    fn send(&self, commands: &[Command]) -> BoxFuture<'static, Result<Vec<Value>>> {
        self.ask(|state| {
            let run = |command: &Command| {
                let name = once(command.name().as_bytes());
                state.run(&name.chain(command.arguments()).collect::<Vec<_>>())
            };
            commands.iter().map(run).collect()
        })
    }

    fn subscribe(&self, channel: &Channel) -> BoxFuture<'static, Result<()>> {
        self.ask(|state| state.engine.subscribe(self.id, channel))
    }

    fn unsubscribe(&self, channel: &Channel) -> BoxFuture<'static, Result<()>> {
        self.ask(|state| state.engine.unsubscribe(self.id, |it| it == channel))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.server.0.lock().close(self.id);
    }
}
