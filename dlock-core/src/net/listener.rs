//! The subscriptions to one server, on a connection of their own.
//!
//! Waiters poll about once a second and ask for their channel after each poll. So a subscription
//! that nobody has asked for lately is ended, one that was lost comes back by itself, and a
//! cancelled waiter has nothing to undo.

use std::sync::Arc;
use std::time::Duration;

use event_listener::Event as Signal;
type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
use futures::channel::mpsc::UnboundedReceiver;
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt, select_biased};
use parking_lot::Mutex;

use super::health::Health;
use super::info::Incarnation;
use super::mailbox::Mailbox;
use super::session::Session;
use crate::Result;
use crate::backend::{Channel, Command, Event};
use crate::clock::Instant;
use crate::machine::Lane;
use crate::protocol::{Kind, Lock, reply};

const LINGER: Duration = Duration::from_millis(1500);
const SWEEP_EVERY: Duration = Duration::from_millis(500);
/// Waiters fall back on their polls meanwhile.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);

/// Who wants to hear that it is worth asking the server again.
#[derive(Clone)]
pub(crate) enum Interest {
    Entry(u64),
    Task(Arc<Signal>),
}

struct Watch {
    asked_at: Instant,
    /// When the subscription began or last had a message.
    signalled_at: Option<Instant>,
    interested: Vec<(Instant, Interest)>,
}

struct Board {
    health: Arc<Health>,
    watches: Mutex<HashMap<Channel, Watch>>,
    /// The run of the server that the connection leads to.
    incarnation: Mutex<Option<Incarnation>>,
    on_close: Signal,
}

pub(crate) struct Listener {
    board: Arc<Board>,
    task: Mailbox<Channel>,
}

impl Listener {
    pub(super) fn new(health: Arc<Health>) -> Self {
        let (watches, incarnation) = Default::default();
        let board = Board { health, watches, incarnation, on_close: Signal::new() };
        Self { board: Arc::new(board), task: Mailbox::default() }
    }

    /// Subscribes to what a waiter for `lock` needs. `interest` is told once, as soon as it may
    /// have missed something since it last asked the server, at `since`.
    pub(crate) fn listen(&self, lock: &Lock, since: Instant, interest: Interest) {
        let (context, now) = (&self.board.health.context, self.board.health.context.now());
        let sharded = self.board.health.outlook(now).sharded;
        let watch =
            |name, sharded, interest| self.watch(Channel { name, sharded }, now, since, interest);
        match (lock.kind, &lock.hint_channel) {
            (Kind::Redisson, Some(channel)) => {
                // Which kind Java publishes with depends on its version. The twin lets the script
                // tell dlock's listeners from Java's.
                for sharded in [false, true].into_iter().take(1 + usize::from(sharded)) {
                    watch(format!("{channel}:dlock"), sharded, None);
                    watch(channel.to_string(), sharded, Some(interest.clone()));
                }
            }
            (Kind::Latch, _) | (_, Some(_)) => watch(lock.key.to_string(), sharded, Some(interest)),
            (_, None) => {
                let inbox =
                    Channel { name: context.keyspace.inbox(lock.slot, &context.client), sharded };
                // Once it is subscribed to, an inbox delivers the grant itself.
                let is_live = |watch: &Watch| watch.signalled_at.is_some_and(|at| at < since);
                let mut watches = self.board.watches.lock();
                match watches.get_mut(&inbox).filter(|watch| is_live(watch)) {
                    Some(watch) => watch.asked_at = now,
                    None => {
                        drop(watches);
                        self.watch(inbox, now, since, Some(interest));
                    }
                }
            }
        }
    }

    fn watch(&self, channel: Channel, now: Instant, since: Instant, interest: Option<Interest>) {
        let mut watches = self.board.watches.lock();
        let is_new = !watches.contains_key(&channel);
        let unheard = Watch { asked_at: now, signalled_at: None, interested: Vec::new() };
        let watch = watches.entry(channel.clone()).or_insert(unheard);
        watch.asked_at = now;
        let interest = interest.map(|interest| (now, interest));
        if watch.signalled_at.is_some_and(|at| at >= since) {
            drop(watches);
            return self.board.tell(interest);
        }
        watch.interested.extend(interest);
        drop(watches);
        if is_new {
            self.task.send(
                &self.board.health.context,
                Lane::Foreground,
                channel,
                |lane, channels| run(self.board.clone(), lane, channels).boxed(),
            );
        }
    }
}

