//! All that a seed decides before the first request.

use std::fmt;
use std::time::Duration;

use dlock_workload::clock::{Time, some_millis};
use dlock_workload::locks::Lock;
use fastrand::Rng;
use strum::{Display, EnumString, VariantArray};

use crate::faults::Fault;
use crate::maintenance::Maintenance;

/// By then the deployment has settled, and its first locks have been granted.
pub const FIRST_FAULT: Time = Time(30_000_000);
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Topology {
    /// One address, with or without replicas.
    Plain,
    Sentinel,
    Cluster,
    Quorum,
}

/// What a trial demands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Kind {
    /// Any faults at once. Safety holds throughout, and progress once they stop.
    Storm,
    /// Faults that a live client can always repair. It leaves nothing behind, not even for a lease.
    Mild,
    /// Events a minute or more apart, with default settings. Pauses are bounded, and holders keep
    /// their locks.
    Maintenance,
}

#[derive(Clone, Copy, Debug)]
pub struct Deployment {
    pub topology: Topology,
    pub primaries: usize,
    /// For each primary.
    pub replicas: usize,
    /// Sentinel's `down-after-milliseconds`, or `cluster-node-timeout`.
    pub failure_timeout: Duration,
    pub latency: Duration,
    /// Multiplies the time that a full sync takes.
    pub data_size: u32,
    /// As in Redis 8, where a `WAIT` after no write counts every replica at once.
    pub waits_only_for_own_writes: bool,
    /// Its policy is `volatile-lru`, and it is always full.
    pub evicts: bool,
    /// Its servers do not know the addresses at which others see them.
    pub is_behind_nat: bool,
}

/// `None` leaves dlock's default.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub lease: Option<Duration>,
    pub timeouts: Option<Duration>,
    pub replicas: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Fault(Fault, Duration),
    Maintenance(Maintenance),
}

#[derive(Clone, Copy, Debug)]
pub struct Strike {
    pub at: Time,
    pub event: Event,
    /// Its own, so that leaving out another strike changes this one as little as can be.
    pub seed: u64,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub seed: u64,
    pub kind: Kind,
    pub deployment: Deployment,
    pub settings: Settings,
    /// The locks of each worker's tasks.
    pub tasks: Vec<Lock>,
    pub slowness: u32,
    /// So many of the workers start a new client every few seconds, as cron jobs do.
    pub short_lived: usize,
    pub strikes: Vec<Strike>,
    /// When every fault has been undone.
    pub calm: Time,
    /// Whether to print every request.
    pub is_traced: bool,
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) ^ 0x5EED).fork();
        let kind = pick(
            random,
            &[Kind::Storm, Kind::Storm, Kind::Storm, Kind::Storm, Kind::Mild, Kind::Maintenance],
        );
        let mut deployment = Deployment::draw(kind, random);
        let settings = match kind {
            Kind::Storm if random.bool() => Settings {
                lease: Some(pick(random, &[1, 3, 10, 120]) * SECOND),
                timeouts: random.bool().then(|| some_millis(random, 300..5000)),
                replicas: (deployment.replicas > 0 && random.u8(..4) == 0)
                    .then(|| random.u32(..=1)),
            },
            // So long that whatever is left behind stays in sight.
            Kind::Mild => Settings { lease: Some(600 * SECOND), ..Settings::default() },
            _ => Settings::default(),
        };
        let locks: Vec<_> = Lock::all(deployment.topology == Topology::Quorum).collect();
        let mut tasks = Vec::new();
        for _ in 0..random.usize(1..=2) {
            match pick(random, &locks) {
                Lock::MultiLeft | Lock::MultiRight => {
                    tasks.extend([Lock::MultiLeft, Lock::MultiRight])
                }
                Lock::Latch if tasks.contains(&Lock::Latch) => {}
                Lock::Latch => tasks.push(Lock::Latch),
                lock => tasks.extend(vec![lock; random.usize(1..=2)]),
            }
        }
        // A lock in Redisson's format must have a TTL, so it is refused there.
        deployment.evicts = seed % 4 == 3 && !tasks.iter().any(|it| it.is_foreign());
        deployment.is_behind_nat = seed % 3 == 2;
        let (strikes, calm) = match kind {
            Kind::Maintenance => draw_maintenance(&deployment, random),
            _ => draw_faults(kind, &deployment, random),
        };
        let slowness =
            pick(random, if kind == Kind::Maintenance { &[100] } else { &[10, 30, 100] });
        let short_lived = if kind == Kind::Storm { pick(random, &[0, 0, 1, 2]) } else { 0 };
        Self {
            seed,
            kind,
            deployment,
            settings,
            tasks,
            slowness,
            short_lived,
            strikes,
            calm,
            is_traced: false,
        }
    }

    /// A server that loses its data must be reached soon by some client that was using it.
    pub fn needs_bystander(&self) -> bool {
        let loses_data =
            |strike: &Strike| matches!(strike.event, Event::Fault(fault, _) if fault.loses_data());
        self.kind == Kind::Maintenance || self.strikes.iter().any(loses_data)
    }
}

