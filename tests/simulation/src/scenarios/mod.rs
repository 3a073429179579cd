//! One story for each rule of terms that random faults seldom need. Without its rule, a story ends
//! with two holders, or with a pause that is too long.

mod empty_nodes;
mod holders;
mod idle_clients;
mod interrupted_moves;
mod late_records;
mod long_resharding;
mod lost_replicas;
mod moving_slots;
mod node_addresses;
mod outages;
mod passwords;
mod pauses;
mod quorum;
mod quorum_contention;
mod quorum_status;
mod removed_nodes;
mod resharding;
mod restarted_targets;
mod returning_replicas;
mod rollbacks;
mod sentinel_epochs;
mod slow_connections;
mod successors;
mod tickets;
mod undated_events;
mod unsynced_heirs;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use dlock::{Client, Guard, Value};
use dlock_workload::clock::Time;
use dlock_workload::locks::PREFIX;
use fastrand::Rng;
use futures::FutureExt;
use parking_lot::{Mutex, MutexGuard};

use crate::clients;
use crate::executor::{Executor, SimulatedRuntime, Thread};
use crate::plan::{Deployment, Topology};
use crate::world::{BYSTANDER, Host, Impairment, MovingAddress, Restored, State, World};

const A: Host = 0;
const B: Host = 1;
const C: Host = 2;
const D: Host = 3;
const STOCK: &str = "stock";
/// In seconds: a doubt has ended by then, on any topology.
const PAST_DOUBT: u64 = 80;
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// A world in which each client takes one lock, and keeps it for as long as it can.
struct Scene {
    executor: Arc<Executor>,
    lease: Duration,
    /// In place of the one that lists every server.
    url: Option<String>,
    holds: Arc<Holds>,
}

/// For each client, from its grant to the last deadline that `valid_for()` gave.
type Holds = Mutex<BTreeMap<Host, Range<Time>>>;

/// Keeps a hold that has just been granted up to date in `holds`, until it is lost.
async fn watch_hold(executor: &Arc<Executor>, holds: &Holds, client: Host, guard: &Guard) {
    let since = executor.now();
    while guard.is_held() {
        holds.lock().insert(client, since..executor.now() + guard.valid_for());
        executor.sleep(LOOK_EVERY).await;
    }
}

impl Scene {
    /// Returns the first `N` servers too: the primaries, and then their replicas.
    fn new<const N: usize>(topology: Topology, replicas: usize) -> (Self, [Host; N]) {
        let has_three = matches!(topology, Topology::Cluster | Topology::Quorum);
        Self::with_primaries(topology, if has_three { 3 } else { 1 }, replicas)
    }

    fn with_primaries<const N: usize>(
        topology: Topology,
        primaries: usize,
        replicas: usize,
    ) -> (Self, [Host; N]) {
        let deployment = Deployment {
            topology,
            primaries,
            replicas,
            // Nothing fails over by itself.
            failure_timeout: Duration::from_secs(3600),
            latency: Duration::from_micros(500),
            data_size: 1,
            waits_only_for_own_writes: false,
            evicts: false,
            is_behind_nat: false,
        };
        let mut random = Rng::with_seed(0);
        let executor = Executor::new(World::new(deployment, random.fork()), random);
        let lease = Duration::from_secs(30);
        let scene = Self { executor, lease, url: None, holds: Arc::default() };
        scene.wait(15);
        (scene, std::array::from_fn(|index| BYSTANDER + 1 + index))
    }