impl Board {
    fn tell(&self, interested: impl IntoIterator<Item = (Instant, Interest)>) {
        let mut entries = Vec::new();
        for (_, interest) in interested {
            match interest {
                Interest::Entry(entry) => entries.push(entry),
                Interest::Task(signal) => drop(signal.notify(usize::MAX)),
            }
        }
        if !entries.is_empty() {
            self.health.context.with_driver(|driver| {
                driver.update(|machine, now| {
                    entries.iter().for_each(|&it| machine.handle_hint(now, it))
                });
            });
        }
    }

    fn signal(&self, channel: &Channel) {
        let interested = self.watches.lock().get_mut(channel).map(|watch| {
            watch.signalled_at = Some(self.health.context.now());
            std::mem::take(&mut watch.interested)
        });
        self.tell(interested.into_iter().flatten());
    }

    fn on_event(&self, event: Event<'_>) {
        let context = &self.health.context;
        let Event::Message { channel, payload } = event else {
            self.on_close.notify(usize::MAX);
            return;
        };
        let pushes = reply::decode_pushes(payload);
        let mut pushes = pushes.filter(|push| push.entry.client == context.client).peekable();
        if pushes.peek().is_none() {
            for sharded in [false, true] {
                self.signal(&Channel { name: channel.into(), sharded });
            }
            return;
        }
        let outlook = self.health.outlook(self.health.context.now());
        let is_final =
            outlook.required_replicas == 0 && outlook.objection.is_none() && self.is_current();
        context.with_driver(|driver| {
            driver.update(|machine, now| {
                pushes.for_each(|push| machine.handle_push(now, push, is_final));
            });
        });
    }

    /// False once the address has moved on from the server that is listened to.
    fn is_current(&self) -> bool {
        self.health.is_current(*self.incarnation.lock())
    }

    /// Forgets the watches that nobody has asked for lately, and returns their channels.
    fn sweep(&self) -> Vec<Channel> {
        let oldest = self.health.context.now() - LINGER;
        let mut watches = self.watches.lock();
        watches.values_mut().for_each(|watch| watch.interested.retain(|(at, _)| *at >= oldest));
        let is_idle = |watch: &Watch| watch.asked_at < oldest && watch.signalled_at.is_some();
        watches.extract_if(|_, watch| is_idle(watch)).map(|(channel, _)| channel).collect()
    }
}

/// When a connection ends, however it does, so do its watches. Their waiters ask again.
struct Forget<'a>(&'a Board);

impl Drop for Forget<'_> {
    fn drop(&mut self) {
        let watches = std::mem::take(&mut *self.0.watches.lock());
        self.0.tell(watches.into_values().flat_map(|watch| watch.interested));
    }
}

async fn run(board: Arc<Board>, lane: Lane, channels: UnboundedReceiver<Channel>) {
    let context = &board.health.context;
    let mut channels = channels.ready_chunks(1000);
    while let Some(first) = channels.next().await {
        let forget = Forget(&board);
        if let Err(error) = serve(&board, lane, first, &mut channels).await {
            tracing::warn!(target: "dlock", %error, "wake-ups are down; waiters poll meanwhile");
            context.runtime(lane).sleep(PAUSE_AFTER_FAILURE).await;
        }
        while channels.next().now_or_never().flatten().is_some() {}
        drop(forget);
        context.with_driver(|driver| driver.reconnected());
    }
}

async fn serve(
    board: &Arc<Board>,
    lane: Lane,
    mut wanted: Vec<Channel>,
    channels: &mut (impl futures::stream::FusedStream<Item = Vec<Channel>> + Unpin),
) -> Result<()> {
    let (context, events) = (&board.health.context, Arc::downgrade(board));
    let mut closed = board.on_close.listen().fuse();
    let session = Session::open(context, lane, &board.health.endpoint, move |event| {
        events.upgrade().inspect(|board| board.on_event(event));
    })
    .await?;
    let info = board.health.observe(&session.send(&Health::probe(false)).await?)?;
    *board.incarnation.lock() = info.and_then(|info| info.incarnation);
    let mut sweep = futures::future::Fuse::terminated();
    while board.is_current() {
        try_join_all(wanted.iter().map(|channel| session.subscribe(channel))).await?;
        wanted.drain(..).for_each(|channel| board.signal(&channel));
        if futures::future::FusedFuture::is_terminated(&sweep) && !board.watches.lock().is_empty() {
            sweep = context.runtime(lane).sleep(SWEEP_EVERY).fuse();
        }
        select_biased! {
            () = closed => return Ok(()),
            () = sweep => {
                let idle = board.sweep();
                try_join_all(idle.iter().map(|channel| session.unsubscribe(channel))).await?;
                // Nothing else would show that the connection has gone silent.
                session.ask([Command::new("PING")]).await?;
            }
            more = channels.next() => match more {
                Some(more) => wanted = more,
                None => return Ok(()),
            },
        }
    }
    Ok(())
}
