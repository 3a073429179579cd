//! New connections that become slow, though well within the connect timeout, while open ones stay fast.

use dlock::Credentials;
use dlock::extend::{Backend, Connection, Endpoint, Events, Runtime};
use futures::future::BoxFuture;

use super::*;
use crate::backend::SimulatedBackend;

/// What takes the time.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    /// The provider of credentials.
    Provider,
    /// Resolving the name, or a TLS handshake.
    Dialing,
    /// What follows once the server has accepted the connection, such as a login.
    Greeting,
}

type Delay = Arc<Mutex<Duration>>;

struct SlowDialer(Arc<SimulatedBackend>, Delay, Step);

impl Backend for SlowDialer {
    fn connect(
        &self,
        endpoint: &Endpoint,
        runtime: Arc<dyn Runtime>,
        events: Events,
    ) -> BoxFuture<'static, dlock::Result<Box<dyn Connection>>> {
        let (backend, endpoint, delay) = (self.0.clone(), endpoint.clone(), *self.1.lock());
        let step = self.2;
        async move {
            if step == Step::Greeting {
                let connection = backend.connect(&endpoint, runtime.clone(), events).await?;
                runtime.sleep(delay).await;
                return Ok(connection);
            }
            runtime.sleep(delay).await;
            backend.connect(&endpoint, runtime, events).await
        }
        .boxed()
    }
}

impl Scene {
    /// Gives a new client [`STOCK`]. The result sets how long `step` takes for it from then on.
    fn take_with(&self, client: Host, step: Step) -> (Client, Delay) {
        let thread = self.foreground_of(client);
        let (executor, delay) = (self.executor.clone(), Delay::default());
        let runtime = SimulatedRuntime { executor: executor.clone(), thread, clock_rate: 1.0 };
        let (builder, its_delay) = (clients::builder(&runtime), delay.clone());
        let builder = match step {
            Step::Provider => builder.credentials(move || {
                let answered = executor.sleep(*its_delay.lock());
                answered.map(|()| Ok(Credentials::new("app", "secret")))
            }),
            Step::Dialing | Step::Greeting => builder.custom_backend(SlowDialer(
                Arc::new(SimulatedBackend { executor, thread }),
                its_delay,
                step,
            )),
        };
        let locks = builder.connect_lazy().expect("the settings are valid");
        let (executor, holds, own) = (self.executor.clone(), self.holds.clone(), locks.clone());
        let hold = async move {
            let guard = own.mutex(STOCK).lock().await.expect("it is free");
            watch_hold(&executor, &holds, client, &guard).await;
        };
        self.executor.spawn(thread, hold.boxed());
        self.await_grant(client);
        (locks, delay)
    }

    /// Whether a client that is already connected gets another lock within `seconds`.
    fn is_served(&self, client: Host, locks: &Client, seconds: u64) -> bool {
        let (locks, is_served) = (locks.clone(), Arc::new(Mutex::new(false)));
        let (executor, noted) = (self.executor.clone(), is_served.clone());
        let ask = async move {
            while locks.mutex("other").lock().await.is_err() {
                executor.sleep(LOOK_EVERY).await;
            }
            *noted.lock() = true;
        };
        self.executor.spawn(self.foreground_of(client), ask.boxed());
        self.wait(seconds);
        *is_served.lock()
    }
}

/// The replica has reconnected once, long ago, so a plain URL needs new connections for its word.
fn after_a_reconnect(topology: Topology, step: Step) -> (Scene, Client, Delay) {
    let (scene, [primary, replica]) = Scene::new(topology, 1);
    scene.world().kill_link(primary, replica);
    scene.wait(5);
    let (locks, delay) = scene.take_with(A, step);
    scene.wait(PAST_DOUBT);
    assert!(scene.valid_for(A) > Duration::from_secs(25), "the hold is not confirmed");
    (scene, locks, delay)
}

/// The delays in ms with which the holder loses its lock, or its client gets no other.
fn failures(step: Step, delays_ms: &[u64]) -> Vec<String> {
    let mut failures = Vec::new();
    for topology in [Topology::Sentinel, Topology::Plain] {
        for &delay_ms in delays_ms {
            let (scene, locks, delay) = after_a_reconnect(topology, step);
            *delay.lock() = Duration::from_millis(delay_ms);
            let slowed = scene.now();
            scene.wait(15);
            let is_served = scene.is_served(A, &locks, 45);
            let is_kept = scene.valid_for(A) > Duration::ZERO;
            let held_for = scene.holds.lock()[&A].end - slowed;
            failures.extend((!is_served || !is_kept).then(|| {
                format!("{topology:?}, {delay_ms} ms: held for {held_for:?}, served: {is_served}")
            }));
        }
    }
    failures
}