    fn world(&self) -> MutexGuard<'_, World> {
        self.executor.world.lock()
    }

    fn now(&self) -> Time {
        self.executor.now()
    }

    fn wait(&self, seconds: u64) {
        self.wait_for(Duration::from_secs(seconds));
    }

    fn wait_for(&self, duration: Duration) {
        let end = self.now() + duration;
        self.world().after(duration, |_| {});
        while self.now() < end {
            assert!(self.executor.step().is_ok(), "the clients are in a livelock");
        }
    }

    fn foreground_of(&self, client: Host) -> Thread {
        Thread { host: client, run: self.world().processes[client].run, is_watchdog: false }
    }

    /// Starts a client, which stays connected after `work`.
    fn start<F>(&self, client: Host, work: impl FnOnce(Client) -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send,
    {
        let thread = self.foreground_of(client);
        let runtime = SimulatedRuntime { executor: self.executor.clone(), thread, clock_rate: 1.0 };
        let builder = match &self.url {
            Some(url) => clients::simulated(dlock::builder(url), &runtime),
            None => clients::builder(&runtime),
        };
        let builder = builder.lease(self.lease);
        let process = async move {
            let locks = builder.connect_lazy().expect("the settings are valid");
            work(locks.clone()).await;
            std::future::pending::<()>().await;
        };
        self.executor.spawn(thread, process.boxed());
    }

    fn start_idle(&self, client: Host) {
        self.start(client, |_| async {});
    }

    /// Starts a client, which waits for the lock.
    fn ask(&self, client: Host, name: &'static str) {
        let (executor, holds) = (self.executor.clone(), self.holds.clone());
        self.start(client, move |locks| async move {
            let guard = loop {
                match locks.mutex(name).lock().await {
                    Ok(guard) => break guard,
                    Err(error) => assert!(error.is_transient(), "{client}: {error}"),
                }
                executor.sleep(LOOK_EVERY).await;
            };
            watch_hold(&executor, &holds, client, &guard).await;
        });
    }

    /// Waits until a client that has asked has its lock, and returns how long that took.
    fn await_grant(&self, client: Host) -> Duration {
        let started = self.now();
        while !self.holds.lock().contains_key(&client) {
            assert!(self.now() - started < Duration::from_secs(120), "{client} gets no lock");
            self.wait_for(LOOK_EVERY);
        }
        self.now() - started
    }

    /// Returns how long a new client waits for the lock.
    fn take(&self, client: Host, name: &'static str) -> Duration {
        self.ask(client, name);
        self.await_grant(client)
    }

    /// Gives a new client [`STOCK`], and waits until it trusts that hold for most of the horizon.
    fn take_confirmed(&self, client: Host) {
        self.take(client, STOCK);
        self.wait(3);
        assert!(self.valid_for(client) > Duration::from_secs(25), "the hold is not confirmed");
    }

    fn valid_for(&self, client: Host) -> Duration {
        self.holds.lock()[&client].end - self.now()
    }

    fn cut(&self, some: &[Host], others: &[Host]) {
        let pairs = some.iter().flat_map(|&a| others.iter().flat_map(move |&b| [(a, b), (b, a)]));
        let cuts = pairs.filter(|(a, b)| a != b).map(|(a, b)| (a, b, Impairment::Cut));
        self.world().network.impairments.extend(cuts);
    }

    /// Cuts these off from all other hosts.
    fn isolate(&self, side: &[Host]) {
        let others = (0..self.world().processes.len()).filter(|it| !side.contains(it));
        self.cut(side, &others.collect::<Vec<_>>());
    }

    fn heal(&self, host: Host) {
        self.world().network.impairments.retain(|(from, to, _)| ![*from, *to].contains(&host));
    }

    /// Ends a replica's link, and keeps it from making another.
    fn unlink(&self, primary: Host, replica: Host) {
        self.world().kill_link(primary, replica);
        self.cut(&[primary], &[replica]);
    }

    /// Promotes a replica behind a plain URL, whose address leads everybody there at once.
    fn move_address(&self, heir: Host) {
        self.world().move_address(heir, Duration::ZERO);
        self.wait_for(LOOK_EVERY);
    }

    /// `FAILOVER` behind a plain URL, whose address moves a little later.
    fn switch_over(&self, old: Host, new: Host) {
        self.world().follow(old, new);
        self.world().promote(new);
        self.wait(2);
        self.world().address = MovingAddress::to(new);
    }

    /// The record of a server outside a Cluster, as JSON.
    fn record(&self, server: Host) -> String {
        let key = format!("{PREFIX}term");
        match self.world().run_in_engine(server, &[b"HGET", key.as_bytes(), b"state"]) {
            Value::Bytes(state) => String::from_utf8_lossy(&state).into_owned(),
            _ => String::new(),
        }
    }

    fn replica_of(&self, primary: Host) -> Host {
        let world = self.world();
        let is_its_replica = |it: &Host| world.servers[it].upstream == Some(primary);
        world.replicas().into_iter().find(is_its_replica).expect("it has one")
    }

    fn sentinels(&self) -> [Host; 3] {
        let sentinels: Vec<_> = self.world().sentinels.keys().copied().collect();
        sentinels.try_into().expect("there are three")
    }

    /// Saves a server's data. The result restarts it with that snapshot.
    fn snapshot(&self, server: Host) -> impl FnOnce() {
        self.world().server(server).save();
        let saved = self.world().server(server).saved.clone();
        move || {
            let mut world = self.world();
            world.stop(server, State::Crashed);
            world.server(server).saved = saved;
            world.restart_server(server, Restored::OldSnapshot);
        }
    }

    /// Starts `next`, which must get [`STOCK`], but only once `holder` has stopped trusting it.
    #[track_caller]
    fn assert_is_handed_over(&self, holder: Host, next: Host) {
        self.take(next, STOCK);
        self.assert_no_overlap(holder, next);
    }

    #[track_caller]
    fn assert_no_overlap(&self, one: Host, other: Host) {
        let holds = self.holds.lock().clone();
        let (one, other) = (&holds[&one], &holds[&other]);
        assert!(one.end <= other.start || other.end <= one.start, "two holders: {holds:?}");
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        (0..=BYSTANDER).for_each(|host| self.world().stop(host, State::Off));
        self.executor.drop_tasks(|_| true);
    }
}
