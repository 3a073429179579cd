//! Listening for pushed grants and for releases, on a connection of its own to each server.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::channel::mpsc::UnboundedReceiver;
use futures::stream::FusedStream;
use futures::{FutureExt, StreamExt};

use super::Driver;
use super::node::Node;
use crate::Result;
use crate::backend::{Channel, Event};
use crate::clock::Instant;
use crate::machine::Machine;
use crate::protocol::keys::slot_of;
use crate::protocol::{Kind, Lock, reply};
use crate::runtime::{Lane, until};
use crate::telemetry;
use crate::transport::Interest;

/// Waiters fall back on their polls meanwhile.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);

impl Driver {
    /// Notifies `hint` once, as soon as a latch may have changed since it was read at `since`.
    pub(crate) fn watch_latch(
        self: &Arc<Self>,
        lock: &Lock,
        since: Instant,
        hint: Arc<event_listener::Event>,
    ) {
        if let Ok(node) = self.primary_of(lock.slot) {
            let sharded =
                self.topology.lock().conditions(since, node.address()).has_sharded_channels;
            self.listen(&node, lock, sharded, since, Interest::Task(hint));
        }
    }

    /// Subscribes to what a waiter for `lock` needs. `interest` is told once, as soon as it may have
    /// missed something since it last asked the server, at `since`.
    pub(super) fn listen(
        self: &Arc<Self>,
        node: &Arc<Node>,
        lock: &Lock,
        sharded: bool,
        since: Instant,
        interest: Interest,
    ) {
        let now = self.now();
        let watch = |name, sharded, interest| {
            let channel = Channel { name, sharded };
            let (is_new, behind) = node.subscriptions.watch(&channel, now, since, interest);
            self.tell(behind);
            if is_new {
                let start =
                    |lane, channels| run(self.clone(), node.clone(), lane, channels).boxed();
                node.subscriber.send(&self.lanes, self.lanes.for_listening(), channel, start);
            }
        };
        match (lock.kind, &lock.hint_channel) {
            (Kind::Redisson, Some(channel)) => {
                // Which kind Java publishes with depends on its version. The twin lets the script
                // tell dlock's listeners from Java's.
                for sharded in [false, true].into_iter().take(1 + usize::from(sharded)) {
                    watch(format!("{channel}:dlock"), sharded, None);
                    watch(channel.to_string(), sharded, Some(interest.clone()));
                }
            }
            (Kind::Plain, Some(channel)) => watch(channel.to_string(), false, Some(interest)),
            (Kind::Latch, _) | (_, Some(_)) => watch(lock.key.to_string(), sharded, Some(interest)),
            (_, None) => {
                // Once it is subscribed to, an inbox delivers the grant itself.
                let inbox =
                    Channel { name: self.keyspace().inbox(lock.slot, &self.client), sharded };
                if !node.subscriptions.renew(&inbox, now, since) {
                    watch(inbox.name, sharded, Some(interest));
                }
            }
        }
    }

    fn tell(self: &Arc<Self>, interested: impl IntoIterator<Item = Interest>) {
        let mut entries = Vec::new();
        for interest in interested {
            match interest {
                Interest::Entry(entry) => entries.push(entry),
                Interest::Task(signal) => drop(signal.notify(usize::MAX)),
            }
        }
        if !entries.is_empty() {
            self.update(|machine, now| entries.iter().for_each(|&it| machine.handle_hint(now, it)));
        }
    }

    /// `run` is the process that has sent the message.
    fn take_message(self: &Arc<Self>, node: &Node, run: &str, channel: &str, payload: &[u8]) {
        let mut pushes = reply::decode_pushes(payload)
            .filter(|push| push.entry.client == self.client)
            .peekable();
        if pushes.peek().is_none() {
            for sharded in [false, true] {
                self.tell(
                    node.subscriptions
                        .signal(&Channel { name: channel.into(), sharded }, self.now()),
                );
            }
            return;
        }
        let trust =
            self.topology.lock().trust_in_push(self.now(), node.address(), run, slot_of(channel));
        self.update(|machine, now| pushes.for_each(|push| machine.handle_push(now, push, trust)));
    }

    async fn subscribe(
        self: &Arc<Self>,
        node: &Arc<Node>,
        lane: Lane,
        first: Vec<Channel>,
        more: &mut (impl FusedStream<Item = Vec<Channel>> + Unpin),
    ) -> Result<()> {
        let (on_close, run) =
            (Arc::new(event_listener::Event::new()), Arc::new(OnceLock::<String>::new()));
        let closed = on_close.listen();
        let events = {
            let (driver, node, run) = (self.clone(), node.clone(), run.clone());
            move |event: Event<'_>| match (event, run.get()) {
                (Event::Message { channel, payload }, Some(run)) => {
                    driver.take_message(&node, run, channel, payload)
                }
                _ => drop(on_close.notify(1)),
            }
        };
        let link = self.connect(node, lane, events).await?;
        run.get_or_init(|| link.run.clone());
        let serving = node.subscriptions.serve(
            &link.connection,
            first,
            more,
            || self.is_current(node, &link),
            |it| self.tell(it),
        );
        until(closed, serving).await.unwrap_or(Ok(()))
    }
}

async fn run(
    driver: Arc<Driver>,
    node: Arc<Node>,
    lane: Lane,
    channels: UnboundedReceiver<Channel>,
) {
    /// When a connection ends, however it does, so do its watches. Their waiters ask again.
    struct Forget<'a>(&'a Arc<Driver>, &'a Node);
    impl Drop for Forget<'_> {
        fn drop(&mut self) {
            self.0.tell(self.1.subscriptions.clear());
        }
    }
    let mut channels = channels.ready_chunks(1000);
    let serve = async {
        while let Some(first) = channels.next().await {
            let forget = Forget(&driver, &node);
            if let Err(error) = driver.subscribe(&node, lane, first, &mut channels).await {
                driver.reporter.report(telemetry::Event::WakeUpsDown(error));
                driver.lanes.runtime(lane).sleep(PAUSE_AFTER_FAILURE).await;
            }
            while channels.next().now_or_never().flatten().is_some() {}
            drop(forget);
            driver.update(Machine::handle_reconnect);
        }
    };
    node.while_open(serve).await;
}