#[test]
fn a_holder_outlasts_a_provider_that_becomes_slow_or_hangs() {
    let failures = failures(Step::Provider, &[700, 3_600_000]);
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn a_holder_outlasts_new_connections_that_become_slow() {
    let failures = failures(Step::Dialing, &[700, 2500]);
    assert!(failures.is_empty(), "{failures:#?}");
}

/// The provider answers at once, but it runs on the application's executor.
#[test]
fn a_holder_with_a_provider_keeps_its_lock_while_its_executor_is_blocked() {
    let is_lost = |step: &Step| {
        let (scene, _locks, _) = after_a_reconnect(Topology::Plain, *step);
        scene.world().processes[A].blocks += 1;
        scene.wait(40);
        scene.world().processes[A].blocks -= 1;
        scene.wait(1);
        scene.valid_for(A).is_zero()
    };
    let lost: Vec<_> = [Step::Dialing, Step::Provider].into_iter().filter(is_lost).collect();
    assert!(lost.is_empty(), "{lost:?}");
}

/// In doubt, a hold is trusted for 4 s after the last new connection.
#[test]
fn a_holder_whose_provider_hangs_outlasts_the_death_of_a_replica() {
    let (scene, [_, replica]) = Scene::new(Topology::Plain, 1);
    let (_locks, delay) = scene.take_with(A, Step::Provider);
    *delay.lock() = Duration::from_secs(3600);
    scene.wait(PAST_DOUBT);
    assert!(scene.valid_for(A) > Duration::from_secs(25), "the hold is not confirmed");
    scene.world().stop(replica, State::Crashed);
    scene.wait(PAST_DOUBT);
    assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
}

/// In doubt, a hold is trusted for 4 s after the last new connection was asked for. Two in a row take longer.
#[test]
fn a_holder_whose_connections_are_slow_outlasts_the_death_of_a_replica() {
    for topology in [Topology::Plain, Topology::Cluster] {
        let (scene, [_, replica]) = Scene::with_primaries(topology, 1, 1);
        let (_locks, delay) = scene.take_with(A, Step::Dialing);
        scene.wait(PAST_DOUBT);
        *delay.lock() = Duration::from_millis(2200);
        scene.wait(15);
        scene.world().stop(replica, State::Crashed);
        scene.wait(PAST_DOUBT);
        assert!(scene.valid_for(A) > Duration::ZERO, "{topology:?}: the holder has lost its lock");
    }
}

/// A runtime with one thread stands still between two calls of `block_on`, while probes go on.
#[test]
fn calls_of_a_provider_do_not_pile_up_on_an_executor_that_stands_still() {
    let (scene, []) = Scene::new(Topology::Plain, 0);
    let (executor, thread) = (scene.executor.clone(), scene.foreground_of(A));
    let calls = Arc::new(Mutex::new(0));
    let counted = calls.clone();
    let builder = clients::builder(&SimulatedRuntime { executor, thread, clock_rate: 1.0 });
    let builder = builder.credentials(move || {
        *counted.lock() += 1;
        async { Ok(Credentials::new("app", "secret")) }
    });
    let _locks = builder.connect_lazy().expect("the settings are valid");
    scene.wait(5);
    scene.world().processes[A].blocks += 1;
    scene.wait(300);
    *calls.lock() = 0;
    scene.world().processes[A].blocks -= 1;
    scene.wait_for(LOOK_EVERY);
    assert_eq!(*calls.lock(), 1);
}

/// The flush closes no connection, and a term begins only on the word of a new one.
#[test]
fn a_holder_whose_provider_is_slow_claims_its_lock_back_after_a_flush() {
    let mut failures = Vec::new();
    for delay_ms in [500, 700] {
        let (scene, [server]) = Scene::new(Topology::Plain, 0);
        let (_locks, delay) = scene.take_with(A, Step::Provider);
        *delay.lock() = Duration::from_millis(delay_ms);
        scene.wait(20);
        scene.world().flush(server);
        scene.wait(45);
        failures.extend(scene.valid_for(A).is_zero().then_some(delay_ms));
    }
    assert!(failures.is_empty(), "{failures:?}");
}

/// `A` sees the flush within a second, and has to lengthen the first pause that `B` begins.
#[test]
fn a_holder_whose_provider_hangs_lengthens_the_first_pause_after_a_flush() {
    let (scene, [server]) = Scene::new(Topology::Plain, 0);
    let (_locks, delay) = scene.take_with(A, Step::Provider);
    *delay.lock() = Duration::from_secs(3600);
    scene.wait(20);
    scene.world().flush(server);
    scene.ask(B, STOCK);
    scene.wait(45);
    assert!(!scene.holds.lock().contains_key(&B), "the lock has gone to another");
    assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
}

/// The old host is silent, so only a new connection finds the new server before its first pause ends.
#[test]
fn a_holder_whose_connections_are_slow_reaches_an_empty_server_in_its_first_pause() {
    let mut overlaps = Vec::new();
    let delays = [
        (Step::Dialing, 500),
        (Step::Dialing, 700),
        (Step::Dialing, 1500),
        (Step::Provider, 3_600_000),
    ];
    for ((step, delay_ms), phase_ms) in
        delays.into_iter().flat_map(|it| [0, 250, 500, 750].map(|at| (it, at)))
    {
        let (scene, [old]) = Scene::new(Topology::Plain, 0);
        let (_locks, delay) = scene.take_with(A, step);
        scene.wait(3);
        *delay.lock() = Duration::from_millis(delay_ms);
        scene.wait_for(Duration::from_millis(phase_ms));
        scene.world().stop(old, State::Off);
        let empty = scene.world().add_server(None);
        scene.world().address = MovingAddress::to(empty);
        scene.ask(B, STOCK);
        scene.wait(45);
        let holds = scene.holds.lock().clone();
        let overlap = holds.get(&B).filter(|it| it.start < holds[&A].end);
        overlaps.extend(overlap.map(|it| (delay_ms, phase_ms, holds[&A].end - it.start)));
    }
    assert!(overlaps.is_empty(), "two holders: {overlaps:?}");
}

/// A connection for the other lock finds the new server first, and the watchdog starts on another. That
/// of a probe then opens, and is the only one in time.
#[test]
fn a_busy_holder_whose_connections_are_slow_reaches_an_empty_server_in_its_first_pause() {
    for (topology, delay_ms, silent_for_ms) in
        [(Topology::Plain, 1400, 4780), (Topology::Sentinel, 1650, 6020)]
    {
        let (scene, [server]) = Scene::new(topology, 0);
        let (locks, delay) = scene.take_with(A, Step::Greeting);
        let executor = scene.executor.clone();
        let work = async move {
            loop {
                drop(locks.mutex("other").try_lock().await);
                executor.sleep(Duration::from_millis(200)).await;
            }
        };
        scene.executor.spawn(scene.foreground_of(A), work.boxed());
        scene.wait(5);
        *delay.lock() = Duration::from_millis(delay_ms);
        scene.world().stop(server, State::Off);
        scene.wait_for(Duration::from_millis(silent_for_ms));
        if topology == Topology::Plain {
            let empty = scene.world().add_server(None);
            scene.world().address = MovingAddress::to(empty);
        } else {
            scene.world().restart_server(server, Restored::Nothing);
        }
        scene.ask(B, STOCK);
        scene.wait(8);
        assert!(!scene.holds.lock().contains_key(&B), "{topology:?}: two holders");
    }
}

/// No host is silent, so there is no probe. A connection for another lock finds the new process just before
/// the watchdog's does, which must not start again.
#[test]
fn a_holder_needs_one_connection_to_reach_a_server_that_has_crashed() {
    for (delay_ms, down_ms) in [(1700, 500), (2000, 1100), (2500, 3050)] {
        let (scene, [server]) = Scene::new(Topology::Sentinel, 0);
        let (locks, delay) = scene.take_with(A, Step::Greeting);
        scene.wait(5);
        *delay.lock() = Duration::from_millis(delay_ms);
        scene.world().stop(server, State::Crashed);
        scene.wait_for(Duration::from_millis(down_ms));
        scene.world().restart_server(server, Restored::Nothing);
        let work = async move { drop(locks.mutex("other").try_lock().await) };
        scene.executor.spawn(scene.foreground_of(A), work.boxed());
        scene.ask(B, STOCK);
        scene.wait(8);
        assert!(!scene.holds.lock().contains_key(&B), "{delay_ms} ms: two holders");
    }
}
