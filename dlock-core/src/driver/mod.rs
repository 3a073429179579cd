//! Joins the callers, the machine, the topology and the transport. It has the mutexes, reads the
//! clock and runs the background tasks, and leaves every decision to the machine and the topology.

mod arbiter;
mod exchange;
mod exit;
mod fork;
mod heartbeat;
mod node;
mod quorum;
mod reporter;
mod requests;
mod revocations;
mod routing;
mod sweeper;
mod verdict;
mod vote;
mod wake_ups;
mod watchdog;

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use event_listener::Event;
use futures::FutureExt;
use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;

pub(crate) use self::requests::{Call, ServerState, parse_time};
use self::routing::Routes;
pub(crate) use self::routing::Servers;
use crate::backend::Backend;
use crate::clock::Instant;
use crate::machine::{self, Machine};
use crate::protocol::keys::{Deployment, Keyspace};
use crate::protocol::{Answer, ClientId, Op};
use crate::runtime::{Lane, Lanes, until};
use crate::topology::{self, Topology};
use crate::transport::{Batch, Dialer, Recipient, Request, Work};
use crate::{Error, Result, Runtime, Settings};

/// A client with very long timeouts and no server must not keep its process for as long.
const LONGEST_WAIT_FOR_RELEASES: Duration = Duration::from_secs(10);

struct State {
    machine: Machine,
    /// When the watchdog will next look at the timers by itself.
    watchdog_wakes_at: Instant,
}

/// Its tasks keep it alive, and they all end soon after [`Self::close`].
pub(crate) struct Driver {
    pub(crate) settings: Settings,
    /// As the URL has it, behind a proxy that shards, and in a Cluster; and which the server needs.
    keyspaces: ([Keyspace; 3], AtomicUsize),
    pub(crate) client: ClientId,
    generation: fork::Generation,
    pub(crate) servers: Servers,
    /// `"pid host "`.
    process: String,
    lanes: Lanes,
    dialer: Dialer,
    reporter: reporter::Reporter,
    state: Mutex<State>,
    wake_watchdog: Event,
    topology: Mutex<Topology>,
    /// Tells the tasks that follow the topology to see again what is due.
    topology_changed: Event,
    routes: RwLock<Routes>,
    /// How many of a quorum's operations some member has yet to answer.
    open_votes: AtomicUsize,
}

impl Driver {
    /// Starts the watchdog, which runs until [`Self::close`]. Does not connect.
    pub(crate) fn start(
        servers: Servers,
        settings: Settings,
        backend: Arc<dyn Backend>,
        foreground: Arc<dyn Runtime>,
    ) -> Result<Arc<Self>> {
        let lanes = Lanes::start(foreground).map_err(|error| {
            Error::Unreachable(format!("cannot start the watchdog's thread: {error}").into())
        })?;
        let keyspace = Keyspace::new(&settings.prefix, servers.deployment());
        let (client, host) = (client_id(lanes.random()), gethostname::gethostname());
        let machine = Machine::new(client, settings.clone());
        let keyspaces = [
            keyspace.clone(),
            keyspace.behind_proxy(),
            Keyspace::new(&settings.prefix, Deployment::Cluster),
        ];
        let driver = Arc::new(Self {
            topology: Topology::new(
                keyspace.clone(),
                settings.clone(),
                servers.seeds(),
                lanes.random(),
            )
            .into(),
            dialer: Dialer::new(
                backend,
                lanes.runtime(Lane::Foreground),
                &settings,
                servers.seeds(),
                matches!(servers, Servers::Quorum(_)),
            ),
            process: format!(
                "{} {} ",
                std::process::id(),
                host.to_string_lossy().replace(' ', "_")
            ),
            state: Mutex::new(State { machine, watchdog_wakes_at: Instant::NEVER }),
            reporter: reporter::Reporter::default(),
            wake_watchdog: Event::new(),
            topology_changed: Event::new(),
            routes: RwLock::default(),
            open_votes: AtomicUsize::new(0),
            settings,
            keyspaces: (keyspaces, AtomicUsize::new(0)),
            client,
            generation: fork::Generation::current(),
            servers,
            lanes,
        });
        driver.spawn(watchdog::run(driver.clone(), exit::FlushAtExit::new(&driver)));
        driver.update_topology(Topology::handle_use);
        driver.follow_keyspace();
        crate::telemetry::describe();
        Ok(driver)
    }

    pub(crate) fn keyspace(&self) -> &Keyspace {
        &self.keyspaces.0[self.keyspaces.1.load(SeqCst)]
    }

    fn follow_keyspace(self: &Arc<Self>) {
        if self.keyspace().deployment == Deployment::Cluster {
            self.spawn(arbiter::follow_cluster(self.clone()));
        }
    }

    pub(crate) fn now(&self) -> Instant {
        self.lanes.now()
    }

    pub(crate) fn read<T>(&self, query: impl FnOnce(&Machine, Instant) -> T) -> T {
        query(&self.state.lock().machine, self.now())
    }

