//! What must hold between a Rust process and a Java one.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use self::Side::{Java, Rust};
use dlock_benches::Executor;
use dlock_benches::process::Worker;
use dlock_benches::program::{self, JavaWorker};
use dlock_benches::protocol::{
    Connect, Cycle, Library, Primitive, Request, Section, Stamps, Target,
};
use dlock_benches::servers::Servers;
use dlock_benches::timeline::Timeline;
use dlock_benches::worker::connect_dlock;

/// Ample for a waiter to find the lock taken, subscribe and go to sleep.
const SETTLE: Duration = Duration::from_millis(200);
const WAKE_UPS: usize = 5;
/// Far below the lease of 30 s, and below dlock's poll too, which would hide a missing message.
const USUAL_WAKE_UP_BOUND: Duration = Duration::from_millis(400);
const WORST_WAKE_UP_BOUND: Duration = Duration::from_secs(3);
const VICTIM_LEASE: Duration = Duration::from_secs(2);
const RECOVERY_BOUND: Duration = VICTIM_LEASE.saturating_add(WORST_WAKE_UP_BOUND);
const CONTENTION_SECONDS: u64 = 3;
const TASKS: usize = 4;

/// Takes the name of a lock that nothing else uses, and says what it saw.
type Check = fn(&Pair, &str) -> Result<String>;

pub const CHECKS: [(&str, Check); 10] = [
    ("Rust excludes Java", |pair, name| pair.excludes(name, Rust, Java)),
    ("Java excludes Rust", |pair, name| pair.excludes(name, Java, Rust)),
    ("Rust wakes Java", |pair, name| pair.wakes(name, Rust, Java)),
    ("Java wakes Rust", |pair, name| pair.wakes(name, Java, Rust)),
    // Redisson names the channel differently for these.
    ("Java wakes Rust on a {tagged} name", |pair, name| pair.wakes(name, Java, Rust)),
    ("Java recovers from kill -9 of Rust", |pair, name| pair.recovers(name, Rust, Java)),
    ("Rust recovers from kill -9 of Java", |pair, name| pair.recovers(name, Java, Rust)),
    ("status names the Java holder", |pair, name| pair.names_java_holder(name)),
    ("both get turns", |pair, name| pair.contend(name, Section::Yield)),
    ("both sell one stock", |pair, name| pair.contend(name, Section::Stock)),
];

#[derive(Debug, Clone, Copy)]
enum Side {
    Rust,
    Java,
}

pub struct Pair<'a> {
    launcher: Launcher<'a>,
    rust: Worker,
    java: Worker,
}

struct Launcher<'a> {
    servers: &'a Servers,
    java: &'a JavaWorker,
}

impl Launcher<'_> {
    fn launch(&self, side: Side, lease: Option<Duration>) -> Result<Worker> {
        let (command, library) = match side {
            Rust => (program::rust_worker(Executor::Tokio, 2, "")?, Library::DlockRedisRs),
            Java => (self.java.command()?, Library::Redisson),
        };
        let worker = Worker::spawn(command)?;
        let lease_ms = lease.map(|lease| lease.as_millis() as u64);
        worker.connect(Connect { lease_ms, ..self.servers.connection(library, 1) })?;
        Ok(worker)
    }
}

impl<'a> Pair<'a> {
    pub fn start(servers: &'a Servers, java: &'a JavaWorker) -> Result<Self> {
        let launcher = Launcher { servers, java };
        Ok(Self {
            rust: launcher.launch(Rust, None)?,
            java: launcher.launch(Java, None)?,
            launcher,
        })
    }

    pub fn kill(self) -> Result<()> {
        self.rust.kill().and(self.java.kill())
    }

    fn worker(&self, side: Side) -> &Worker {
        match side {
            Rust => &self.rust,
            Java => &self.java,
        }
    }

    fn excludes(&self, name: &str, holder: Side, other: Side) -> Result<String> {
        let (holder, other) = (self.worker(holder), self.worker(other));
        let try_lock = Request::TryLock { target: target(name) };
        holder.ask::<()>(&lock(name))?;
        ensure!(!other.ask::<bool>(&try_lock)?, "both hold the lock");
        holder.ask::<()>(&Request::Unlock)?;
        ensure!(other.ask::<bool>(&try_lock)?, "the lock is still busy after its release");
        other.ask::<()>(&Request::Unlock)?;
        Ok("busy while held, free after".into())
    }

