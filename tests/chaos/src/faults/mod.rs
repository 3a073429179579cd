//! The seeded schedules of faults.
//!
//! Four [schedules](Schedule) run side by side, so a replica may be restarting and a link silent
//! while a primary fails over. A fault that finds its server dead or its failover refused has
//! missed, and is not counted. The faults keep to what dlock assumes: a plain URL's address moves
//! within a few seconds, and the bystander can reach a server that has lost its data.

mod data_loss;
mod failover;
mod kinds;
mod links;
mod servers;

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, RwLock};
use std::thread;
use std::time::Duration;

use anyhow::Context;
use dlock_testkit::{Sentinel, Topology};
use dlock_workload::clock::{Time, some_millis};
use dlock_workload::locks::{Lock, WORKERS};
use fastrand::Rng;
use strum::VariantArray;

pub use self::kinds::{Fault, Schedule};
use crate::clock::now;
use crate::crew::Crew;
use crate::stage::{Shard, Stage};

/// Longer than any fault on links or servers lasts.
const OTHER_FAULTS_END_WITHIN: Duration = Duration::from_secs(15);
const POISONED: &str = "no schedule has panicked";

/// A fault, from when it struck until it was undone.
#[derive(Clone, Copy, Debug)]
pub struct Strike {
    pub fault: Fault,
    pub during: (Time, Time),
    /// Whether it is a fault on a primary, and left another in its place.
    pub has_deposed: bool,
}

/// What the schedules share.
struct Storm<'a, 'c> {
    faults: Vec<Fault>,
    stage: &'a Stage,
    end: Time,
    crew: Mutex<&'a mut Crew<'c>>,
    strikes: Mutex<Vec<Strike>>,
    /// Shared by the faults on links and servers, and owned by one that strikes alone.
    turn: RwLock<()>,
}

/// Deals one fault.
struct Injector<'a, 'c> {
    storm: &'a Storm<'a, 'c>,
    stage: &'a Stage,
    random: Rng,
}

/// Injects those of `faults` that suit the stage until `end`, and leaves everything healthy.
pub fn inject(
    faults: &[Fault],
    stage: &Stage,
    crew: &mut Crew,
    end: Time,
    random: &mut Rng,
) -> anyhow::Result<Vec<Strike>> {
    let deployment = &stage.deployment;
    let faults = faults.iter().copied().filter(|it| it.suits(deployment.topology())).collect();
    let (strikes, turn) = Default::default();
    let storm = &Storm { faults, stage, end, crew: Mutex::new(crew), strikes, turn };
    thread::scope(|scope| {
        let start = |&schedule| {
            let random = random.fork();
            scope.spawn(move || storm.follow(schedule, random))
        };
        let running: Vec<_> = Schedule::VARIANTS.iter().map(start).collect();
        running.into_iter().try_for_each(|schedule| schedule.join().expect(POISONED))
    })?;
    thread::sleep(end - now());
    deployment.as_sentinel().map_or_else(|| deployment.wait_until_settled(), Sentinel::restore)?;
    let mut strikes = storm.strikes.lock().expect(POISONED).clone();
    strikes.sort_by_key(|strike| strike.during.0);
    Ok(strikes)
}

/// How many faults on the deployment began during another. `strikes` are in order.
pub fn overlapping(strikes: &[Strike]) -> usize {
    let mut busy_until = Time(0);
    let mut count = 0;
    for strike in strikes.iter().filter(|it| it.fault.schedule() != Schedule::Workers) {
        count += usize::from(strike.during.0 < busy_until);
        busy_until = busy_until.max(strike.during.1);
    }
    count
}

impl<'a, 'c> Storm<'a, 'c> {
    /// Deals the faults like a deck of cards, so that a short run has as many kinds as it can. Each
    /// gets random numbers of its own, so that timing cannot change the ones after it.
    fn follow(&'a self, schedule: Schedule, mut random: Rng) -> anyhow::Result<()> {
        let mut deck = self.faults.clone();
        deck.retain(|&fault| fault.schedule() == schedule && fault != Fault::LateClient);
        let gap_millis = match schedule {
            Schedule::Primaries | Schedule::Links => 1000..4000,
            Schedule::Servers | Schedule::Workers => 2000..7000,
        };
        let mut owed = Duration::ZERO;
        while !deck.is_empty() {
            random.shuffle(&mut deck);
            for &fault in &deck {
                // Each pause is followed by half as long again of locking. If there is time for that
                // later, a fault may strike within the pause of the one before.
                let pause = fault.pause(self.stage.deployment.topology());
                let is_hasty = random.u8(..4) == 0 && now() + owed + pause * 5 / 2 < self.end;
                let rest = if is_hasty { Duration::ZERO } else { std::mem::take(&mut owed) };
                let due = now() + rest + some_millis(&mut random, gap_millis.clone());
                if due + pause >= self.end {
                    return Ok(());
                }
                thread::sleep(due - now());
                let mut injector =
                    Injector { storm: self, stage: self.stage, random: random.fork() };
                injector.take_turn(fault).with_context(|| format!("during {fault}"))?;
                owed += pause * 5 / 2;
            }
        }
        Ok(())
    }

