//! One topology, from the start of its servers to the verdict.

use std::time::Duration;

use dlock_testkit::{ServerBuilder, Topology, wait_until};

use crate::clock::now;
use crate::crew::Crew;
use crate::faults::{self, Fault, Strike};
use crate::stage::Stage;
use dlock_workload::check::{self, Data, Hold, Violation};
use dlock_workload::clock::Time;
use dlock_workload::history::Record;
use dlock_workload::locks::must_go;

/// A latch stays at zero for 5 s. The workers are still connected, so a hold that one of them has
/// leaked is renewed past this.
const KEYS_GONE_WITHIN: Duration = Duration::from_secs(8);

/// What all the topologies of a run share.
#[derive(Clone)]
pub struct Plan {
    pub seed: u64,
    pub length: Duration,
    pub replicas: Option<u32>,
    pub server: ServerBuilder,
    pub faults: Vec<Fault>,
}

pub struct Trial {
    pub topology: Topology,
    pub during: (Time, Time),
    pub strikes: Vec<Strike>,
    pub holds: Vec<Hold>,
    pub acquisitions: usize,
    pub counter_updates: usize,
    pub latches_opened: usize,
    pub violations: Vec<Violation>,
}

impl Trial {
    pub fn run(plan: &Plan, topology: Topology) -> anyhow::Result<Self> {
        // A topology gets the same schedule whether it runs alone or with the others.
        let mut random = fastrand::Rng::with_seed(plan.seed.rotate_left(8) ^ topology as u64);
        let stage = Stage::start(topology, &plan.server)?;
        let start = now();
        let mut crew = Crew::start(&stage, plan.replicas, random.fork())?;
        // A quorum is only taken for a new one if all its servers answer.
        crew.wait_until_connected()?;
        let calm = now() + plan.length;
        let strikes = faults::inject(&plan.faults, &stage, &mut crew, calm, &mut random)?;
        crew.finish()?;
        let during = (start, now());

        let keys = || stage.deployment.keys("*");
        let are_gone = || Ok(!keys()?.iter().any(|key| must_go(key)));
        let _ = wait_until("the keys to go", KEYS_GONE_WITHIN, are_gone);
        let (keys, logs) = (keys()?, crew.into_logs()?);

        let holds = check::holds_in(&logs, Data::Kept);
        let mut violations = check::violations(&logs, &holds, &keys, Data::Kept);
        // A restart may leave a quorum's holder short of a majority, and it is then told early.
        if topology == Topology::Quorum {
            violations.retain(|it| {
                !matches!(it, Violation::CutShort(_) | Violation::WrongRelease { .. })
            });
        }
        let count = |test: fn(&Record) -> bool| {
            logs.iter().flat_map(|log| &log.records).filter(|record| test(record)).count()
        };
        Ok(Self {
            topology,
            during,
            strikes,
            acquisitions: count(Record::is_acquisition),
            counter_updates: count(|record| matches!(record, Record::Counted { .. })),
            latches_opened: count(|record| matches!(record, Record::LatchOpened { .. })),
            violations,
            holds,
        })
    }
}
