//! The connections to one data server, and the tasks that feed them.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::mpsc::UnboundedReceiver;
use futures::channel::oneshot;
use futures::future::{Shared, select_ok};
use parking_lot::Mutex;

use super::Driver;
use crate::backend::{Channel, Event};
use crate::clock::Instant;
use crate::machine::Machine;
use crate::runtime::{Lane, until};
use crate::target::{Address, Endpoint};
use crate::topology::{Durability, Topology, address_has_moved};
use crate::transport::{Batch, Connection, Mailbox, Request, Subscriptions, batcher};
use crate::{Error, Result};

/// However short the lease, a request of the watchdog's gets this long.
const LEAST_TIMEOUT: Duration = Duration::from_millis(300);
/// A quorum asks a dead member for every lock, and must not open a connection each time.
const RECONNECT_AFTER: Duration = Duration::from_millis(10);

pub(super) struct Node {
    pub(super) endpoint: Endpoint,
    /// For requests that never wait for replicas, and for those that do.
    batchers: [Mailbox<Batch>; 2],
    /// As of the last heartbeat, to choose between them with no look at the topology.
    pub(super) durability: Mutex<Durability>,
    /// Heartbeats keep it open, so a renewal needs no new connection to a server that takes no more.
    pub(super) watchdog_connection: ConnectionSlot,
    pub(super) subscriptions: Subscriptions,
    pub(super) subscriber: Mailbox<Channel>,
    /// In a quorum, the highest of this client's entries that it may have got, and when it last got any.
    pub(super) latest_entry: Mutex<(u64, Instant)>,
    close: Mutex<Option<oneshot::Sender<()>>>,
    closed: Shared<oneshot::Receiver<()>>,
}

/// A connection, and the process that it leads to.
pub(super) struct Link {
    pub(super) connection: Connection,
    pub(super) run: String,
}

/// A link that nothing relies on yet.
struct NewLink {
    link: Link,
    took: Duration,
    /// Who is told when it closes. Only set once it has worked: holders would otherwise spin on a proxy
    /// that accepts and closes.
    listener: Arc<OnceLock<Arc<Driver>>>,
}

/// A connection that is opened when it is needed.
#[derive(Default)]
pub(super) struct ConnectionSlot {
    last: futures::lock::Mutex<Option<Attempt>>,
    /// That of a probe which has found a new process.
    spare: Mutex<Option<NewLink>>,
}

/// A connection, or why there is none and since when.
type Attempt = Result<Arc<Link>, (Error, Instant)>;

impl Node {
    pub(super) fn new(endpoint: Endpoint) -> Arc<Self> {
        let (close, closed) = oneshot::channel();
        let (batchers, durability, watchdog_connection, subscriptions, subscriber) =
            Default::default();
        let (close, closed) = (Mutex::new(Some(close)), closed.shared());
        Arc::new(Self {
            endpoint,
            batchers,
            durability,
            watchdog_connection,
            subscriptions,
            subscriber,
            latest_entry: Mutex::new((0, Instant::ZERO)),
            close,
            closed,
        })
    }

    pub(super) fn address(&self) -> &Address {
        &self.endpoint.address
    }

    /// Ends its tasks, which closes its connections and fails what is under way on them.
    pub(super) fn close(&self) {
        let close = self.close.lock().take();
        drop(close);
    }

    /// Runs one of its tasks until the node is closed.
    pub(super) async fn while_open(&self, task: impl Future) {
        if self.close.lock().is_some() {
            until(self.closed.clone(), task).await;
        }
    }

    pub(super) fn send(
        self: &Arc<Self>,
        driver: &Arc<Driver>,
        lane: Lane,
        mut requests: Vec<Request>,
    ) {
        let durability = *self.durability.lock();
        let durable = requests
            .extract_if(.., |it| !it.is_read() && durability.applies_to(it.as_op()))
            .collect();
        for (waits, requests) in [(false, requests), (true, durable)] {
            if !requests.is_empty() {
                let start =
                    |lane, batches| self.clone().feed(driver.clone(), lane, waits, batches).boxed();
                self.batchers[usize::from(waits)].send(
                    &driver.lanes,
                    lane,
                    driver.batch(requests),
                    start,
                );
            }
        }
    }

    async fn feed(
        self: Arc<Self>,
        driver: Arc<Driver>,
        lane: Lane,
        waits: bool,
        batches: UnboundedReceiver<Batch>,
    ) {
        let own = ConnectionSlot::default();
        let slot = if lane == Lane::Watchdog && !waits { &self.watchdog_connection } else { &own };
        let exchange = |batch| driver.exchange(&self, slot, lane, batch).boxed();
        self.while_open(batcher::run(
            batches,
            driver.clone(),
            batcher::Limits::new(lane, waits),
            exchange,
        ))
        .await;
    }
}