    fn crew(&self) -> MutexGuard<'_, &'a mut Crew<'c>> {
        self.crew.lock().expect(POISONED)
    }

    fn record(&self, fault: Fault, start: Time, has_deposed: bool) {
        let strike = Strike { fault, during: (start, now()), has_deposed };
        self.strikes.lock().expect(POISONED).push(strike);
    }
}

impl<'a> Injector<'a, '_> {
    fn take_turn(&mut self, fault: Fault) -> anyhow::Result<()> {
        let (storm, schedule) = (self.storm, fault.schedule());
        let shares = matches!(schedule, Schedule::Links | Schedule::Servers);
        let _shared = shares.then(|| storm.turn.read().expect(POISONED));
        let _owned = fault.strikes_alone().then(|| storm.turn.write().expect(POISONED));
        if fault == Fault::Reshard {
            self.stage.deployment.wait_until_settled()?;
        }
        let locks: Vec<_> = Lock::all(false).collect();
        let key = locks[self.random.usize(..locks.len())].name();
        let (shard, start) = (persist(|| self.stage.shard_of(&key))?, now());
        if self.strike(fault, &shard, &key)? {
            let is_deposed =
                || self.stage.wait_until_deposed(shard.primary, Duration::ZERO).is_ok();
            storm.record(fault, start, schedule == Schedule::Primaries && is_deposed());
        }
        Ok(())
    }

    /// `shard` keeps `key`, which is a busy one. Returns whether the fault hit.
    fn strike(&mut self, fault: Fault, shard: &Shard<'a>, key: &str) -> anyhow::Result<bool> {
        match fault {
            Fault::KillWorker => self.storm.crew().replace(self.random.usize(..WORKERS))?,
            Fault::PauseWorker => self.pause_worker()?,
            Fault::LateClient => unreachable!("it comes with another fault"),
            Fault::CutLinks => self.cut_links(),
            Fault::RefuseLinks => self.refuse_links(),
            Fault::BlackholeLinks => self.blackhole_links(),
            Fault::DelayLinks => self.delay_links(),
            Fault::DropWakeUps => self.drop_wake_ups(),
            Fault::MangleRequests => self.mangle_requests(),
            Fault::FlushScripts => self.flush_scripts(),
            Fault::Backup => return Ok(self.back_up(shard)),
            Fault::PauseServer => return Ok(self.pause_server(shard)),
            Fault::RestartServer => return Ok(self.restart_server(shard)?),
            Fault::RestartPrimary => self.restart_primary(shard)?,
            Fault::WipePrimary => self.wipe_primary(shard)?,
            Fault::FlushAll => return self.flush_all(shard),
            Fault::CrashFailover
            | Fault::ForcedFailover
            | Fault::GracefulFailover
            | Fault::StaleFailover => {
                return self.fail_over(fault, shard);
            }
            Fault::Partition => self.partition(shard)?,
            Fault::Reshard => self.reshard(key)?,
        }
        Ok(true)
    }

    fn pause_worker(&mut self) -> anyhow::Result<()> {
        let seat = self.random.usize(..WORKERS);
        self.storm.crew().worker(seat).pause()?;
        self.linger(100..2000);
        Ok(self.storm.crew().worker(seat).resume()?)
    }

    /// A new client has only the servers' word for what has happened.
    fn start_late_client(&mut self) -> anyhow::Result<()> {
        let (seat, start) = (self.random.usize(..WORKERS), now());
        if self.storm.faults.contains(&Fault::LateClient) {
            self.storm.crew().replace(seat)?;
            self.storm.record(Fault::LateClient, start, false);
        }
        Ok(())
    }

    fn topology(&self) -> Topology {
        self.stage.deployment.topology()
    }

    fn linger(&mut self, millis: Range<u64>) {
        thread::sleep(some_millis(&mut self.random, millis));
    }
}

/// Tries a step again while another fault is in its way.
fn persist<T>(mut step: impl FnMut() -> dlock_testkit::Result<T>) -> dlock_testkit::Result<T> {
    let deadline = now() + OTHER_FAULTS_END_WITHIN;
    loop {
        match step() {
            Err(_) if now() < deadline => thread::sleep(Duration::from_millis(50)),
            outcome => return outcome,
        }
    }
}
