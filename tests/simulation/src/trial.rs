//! One plan, from the start of its servers to the verdict.

use std::sync::Arc;
use std::time::Duration;

use dlock_workload::check::{self, Violation};
use dlock_workload::clock::Time;
use dlock_workload::history::Log;
use fastrand::Rng;
use parking_lot::Mutex;

use crate::clients::{self, Notebook};
use crate::executor::{Executor, Livelock};
use crate::maintenance::Maintenance;
use crate::plan::{Event, Kind, Plan, Strike, Topology};
use crate::world::{BYSTANDER, World, range_of};

/// Once the faults have stopped: for replicas to time out and sync, Sentinels to correct roles,
/// leases to run out, and every task to have its turn.
const SERVED_WITHIN: Duration = Duration::from_secs(900);
/// A latch and a `once` record stay for a while by design.
const KEYS_GONE_WITHIN: Duration = Duration::from_secs(150);
const DEFAULT_LEASE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, strum::IntoStaticStr)]
pub enum Problem {
    Violation(Violation),
    Outage { event: Maintenance, at: Time, pause: Duration },
    HolderLost { event: Maintenance, at: Time },
    Livelock(Time),
    NeverFinished,
}

#[derive(Debug)]
pub struct Trial {
    pub problems: Vec<Problem>,
    pub logs: Vec<Log>,
    pub notes: Vec<(Time, String)>,
    pub faults: usize,
    pub length: Duration,
}

impl Problem {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Violation(violation) => violation.into(),
            other => other.into(),
        }
    }

    pub fn time(&self) -> Option<Time> {
        match self {
            Self::Violation(violation) => violation.time(),
            Self::Outage { at, pause, .. } => Some(*at + *pause),
            Self::HolderLost { at, .. } | Self::Livelock(at) => Some(*at),
            Self::NeverFinished => None,
        }
    }
}

/// The world and its clients, while they run.
struct Stage {
    executor: Arc<Executor>,
    plan: Arc<Plan>,
    notebook: Arc<Mutex<Notebook>>,
    /// The run of each client's process whose tasks the executor has.
    runs: Vec<Option<u64>>,
}

impl Trial {
    pub fn run(plan: &Plan) -> Self {
        let mut stage = Stage::new(plan);
        let ending = stage.run_to_the_end();
        let (mut keys, data, notes, recoveries) = {
            let mut world = stage.executor.world.lock();
            (
                world.keys(),
                world.data,
                std::mem::take(&mut world.notes),
                std::mem::take(&mut world.recoveries),
            )
        };
        stage.stop();
        let notebook = std::mem::take(&mut *stage.notebook.lock());
        if notebook.has_finished.contains(&false) {
            // Workers that are still trying have keys that they have not left behind.
            keys.clear();
        } else if plan.kind == Kind::Mild {
            // It names keys until their leases would have ended, and those are long here.
            keys.retain(|key| !key.ends_with("expiries"));
        }
        if plan.kind == Kind::Storm && plan.deployment.topology == Topology::Cluster {
            // A key is not listed if the node with the list is out of reach as it is made.
            keys.retain(|key| has_ttl(key, &mut stage.executor.world.lock()));
        }
        let mut violations =
            check::violations(&notebook.logs, &check::holds_in(&notebook.logs, data), &keys, data);
        violations.retain(|it| !is_release_by_a_copy(it, &stage.executor.world.lock()));
        let mut problems: Vec<_> = violations.into_iter().map(Problem::Violation).collect();
        problems.extend(
            plan.strikes.iter().flat_map(|it| broken_promises(plan, it, &notebook, &recoveries)),
        );
        problems.extend(ending.err().map(|Livelock| Problem::Livelock(stage.executor.now())));
        if problems.is_empty() && notebook.has_finished.contains(&false) {
            problems.push(Problem::NeverFinished);
        }
        problems.sort_by_key(|problem| problem.time().unwrap_or(Time(u64::MAX)));
        let faults = stage.executor.world.lock().faults;
        Self {
            faults,
            problems,
            logs: notebook.logs,
            notes,
            length: stage.executor.now() - Time(0),
        }
    }
}

fn has_ttl(key: &str, cluster: &mut World) -> bool {
    let node = cluster.owner_of(range_of(key.as_bytes()));
    cluster.run_in_engine(node, &[b"PTTL", key.as_bytes()]).as_int() != Some(-1)
}