impl Driver {
    /// The slot's connection, which is opened anew unless it still leads to the node's server.
    pub(super) async fn link(
        self: &Arc<Self>,
        node: &Node,
        slot: &ConnectionSlot,
        lane: Lane,
    ) -> Result<Arc<Link>> {
        let mut last = slot.last.lock().await;
        if let Some(spare) = self.take_spare(node, slot) {
            *last = Some(Ok(self.rely_on(spare, lane)));
        }
        match &*last {
            Some(Ok(link)) if !link.connection.is_closed() && self.is_current(node, link) => {
                return Ok(link.clone());
            }
            Some(Err((error, at))) if self.now() - *at < RECONNECT_AFTER => {
                return Err(error.clone());
            }
            _ => *last = None,
        }
        // Boxed, so that every pipeline's future need not have room for it.
        let link = Box::pin(self.open_link(node, slot, lane)).await;
        *last = Some(link.clone().map_err(|error| (error, self.now())));
        link
    }

    /// Opens a connection to see where the node's address leads. If that is a new process, its first pause
    /// may leave no time to open another, so heartbeats go on with this one.
    pub(super) async fn probe(self: &Arc<Self>, node: &Node) {
        let known = self.topology.lock().run_of(node.address());
        // A failure shows in the word that does not come.
        if let Ok(new) = self.new_link(node, Lane::Watchdog).await
            && known.is_some_and(|run| run != new.link.run)
        {
            *node.watchdog_connection.spare.lock() = Some(new);
            self.topology_changed.notify(usize::MAX);
        }
    }

    fn take_spare(&self, node: &Node, slot: &ConnectionSlot) -> Option<NewLink> {
        let spare = slot.spare.lock().take();
        spare.filter(|it| self.is_current(node, &it.link))
    }

    async fn open_link(
        self: &Arc<Self>,
        node: &Node,
        slot: &ConnectionSlot,
        lane: Lane,
    ) -> Result<Arc<Link>> {
        let spare_due = |_: &mut Topology, now| {
            Some(if slot.spare.lock().is_some() { now } else { Instant::NEVER })
        };
        let new = until(self.wait_until(spare_due), self.reach_latest_process(node, lane)).await;
        let new = new.or_else(|| self.take_spare(node, slot).map(Ok));
        Ok(self.rely_on(new.ok_or_else(|| address_has_moved(node.address()))??, lane))
    }

    /// Another connection may find a new process meanwhile. The first attempt is then hanging on the old
    /// one's host, or has nearly reached the new one, so a second goes beside it.
    async fn reach_latest_process(self: &Arc<Self>, node: &Node, lane: Lane) -> Result<NewLink> {
        let known = self.topology.lock().run_of(node.address());
        let second_due = |topology: &mut Topology, now| {
            let has_moved = known.is_some() && topology.run_of(node.address()) != known;
            Some(if has_moved { now } else { Instant::NEVER })
        };
        let mut first = self.new_link(node, lane).boxed();
        match until(self.wait_until(second_due), &mut first).await {
            Some(new) => new,
            None => Ok(select_ok([first, self.new_link(node, lane).boxed()]).await?.0),
        }
    }

    async fn new_link(self: &Arc<Self>, node: &Node, lane: Lane) -> Result<NewLink> {
        let (started, listener) = (self.now(), Arc::new(OnceLock::<Arc<Self>>::new()));
        let told = listener.clone();
        let on_close = move |_: Event<'_>| {
            told.get().into_iter().for_each(|it| it.update(Machine::handle_reconnect))
        };
        let link = self.connect(node, lane, on_close).await?;
        Ok(NewLink { link, took: self.now() - started, listener })
    }

    fn rely_on(self: &Arc<Self>, new: NewLink, lane: Lane) -> Arc<Link> {
        let NewLink { mut link, took, listener } = new;
        listener.get_or_init(|| self.clone());
        if lane == Lane::Watchdog {
            // One silent connection must not use up a short lease, unless the network is that slow.
            let most = (self.settings.lease / 3).max(took * 2).max(LEAST_TIMEOUT);
            link.connection.shorten_timeout(most);
        }
        Arc::new(link)
    }

    /// Opens a connection, and tells the topology where it has led.
    pub(super) async fn connect(
        self: &Arc<Self>,
        node: &Node,
        lane: Lane,
        events: impl Fn(Event<'_>) + Send + Sync + 'static,
    ) -> Result<Link> {
        let asked_at = self.now();
        let connection =
            self.dialer.connect(self.lanes.runtime(lane), &node.endpoint, events).await?;
        loop {
            let handshake = self.topology.lock().handshake();
            let replies = connection.send(&handshake.commands).await?;
            let run = self.update_topology(|topology, now| {
                topology.handle_handshake(now, node.address(), asked_at, &handshake, replies)
            });
            if let Some(run) = run.map_err(|error| connection.named(error))? {
                return Ok(Link { run, connection });
            }
        }
    }

    pub(super) fn is_current(&self, node: &Node, link: &Link) -> bool {
        self.topology.lock().is_current(node.address(), &link.run)
    }
}

impl ConnectionSlot {
    /// A connection's callback keeps the driver alive, so it must not outlive the node's tasks.
    pub(super) fn clear(&self) {
        let link = self.last.try_lock().and_then(|mut open| open.take());
        drop(link);
    }
}
