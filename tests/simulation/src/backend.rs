//! A client's connections, into the simulated network.

use std::collections::VecDeque;
use std::sync::Arc;

use dlock::error::{Cause, Reason};
use dlock::extend::{Backend, Channel, Command, Connection, Endpoint, Event, Events, Runtime};
use dlock::{Error, Result, Value};
use futures::channel::mpsc::{UnboundedReceiver, unbounded};
use futures::channel::oneshot;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryFutureExt};
use parking_lot::Mutex;

use crate::executor::{Executor, Thread};
use crate::world::{ConnectionId, Inbound, Request};

/// Who awaits each reply, in order; `None` once the connection has closed.
type Callers = Arc<Mutex<Option<VecDeque<oneshot::Sender<Vec<Value>>>>>>;

pub struct SimulatedBackend {
    pub executor: Arc<Executor>,
    pub thread: Thread,
}

struct Socket {
    executor: Arc<Executor>,
    id: ConnectionId,
    callers: Callers,
}

impl Backend for SimulatedBackend {
    fn connect(
        &self,
        endpoint: &Endpoint,
        runtime: Arc<dyn Runtime>,
        events: Events,
    ) -> BoxFuture<'static, Result<Box<dyn Connection>>> {
        let (sender, inbound) = unbounded();
        let id = self.executor.world.lock().connect(self.thread, &endpoint.address, sender);
        let callers = Arc::new(Mutex::new(Some(VecDeque::new())));
        runtime.spawn(read(inbound, callers.clone(), events).boxed());
        let socket = Socket { executor: self.executor.clone(), id, callers };
        socket.ask(Request::Hello).map_ok(|_| Box::new(socket) as _).boxed()
    }
}

/// A task of the client's own, so that a paused process hears nothing.
async fn read(mut inbound: UnboundedReceiver<Inbound>, callers: Callers, events: Events) {
    loop {
        match inbound.next().await {
            Some(Inbound::Replies(replies)) => {
                let caller = callers.lock().as_mut().and_then(VecDeque::pop_front);
                caller.map(|caller| caller.send(replies));
            }
            Some(Inbound::Message(channel, payload)) => {
                events(Event::Message { channel: &channel, payload: &payload });
            }
            Some(Inbound::Reset) => break,
            None => return,
        }
    }
    callers.lock().take();
    events(Event::Closed);
}

impl Socket {
    fn ask(&self, request: Request) -> BoxFuture<'static, Result<Vec<Value>>> {
        let (caller, replies) = oneshot::channel();
        if let Some(callers) = &mut *self.callers.lock() {
            callers.push_back(caller);
            self.executor.world.lock().send(self.id, request);
        }
        replies
            .map_err(|_| {
                Error::Unreachable(Cause::new(Reason::Connection, "the connection was reset"))
            })
            .boxed()
    }
}

impl Connection for Socket {
    fn send(&self, commands: &[Command]) -> BoxFuture<'static, Result<Vec<Value>>> {
        self.ask(Request::Commands(commands.iter().cloned().collect()))
    }

    fn subscribe(&self, channel: &Channel) -> BoxFuture<'static, Result<()>> {
        self.ask(Request::Subscribe(channel.clone())).map_ok(drop).boxed()
    }

    fn unsubscribe(&self, channel: &Channel) -> BoxFuture<'static, Result<()>> {
        self.ask(Request::Unsubscribe(channel.clone())).map_ok(drop).boxed()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.executor.world.lock().hang_up(self.id);
    }
}