    fn wakes(&self, name: &str, holder: Side, waiter: Side) -> Result<String> {
        let (holder, waiter) = (self.worker(holder), self.worker(waiter));
        let mut delays = Vec::new();
        for _ in 0..WAKE_UPS {
            wait_behind(holder, waiter, name, SETTLE)?;
            holder.send(&Request::Unlock)?;
            delays.push(time_to_enter(waiter, WORST_WAKE_UP_BOUND)?);
            holder.receive::<()>()?;
        }
        delays.sort();
        let (median, worst) = (delays[WAKE_UPS / 2], delays[WAKE_UPS - 1]);
        ensure!(median < USUAL_WAKE_UP_BOUND, "a wake-up takes {median:.1?}");
        Ok(format!("median {median:.1?}, worst {worst:.1?}, from the order to unlock"))
    }

    fn recovers(&self, name: &str, victim: Side, waiter: Side) -> Result<String> {
        let (victim, waiter) =
            (self.launcher.launch(victim, Some(VICTIM_LEASE))?, self.worker(waiter));
        // Past one lease, so that it is the victim's renewals that keep the waiter out.
        wait_behind(&victim, waiter, name, VICTIM_LEASE + SETTLE)?;
        victim.kill()?;
        let delay = time_to_enter(waiter, RECOVERY_BOUND)?;
        Ok(format!("after {delay:.1?}, with a lease of {VICTIM_LEASE:?}"))
    }

    fn names_java_holder(&self, name: &str) -> Result<String> {
        let servers = self.launcher.servers;
        self.java.ask::<()>(&lock(name))?;
        let holder = servers.hash_fields(name)?.pop().context("Redisson wrote no holder")?;
        let status = Executor::Tokio.block_on(1, async {
            let request = servers.connection(Library::DlockRedisRs, 1);
            let locks = connect_dlock(&request, Executor::Tokio).await?;
            anyhow::Ok(locks.redisson_lock(name).status().await?)
        })?;
        self.java.ask::<()>(&Request::Unlock)?;
        let [shown] = &status.holders[..] else { bail!("there is not one holder in {status:?}") };
        ensure!(shown.label == holder, "{holder} is not the holder in {status:?}");
        Ok(format!("{} {}", shown.host, shown.label))
    }

    fn contend(&self, name: &str, section: Section) -> Result<String> {
        let servers = self.launcher.servers;
        let duration_ms = CONTENTION_SECONDS * 1000;
        let cycle = Cycle { section, duration_ms, ..Cycle::new(target(name), TASKS) };
        servers.restock()?;
        for worker in [&self.java, &self.rust] {
            worker.ask::<()>(&Request::Cycle(cycle.clone()))?;
        }
        let rust = self.turns_taken(Rust, &cycle)?;
        let java = self.turns_taken(Java, &cycle)?;
        if section == Section::Stock {
            servers.check_sold(rust + java)?;
            return Ok(format!(
                "Rust sold {rust}, Java {java}, and the stock fell by exactly that"
            ));
        }
        let share = |turns| 100.0 * turns as f64 / (rust + java) as f64;
        Ok(format!("Rust {rust} ({:.0}%), Java {java} ({:.0}%)", share(rust), share(java)))
    }

    fn turns_taken(&self, side: Side, cycle: &Cycle) -> Result<usize> {
        let timeline = Timeline::new(&self.worker(side).receive::<Vec<Stamps>>()?);
        ensure!(timeline.intrusions(cycle) == 0, "two {side:?} tasks held the lock at once");
        // Not the ends of the run, where one side may have the lock to itself.
        let middle = Duration::from_secs(1)..Duration::from_secs(CONTENTION_SECONDS - 1);
        ensure!(
            timeline.summarize(middle).cycles_per_second > 0.0,
            "{side:?} starved for a second"
        );
        Ok(timeline.sections())
    }
}

fn target(name: &str) -> Target {
    Target::new(Primitive::RedissonLock, name)
}

fn lock(name: &str) -> Request {
    Request::Lock { target: target(name) }
}

fn wait_behind(holder: &Worker, waiter: &Worker, name: &str, time: Duration) -> Result<()> {
    holder.ask::<()>(&lock(name))?;
    waiter.send(&lock(name))?;
    ensure!(waiter.stays_silent_for(time), "the waiter did not wait");
    Ok(())
}

/// How long the waiter takes, from now, to have the lock. It then releases.
fn time_to_enter(waiter: &Worker, bound: Duration) -> Result<Duration> {
    let start = Instant::now();
    waiter.receive_within::<()>(bound).context("the waiter did not get the lock")?;
    let delay = start.elapsed();
    waiter.ask::<()>(&Request::Unlock)?;
    Ok(delay)
}