    /// Gives the machine an input and acts on its outputs.
    pub(crate) fn update<T>(self: &Arc<Self>, input: impl FnOnce(&mut Machine, Instant) -> T) -> T {
        let mut state = self.state.lock();
        let result = input(&mut state.machine, self.now());
        let next_timer = state.machine.poll_timeout();
        let wakes_watchdog = next_timer < state.watchdog_wakes_at || state.machine.is_finished();
        state.watchdog_wakes_at = state.watchdog_wakes_at.min(next_timer);

        let (mut requests, mut notices) =
            ([Vec::new(), Vec::new()], SmallVec::<[machine::Output; 2]>::new());
        for output in state.machine.poll_outputs() {
            match output {
                machine::Output::Send(lane, op) => {
                    requests[lane as usize].push(Request::for_recipient(op))
                }
                machine::Output::Fenced(lane, call, reply) => requests[lane as usize]
                    .push(Request::new(Work::Call(Box::new((*call).into()), reply))),
                notice => notices.push(notice),
            }
        }
        // Sending and waking can run other code, which may come back here.
        drop(state);

        if wakes_watchdog {
            self.wake_watchdog.notify(1);
        }
        for (lane, requests) in [Lane::Foreground, Lane::Watchdog].into_iter().zip(requests) {
            if !requests.is_empty() {
                self.send(lane, requests);
            }
        }
        for notice in notices {
            match notice {
                machine::Output::Decided(claim) => claim.on_verdict.wake(),
                machine::Output::Ended(claim) => drop(claim.on_end.notify(usize::MAX)),
                machine::Output::Receipt(receipt, result) => drop(receipt.send(result)),
                machine::Output::Event(event) => self.reporter.report(event),
                machine::Output::FirstHold => self.spawn(revocations::run(self.clone())),
                machine::Output::CloseSpares => self.close_spares_soon(),
                machine::Output::Send(..) | machine::Output::Fenced(..) => {}
            }
        }
        result
    }

    /// A task runs after those that are ready, which is just when a release would have left.
    fn close_spares_soon(self: &Arc<Self>) {
        let (driver, lane) = (self.clone(), self.lanes.usable(Lane::Foreground));
        self.lanes
            .runtime(lane)
            .spawn(Box::pin(async move { driver.update(Machine::handle_yield) }));
    }

    /// Gives the topology an input and acts on its outputs.
    fn update_topology<T>(self: &Arc<Self>, input: impl FnOnce(&mut Topology, Instant) -> T) -> T {
        let mut topology = self.topology.lock();
        let result = input(&mut topology, self.now());
        let outputs = topology.poll_outputs();
        // Before any other task can learn from the topology that the server is ready.
        let needed = self.keyspaces.0.iter().position(|it| it == topology.keyspace()).unwrap_or(0);
        let has_new_keyspace = self.keyspaces.1.swap(needed, SeqCst) != needed;
        drop(topology);
        if has_new_keyspace {
            self.follow_keyspace();
        }
        for output in outputs {
            match output {
                topology::Output::LayoutChanged => self.follow_layout(),
                topology::Output::Term(update) => {
                    self.update(|machine, now| machine.handle_term(now, &update))
                }
                topology::Output::EvictionChanged => self.update(Machine::handle_reconnect),
                topology::Output::Event(event) => self.reporter.report(event),
            }
        }
        self.topology_changed.notify(usize::MAX);
        result
    }

    /// Waits until the time that `due` gives, which any change of the topology may move. Returns
    /// false if that is never, or the client has closed.
    async fn wait_until(&self, due: impl Fn(&mut Topology, Instant) -> Option<Instant>) -> bool {
        loop {
            let (changed, now) = (self.topology_changed.listen(), self.now());
            let due = due(&mut self.topology.lock(), now);
            match due.filter(|_| !self.routes.read().is_closed) {
                None => return false,
                Some(due) if due <= now => return true,
                Some(Instant::NEVER) => changed.await,
                Some(due) => drop(until(self.sleep(due - now), changed).await),
            }
        }
    }

    /// Ends all holds and waits. Releases go on in the background.
    pub(crate) fn close(self: &Arc<Self>) {
        if !self.is_inherited() {
            self.update(Machine::handle_shutdown);
        }
    }

    /// Whether a process that has waited for this long to leave nothing behind should wait on.
    pub(crate) fn is_still_releasing(&self, waited: Duration) -> bool {
        let timeout = self.settings.response_timeout;
        let is_releasing = |machine: &Machine, _| {
            waited < timeout && machine.has_pending_releases()
                || waited < 2 * timeout && machine.has_acquires_in_doubt()
        };
        !self.is_inherited() && waited < LONGEST_WAIT_FOR_RELEASES && self.read(is_releasing)
    }

    pub(crate) fn random(&self) -> u64 {
        self.lanes.random()
    }

    /// A timer that works whatever the caller's own runtime is doing.
    pub(crate) fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + use<> {
        self.lanes.runtime(Lane::Watchdog).sleep(duration)
    }

    /// Runs a task whatever the caller's own runtime is doing.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.lanes.runtime(Lane::Watchdog).spawn(task.boxed());
    }

    /// Runs the user's code, on the runtime that its caller is in.
    pub(crate) fn spawn_for_caller(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.lanes.runtime(Lane::Foreground).spawn_for_caller(task.boxed());
    }

    fn batch(self: &Arc<Self>, requests: Vec<Request>) -> Batch {
        Batch::new(self.clone(), requests)
    }
}

impl Recipient for Driver {
    fn take_answers(self: Arc<Self>, answers: Vec<(Op, Answer)>) {
        self.update(|machine, now| {
            answers.into_iter().for_each(|(op, it)| machine.handle_answer(now, &op, it))
        });
    }
}

fn client_id(random: u64) -> ClientId {
    let mut id = [0; 16];
    // Sixteen hex digits always fit.
    let _ = write!(&mut id[..], "{random:016x}");
    id
}