impl Deployment {
    fn draw(kind: Kind, random: &mut Rng) -> Self {
        let topology = pick(random, Topology::VARIANTS);
        let (primaries, replicas, default_timeout) = match topology {
            Topology::Plain => (1, random.usize(0..=2), 0),
            Topology::Sentinel => (1, random.usize(1..=2), 30),
            Topology::Cluster => (3, random.usize(1..=2), 15),
            Topology::Quorum => (pick(random, &[3, 3, 5]), 0, 0),
        };
        let is_tuned =
            kind == Kind::Storm && random.u8(..3) > 0 || kind == Kind::Maintenance && random.bool();
        Self {
            topology,
            primaries,
            replicas,
            failure_timeout: if is_tuned {
                some_millis(random, 2500..6000)
            } else {
                default_timeout * SECOND
            },
            latency: Duration::from_micros(pick(random, &[50, 500, 5000])),
            data_size: if kind == Kind::Storm { pick(random, &[1, 1, 30]) } else { 1 },
            waits_only_for_own_writes: random.bool(),
            evicts: false,
            is_behind_nat: false,
        }
    }
}

/// Each seed has a few kinds of fault, so that some seeds have many of a rare combination.
fn draw_faults(kind: Kind, deployment: &Deployment, random: &mut Rng) -> (Vec<Strike>, Time) {
    let is_possible = |it: &Fault| it.suits(deployment) && (kind == Kind::Storm || it.is_mild());
    let possible: Vec<_> = Fault::VARIANTS.iter().copied().filter(is_possible).collect();
    let (mut mix, mut kinds) = (Vec::new(), random.usize(2..=8));
    // The hardest case for a lock is a failover while something is wrong with a replica.
    let aims_at_failover = kind == Kind::Storm && deployment.replicas > 0 && random.bool();
    if aims_at_failover {
        for group in [Fault::can_depose, Fault::troubles_a_replica] {
            let group: Vec<_> = possible.iter().copied().filter(|&it| group(it)).collect();
            mix.push(pick(random, &group));
        }
        kinds = random.usize(..=2);
    }
    mix.extend(random.choose_multiple(possible, kinds));
    let (mut longest_gap, mut longest) =
        (pick(random, &[2000, 6000, 15_000]), pick(random, &[3000, 20_000, 90_000]));
    if aims_at_failover {
        // Long enough to be noticed, and so few at once that locking goes on between them.
        longest = longest.max(8 * deployment.failure_timeout.as_millis() as u64).min(90_000);
        longest_gap = longest / pick(random, &[2, 4]);
    }
    let (mut strikes, mut at, mut calm) = (Vec::new(), FIRST_FAULT, FIRST_FAULT);
    // In some seeds they come many times as thick and as brief, to meet requests under way.
    let density = if kind == Kind::Storm { pick(random, &[1, 1, 20]) } else { 1 };
    (longest_gap, longest) = (longest_gap / density, longest / density.isqrt());
    for _ in 0..random.u64(10..60) * density {
        let duration = some_millis(random, 0..longest).mul_f64(random.f64());
        strikes.push(Strike {
            at,
            event: Event::Fault(pick(random, &mix), duration),
            seed: random.u64(..),
        });
        calm = calm.max(at + duration + SECOND);
        at = at + some_millis(random, 0..longest_gap);
    }
    (strikes, calm)
}

fn draw_maintenance(deployment: &Deployment, random: &mut Rng) -> (Vec<Strike>, Time) {
    let possible: Vec<_> =
        Maintenance::VARIANTS.iter().copied().filter(|it| it.suits(deployment)).collect();
    let start = |number: u32| FIRST_FAULT + Maintenance::PERIOD * number;
    let strike = |number| {
        let at = start(number) + some_millis(random, 0..1000);
        Strike { at, event: Event::Maintenance(pick(random, &possible)), seed: random.u64(..) }
    };
    ((0..3).map(strike).collect(), start(3))
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Deployment { topology, primaries, replicas, failure_timeout, .. } = self.deployment;
        writeln!(f, "Seed {}: {} on {topology}", self.seed, self.kind)?;
        writeln!(
            f,
            "  {primaries} primaries with {replicas} replicas each, failure timeout {failure_timeout:.1?}"
        )?;
        if self.deployment.evicts {
            writeln!(f, "  every key with a TTL is evicted")?;
        }
        if self.deployment.is_behind_nat {
            writeln!(f, "  the servers are behind NAT")?;
        }
        let Self { settings, tasks, short_lived, .. } = self;
        write!(f, "  {settings:.1?}, tasks {tasks:?}, {short_lived} short-lived workers")
    }
}
