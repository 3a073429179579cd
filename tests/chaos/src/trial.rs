//! One topology, from the start of its servers to the verdict.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use dlock_testkit::{Options, ServerBuilder, Topology, wait_until};
use dlock_workload::check::{self, Data, Hold, Violation};
use dlock_workload::clock::Time;
use dlock_workload::history::Record;
use dlock_workload::locks::{Lock, WORKERS, must_go};

use crate::clock::now;
use crate::crew::Crew;
use crate::faults::{self, Fault, Strike};
use crate::network::Network;
use crate::probe::{Orders, Probe};
use crate::stage::{BYSTANDER, Stage};
use crate::worker::HORIZON;
use crate::{eviction, verdict};

/// A latch stays at zero for 5 s, and a hold that was claimed back may last the horizon. The
/// workers are still connected, so a hold that one of them has leaked is renewed past this.
const KEYS_GONE_WITHIN: Duration = Duration::from_secs(25);
const BYSTANDER_STARTS_WITHIN: Duration = Duration::from_secs(30);
const REPLICAS: usize = 2;

/// What all the topologies of a run share.
#[derive(Clone)]
pub struct Plan {
    pub seed: u64,
    pub length: Duration,
    pub lease: Duration,
    pub replicas: Option<u32>,
    pub server: ServerBuilder,
    pub evicts: bool,
    pub network: Option<Network>,
    pub faults: Vec<Fault>,
    /// Sends half the workers to a server of their own, which no lock withstands.
    pub misdirects_workers: bool,
}

pub struct Trial {
    pub topology: Topology,
    pub during: (Time, Time),
    pub strikes: Vec<Strike>,
    pub holds: Vec<Hold>,
    /// For how long faults struck.
    pub seconds: usize,
    pub seconds_with_a_grant: usize,
    pub acquisitions: usize,
    pub counter_updates: usize,
    pub latches_opened: usize,
    pub violations: Vec<Violation>,
}

impl Trial {
    pub fn run(plan: &Plan, topology: Topology) -> anyhow::Result<Self> {
        // A topology gets the same schedule whether it runs alone or with the others.
        let mut random = fastrand::Rng::with_seed(plan.seed.rotate_left(8) ^ topology as u64);
        let stage = set_stage(plan, topology)?;
        let wrong_server = plan.misdirects_workers.then(|| plan.server.start()).transpose()?;
        if let Some(server) = &wrong_server {
            stage.doors[..WORKERS / 2].iter().flatten().for_each(|it| it.redirect(server.port()));
        }
        let start = now();
        let bystander = start_bystander(plan, &stage)?;
        let mut crew = Crew::start(&stage, plan, random.fork())?;
        crew.wait_until_connected()?;
        let storm = now()..now() + plan.length;
        let strikes = thread::scope(|scope| {
            let servers = stage.deployment.servers().iter().filter(|_| plan.evicts);
            let fill = |server| scope.spawn(move || eviction::fill(server, storm.end));
            let fillers: Vec<_> = servers.map(fill).collect();
            let strikes = faults::inject(&plan.faults, &stage, &mut crew, storm.end, &mut random);
            let has_evicted = fillers.into_iter().any(|filler| filler.join().unwrap_or_default());
            anyhow::ensure!(has_evicted == plan.evicts, "no server evicted a key");
            strikes
        })?;
        crew.finish()?;
        drop(bystander);
        let during = (start, now());

        let keys = || stage.deployment.keys("*");
        let are_gone = || Ok(!keys()?.iter().any(|key| must_go(key)));
        let _ = wait_until("the keys to go", KEYS_GONE_WITHIN, are_gone);
        let (keys, logs) = (keys()?, crew.into_logs()?);

        let holds = check::holds_in(&logs, Data::Kept);
        let starts = holds.iter().map(|hold| hold.start).filter(|start| storm.contains(start));
        let seconds: BTreeSet<_> = starts.map(|start| (start - storm.start).as_secs()).collect();
        let count = |test: fn(&Record) -> bool| {
            logs.iter().flat_map(|log| &log.records).filter(|record| test(record)).count()
        };
        Ok(Self {
            topology,
            during,
            seconds: plan.length.as_secs_f64().ceil() as usize,
            seconds_with_a_grant: seconds.len(),
            acquisitions: count(Record::is_acquisition),
            counter_updates: count(|record| matches!(record, Record::Counted { .. })),
            latches_opened: count(|record| matches!(record, Record::LatchOpened { .. })),
            violations: verdict::violations(topology, &strikes, &logs, &keys),
            strikes,
            holds,
        })
    }
}

fn set_stage(plan: &Plan, topology: Topology) -> anyhow::Result<Stage> {
    let (options, server) = (Options::default().replicas(REPLICAS), plan.server.clone());
    let (options, server) = match topology {
        // A short log keeps restarts quick.
        Topology::Single => {
            (options, server.persistent().config("auto-aof-rewrite-min-size", "4mb"))
        }
        Topology::Sentinel | Topology::Cluster => (options.proxied(), server),
        Topology::Replicated | Topology::Quorum => (options, server),
    };
    Stage::start(topology, options, server, plan.network)
}

/// A loss of data is only safe if a client that was using the server reaches it within 3 s.
fn start_bystander(plan: &Plan, stage: &Stage) -> anyhow::Result<Probe> {
    let orders = Orders {
        tags: Lock::all(false).map(|lock| lock.to_string()).collect(),
        lease_and_horizon: Some((plan.lease, HORIZON)),
        ..Orders::default()
    };
    let mut probe = Probe::start(stage, BYSTANDER, orders)?;
    let has_started = || Ok(probe.was_granted_since(Time(0)));
    wait_until("the bystander's first lock", BYSTANDER_STARTS_WITHIN, has_started)?;
    Ok(probe)
}