/// A proxy's copy of a release runs first, and the original then finds no entry. No client can tell
/// that from a loss.
fn is_release_by_a_copy(violation: &Violation, world: &World) -> bool {
    let &Violation::WrongRelease { seat, at, was_lost: true, .. } = violation else { return false };
    let is_shortly_before = |time: Time| time <= at && at - time < Duration::from_secs(5);
    world.network.overtaken.iter().any(|&(client, time)| client == seat && is_shortly_before(time))
}

impl Stage {
    fn new(plan: &Plan) -> Self {
        let mut random = Rng::with_seed(plan.seed);
        let mut world = World::new(plan.deployment, random.fork());
        world.is_traced = plan.is_traced;
        for &Strike { at, event, seed } in &plan.strikes {
            world.after(at - Time(0), move |world| match event {
                Event::Fault(fault, duration) => {
                    fault.strike(world, Rng::with_seed(seed), duration)
                }
                Event::Maintenance(event) => event.begin(world, Rng::with_seed(seed)),
            });
        }
        let runs = vec![None; BYSTANDER + usize::from(plan.needs_bystander())];
        Self {
            executor: Executor::new(world, random),
            plan: plan.clone().into(),
            notebook: Arc::default(),
            runs,
        }
    }

    fn run_to_the_end(&mut self) -> Result<(), Livelock> {
        let calm = self.plan.calm;
        self.run_until(calm + SERVED_WITHIN, |stage| {
            !stage.notebook.lock().has_finished.contains(&false)
        })?;
        let lease = self.plan.settings.lease.unwrap_or(DEFAULT_LEASE);
        let expiry = if self.plan.kind == Kind::Mild { Duration::ZERO } else { lease };
        self.run_until(self.executor.now() + KEYS_GONE_WITHIN + expiry, |stage| {
            !stage
                .executor
                .world
                .lock()
                .keys()
                .iter()
                .any(|key| dlock_workload::locks::must_go(key))
        })
    }

    /// Looks at `is_done` once a second.
    fn run_until(&mut self, end: Time, is_done: impl Fn(&Self) -> bool) -> Result<(), Livelock> {
        while self.executor.now() < end && !is_done(self) {
            let next_look = self.executor.now() + Duration::from_secs(1);
            while self.executor.now() < next_look {
                self.follow_crashes_and_starts();
                self.executor.step()?;
            }
        }
        Ok(())
    }

    fn follow_crashes_and_starts(&mut self) {
        let world = self.executor.world.lock();
        let runs: [_; BYSTANDER + 1] =
            std::array::from_fn(|host| world.is_up(host).then_some(world.processes[host].run));
        drop(world);
        for (host, (known, run)) in self.runs.iter_mut().zip(runs).enumerate() {
            if std::mem::replace(known, run) != run {
                self.executor.drop_tasks(|thread| thread.host == host);
                if run.is_some() {
                    clients::start(&self.executor, &self.plan, &self.notebook, host);
                }
            }
        }
    }

    fn stop(&self) {
        (0..=BYSTANDER)
            .for_each(|host| self.executor.world.lock().stop(host, crate::world::State::Off));
        self.executor.drop_tasks(|_| true);
    }
}

/// What the bystander saw of one event, against what is promised.
fn broken_promises(
    plan: &Plan,
    strike: &Strike,
    notebook: &Notebook,
    recoveries: &[Time],
) -> Vec<Problem> {
    let Event::Maintenance(event) = strike.event else { return Vec::new() };
    let (promise, period) = (
        event.promise(&plan.deployment),
        strike.at..strike.at + (Maintenance::PERIOD - Duration::from_secs(1)),
    );
    let recovered_by =
        |time: Time| recoveries.iter().copied().filter(|it| (strike.at..=time).contains(it)).max();
    let mut problems = Vec::new();
    for &(at, served_at) in notebook
        .waits
        .iter()
        .filter(|(_, served_at)| period.contains(served_at) || *served_at == plan.calm)
    {
        let is_servers_own =
            !matches!(event, Maintenance::ReplicaCrashes | Maintenance::ReplicaIsReplaced);
        let at = recovered_by(served_at).filter(|_| is_servers_own).map_or(at, |it| it.max(at));
        let pause = served_at - at;
        problems.extend(
            (pause > promise.longest_pause && at < period.end).then_some(Problem::Outage {
                event,
                at,
                pause,
            }),
        );
    }
    let servers_took =
        recoveries.iter().find(|it| **it >= strike.at).map_or(Duration::ZERO, |it| *it - strike.at);
    let losses = notebook
        .losses
        .iter()
        .filter(|at| period.contains(at) && servers_took <= promise.keeps_holders_for);
    problems.extend(losses.map(|&at| Problem::HolderLost { event, at }));
    problems
}
