//! What must hold between `plain_lock` and the `SET NX PX` locks of four other libraries.

mod peers;

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use dlock_benches::process::Worker;
use dlock_benches::protocol::{
    Cycle, Library, Primitive, Release, Request, Section, Stamps, Target, Topology,
};
use dlock_benches::servers::Servers;
use dlock_benches::timeline::Timeline;

use self::peers::Peers;

const OTHERS: [Library; 4] =
    [Library::Redsync, Library::NodeRedlock, Library::Rslock, Library::RedisPy];
const SECONDS: u64 = 3;
/// At their default pace the others would seldom meet.
const EAGER_RETRY_MS: u64 = 3;
/// So long that a poller would hardly ever come between two holds by chance.
const LONG_HOLD: Duration = Duration::from_millis(100);

type Check = fn(&Stage<'_>, &str) -> Result<String>;

const CHECKS: [(&str, Check); 2] = [
    ("all sell one stock", |stage, name| stage.sell(name)),
    ("pollers get turns beside busy dlock tasks", |stage, name| stage.share(name)),
];

struct Stage<'a> {
    peers: &'a Peers,
    servers: Servers,
    others: &'a [Library],
}

pub fn run(filter: &str, report: &mut impl FnMut(&str, Result<String>)) -> Result<()> {
    let checks: Vec<_> = CHECKS.iter().filter(|(title, _)| title.contains(filter)).collect();
    if checks.is_empty() {
        return Ok(());
    }
    let peers = Peers::fetch()?;
    // redis-py locks on one server only.
    for (topology, others) in [(Topology::Single, &OTHERS[..]), (Topology::Quorum, &OTHERS[..3])] {
        println!("Plain locks, {topology}");
        let stage =
            Stage { peers: &peers, servers: Servers::start(topology, Duration::ZERO)?, others };
        checks.iter().for_each(|(title, check)| report(title, check(&stage, title)));
    }
    Ok(())
}

impl Stage<'_> {
    fn sell(&self, name: &str) -> Result<String> {
        self.servers.restock()?;
        let libraries = [&[Library::DlockRedisRs], self.others].concat();
        let start = |library: &Library| {
            let worker = self.peers.start(*library, &self.servers, Some(EAGER_RETRY_MS))?;
            Ok((worker, Cycle { section: Section::Stock, ..cycle(name, *library) }))
        };
        let runs: Vec<_> = libraries.iter().map(start).collect::<Result<_>>()?;
        start_all(&runs)?;
        let sold = count_turns(&runs)?;
        self.servers.check_sold(sold.iter().sum())?;
        Ok(format!("{}, and the stock fell by exactly that", tally(&libraries, &sold)?))
    }

    /// Each other library has a lock and a dlock worker to itself. Those start first and end last, so
    /// that the lock is never free for want of demand.
    fn share(&self, name: &str) -> Result<String> {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for &library in self.others {
            let (name, dlock) = (format!("{name}: {library}"), Library::DlockRedisRs);
            let (pause_us, duration_ms) = (LONG_HOLD.as_micros() as u64, (SECONDS + 1) * 1000);
            let busy = Cycle { pause_us, duration_ms, ..cycle(&name, dlock) };
            ours.push((self.peers.start(dlock, &self.servers, None)?, busy));
            theirs.push((self.peers.start(library, &self.servers, None)?, cycle(&name, library)));
        }
        start_all(&ours)?;
        sleep(LONG_HOLD * 2);
        start_all(&theirs)?;
        tally(self.others, &count_turns(&theirs)?)
    }
}

fn cycle(name: &str, library: Library) -> Cycle {
    let tasks = if library == Library::DlockRedisRs { 2 } else { 1 };
    let target = Target::new(Primitive::PlainLock, name);
    // rslock does not release a guard that is dropped.
    Cycle { release: Release::Awaited, duration_ms: SECONDS * 1000, ..Cycle::new(target, tasks) }
}

fn start_all(runs: &[(Worker, Cycle)]) -> Result<()> {
    runs.iter().try_for_each(|(worker, cycle)| worker.ask(&Request::Cycle(cycle.clone())))
}

fn count_turns(runs: &[(Worker, Cycle)]) -> Result<Vec<usize>> {
    let count =
        |(worker, _): &(Worker, _)| Ok(Timeline::new(&worker.receive::<Vec<Stamps>>()?).sections());
    runs.iter().map(count).collect()
}

/// Fails if a library has had no turn.
fn tally(libraries: &[Library], turns: &[usize]) -> Result<String> {
    let counts = libraries.iter().zip(turns).map(|(library, turns)| format!("{library} {turns}"));
    let counts = counts.collect::<Vec<_>>().join(", ");
    ensure!(!turns.contains(&0), "one has starved: {counts}");
    Ok(counts)
}
