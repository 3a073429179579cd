//! Joins the machine to the clock, the callers and the network.

mod exit;
mod requests;
mod watchdog;

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use event_listener::Event;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::backend::Backend;
use crate::clock::Instant;
use crate::machine::{Lane, Machine, Output};
use crate::net::{Context, Job, Router, Servers};
use crate::protocol::ClientId;
use crate::protocol::keys::{Keyspace, Spread};
use crate::target::Discovery;
use crate::{Error, Result, Runtime, Settings};

struct State {
    machine: Machine,
    /// When the watchdog will next look at the timers by itself.
    watchdog_wakes_at: Instant,
    /// While above zero, outputs are held back so that they leave together.
    corks: usize,
}

pub(crate) struct Driver {
    pub(crate) context: Arc<Context>,
    pub(crate) router: Router,
    state: Mutex<State>,
    wake_watchdog: Event,
}

impl Driver {
    /// Starts the watchdog, which runs until [`Self::close`]. Does not connect.
    pub(crate) fn start(
        servers: Servers,
        settings: Settings,
        backend: Arc<dyn Backend>,
        foreground: Arc<dyn Runtime>,
    ) -> Result<Arc<Self>> {
        let watchdog = foreground.dedicated().map_err(|error| {
            Error::Unreachable(format!("cannot start the watchdog's thread: {error}"))
        })?;
        let spread = match &servers {
            Servers::Quorum(_) => Spread::Quorum,
            Servers::One(target) if target.discovery == Discovery::Cluster => Spread::Cluster,
            Servers::One(_) => Spread::OnePrimary,
        };
        let client = client_id(foreground.random());
        let host = gethostname::gethostname().to_string_lossy().replace(' ', "_");
        let driver = Arc::new_cyclic(|driver| {
            let context = Arc::new(Context {
                keyspace: Keyspace { prefix: settings.prefix.clone(), spread },
                settings: settings.clone(),
                client,
                process: format!("{} {host} ", std::process::id()),
                backend,
                foreground,
                watchdog,
                driver: driver.clone(),
            });
            let machine = Machine::new(client, settings);
            Self {
                router: Router::new(context.clone(), servers),
                context,
                state: Mutex::new(State { machine, watchdog_wakes_at: Instant::NEVER, corks: 0 }),
                wake_watchdog: Event::new(),
            }
        });
        driver.context.watchdog.spawn(Box::pin(watchdog::run(driver.clone())));
        exit::flush_at_exit(&driver);
        Ok(driver)
    }

    /// Gives the machine an input and acts on its outputs.
    pub(crate) fn update<T>(&self, input: impl FnOnce(&mut Machine, Instant) -> T) -> T {
        let mut state = self.state.lock();
        let result = input(&mut state.machine, self.context.now());
        let next_timer = state.machine.poll_timeout();
        let wakes_watchdog = next_timer < state.watchdog_wakes_at || state.machine.is_finished();
        state.watchdog_wakes_at = state.watchdog_wakes_at.min(next_timer);

        let (mut jobs, mut notices) = ([Vec::new(), Vec::new()], SmallVec::<[Output; 2]>::new());
        if state.corks == 0 {
            for output in state.machine.poll_outputs() {
                match output {
                    Output::Send(lane, op) => jobs[lane as usize].push(Job::for_machine(op)),
                    notice => notices.push(notice),
                }
            }
        }
        // Sending and waking can run other code, which may come back here.
        drop(state);

        for (lane, jobs) in [Lane::Foreground, Lane::Watchdog].into_iter().zip(jobs) {
            if !jobs.is_empty() {
                self.router.send(lane, jobs);
            }
        }
        for notice in notices {
            match notice {
                Output::Decided(claim) => claim.on_verdict.wake(),
                Output::Ended(claim) => drop(claim.on_end.notify(usize::MAX)),
                Output::Receipt(receipt, result) => drop(receipt.send(result)),
                Output::Send(..) => {}
            }
        }
        if wakes_watchdog {
            self.wake_watchdog.notify(1);
        }
        result
    }

    /// Sends everything that `act` asks for in one flight. It must not block.
    pub(crate) fn together<T>(&self, act: impl FnOnce() -> T) -> T {
        struct Cork<'a>(&'a Driver);
        impl Drop for Cork<'_> {
            fn drop(&mut self) {
                self.0.state.lock().corks -= 1;
                self.0.update(|_, _| {});
            }
        }
        self.state.lock().corks += 1;
        let _cork = Cork(self);
        act()
    }

    pub(crate) fn reconnected(&self) {
        self.update(Machine::handle_reconnect);
    }

    /// Ends all holds and waits. Releases go on in the background.
    pub(crate) fn close(&self) {
        self.update(Machine::handle_shutdown);
    }

    pub(crate) fn has_pending_releases(&self) -> bool {
        self.state.lock().machine.has_pending_departures()
    }

    /// A timer that works whatever the caller's own runtime is doing.
    pub(crate) fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + use<> {
        self.context.watchdog.sleep(duration)
    }
}

fn client_id(random: u64) -> ClientId {
    let mut id = [0; 16];
    // Sixteen hex digits always fit.
    let _ = write!(&mut id[..], "{random:016x}");
    id
}
