//! Several machines and a model server on a fake clock, with a seed choosing every fault.
//!
//! Requests, replies and pushes are lost, repeated, delayed and reordered; foregrounds stall,
//! processes pause, and callers drop their futures at any step. Safety is checked after every
//! step, and liveness once the faults have stopped. `DLOCK_SEED=n` replays one run and prints it.

mod checker;
mod network;

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures::channel::oneshot;

use self::checker::Checker;
use self::network::{Delivery, Network};
use super::{Claim, Machine, Manner, Output, Request};
use crate::Settings;
use crate::clock::Instant;
use crate::protocol::keys::{Keyspace, Spread};
use crate::protocol::{Kind, Lock, Terms, WRITE_WEIGHT};

const SEEDS: u64 = 3000;
const PROCESSES: usize = 3;
const STEPS: usize = 150;
const LEASES: [Duration; 3] =
    [Duration::from_millis(400), Duration::from_secs(3), Duration::from_secs(30)];
const PERMITS: u64 = 3;

struct Process {
    machine: Machine,
    paused_until: Instant,
    foreground_stalled_until: Instant,
}

/// A caller's future, and then its guard.
struct Task {
    process: usize,
    claim: Arc<Claim>,
    terms: Terms,
    must_be_served: bool,
}

struct World {
    now: Instant,
    rng: Rng,
    lease: Duration,
    locks: [Arc<Lock>; 3],
    processes: Vec<Process>,
    tasks: Vec<Task>,
    /// Detached holds, as the requests that would resume them.
    tickets: Vec<Request>,
    network: Network,
    checker: Checker,
    prints: bool,
}

impl World {
    fn new(seed: u64, prints: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let keyspace = Keyspace { prefix: String::new(), spread: Spread::OnePrimary };
        let lease = LEASES[rng.usize(..LEASES.len())];
        let process = |index: usize| Process {
            machine: Machine::new([index as u8; 16], Settings { lease, ..Settings::default() }),
            paused_until: Instant::ZERO,
            foreground_stalled_until: Instant::ZERO,
        };
        Self {
            now: Instant::ZERO + Duration::from_secs(1),
            lease,
            locks: [Kind::Mutex, Kind::RwLock, Kind::Semaphore]
                .map(|kind| keyspace.lock(Keyspace::LOCKS, kind.as_str(), kind)),
            processes: (0..PROCESSES).map(process).collect(),
            tasks: Vec::new(),
            tickets: Vec::new(),
            network: Network::new(rng.fork()),
            checker: Checker::default(),
            rng,
            prints,
        }
    }

    fn update<T>(&mut self, index: usize, input: impl FnOnce(&mut Machine, Instant) -> T) -> T {
        let process = &mut self.processes[index];
        let result = input(&mut process.machine, self.now);
        for output in process.machine.poll_outputs() {
            if self.prints {
                println!("{:?} process {index}: {output:?}", self.now - Instant::ZERO);
            }
            match output {
                Output::Send(lane, op) => {
                    self.network.send(self.now, index, lane, process.foreground_stalled_until, op)
                }
                Output::Decided(claim) => self.checker.decided(&claim),
                Output::Ended(_) | Output::Receipt(..) => {}
            }
        }
        result
    }

    /// Delivers messages and fires timers, in order, for this long.
    fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        loop {
            self.checker.check(self.now, &self.tasks, &self.network);
            let timers =
                self.processes.iter().map(|it| it.machine.poll_timeout().max(it.paused_until));
            let (timer_at, index) = timers.zip(0..).min().unwrap();
            let next = timer_at.min(self.network.next_at());
            self.now = self.now.max(next.min(end));
            if next > end {
                return self.checker.check(self.now, &self.tasks, &self.network);
            } else if next == timer_at {
                self.update(index, Machine::handle_timeout);
            } else if let Some((index, delivery)) = self.network.step(self.now) {
                self.deliver(index, delivery);
            }
        }
    }

    fn deliver(&mut self, index: usize, delivery: Delivery) {
        let paused_until = self.processes[index].paused_until;
        if self.now < paused_until {
            return self.network.hold_back(paused_until, index, delivery);
        }
        if self.prints {
            println!("{:?} process {index} gets {delivery:?}", self.now - Instant::ZERO);
        }
        self.update(index, |machine, now| match delivery {
            Delivery::Answer(op, answer) => machine.handle_answer(now, &op, answer),
            Delivery::Push(push, is_final) => machine.handle_push(now, push, is_final),
        });
    }

    fn new_request(&mut self, manner: Option<Manner>, deadline: Instant) -> Request {
        let rng = &mut self.rng;
        let lock = self.locks[[0, 0, 1, 2][rng.usize(..4)]].clone();
        let (weight, limit) = match lock.kind {
            Kind::RwLock => (if rng.bool() { 1 } else { WRITE_WEIGHT }, WRITE_WEIGHT),
            Kind::Semaphore => (rng.u64(1..=PERMITS), PERMITS),
            _ => (1, 1),
        };
        let is_fixed = rng.u8(..8) == 0;
        let takes_turns = lock.kind == Kind::Mutex && !is_fixed && rng.u8(..4) > 0;
        let manner = manner.unwrap_or(if takes_turns { Manner::TakeTurns } else { Manner::Queue });
        let terms = Terms { weight, limit, lease: self.lease, is_fixed, label: None };
        Request { lock, terms, manner, deadline }
    }

    fn start(&mut self, process: usize, request: Request, must_be_served: bool) {
        let terms = request.terms.clone();
        let claim = self.update(process, |machine, now| machine.handle_request(now, request));
        self.tasks.push(Task { process, claim, terms, must_be_served });
    }

    fn drop_task(&mut self, at: usize) {
        let Task { process, claim, .. } = self.tasks.swap_remove(at);
        let receipt = self.rng.bool().then(|| oneshot::channel().0);
        self.update(process, |machine, now| machine.handle_release(now, &claim, receipt));
        assert_eq!(claim.valid_until(self.now), None, "a released hold is still valid");
    }

    fn detach(&mut self, at: usize) {
        let Some(&Ok(Some(hold))) = self.tasks[at].claim.verdict() else { return };
        let Task { process, claim, terms, .. } = self.tasks.swap_remove(at);
        self.update(process, |machine, now| {
            machine.handle_detach(now, &claim, None, oneshot::channel().0)
        });
        let manner = Manner::Resume { from: Box::new(hold.entry), token: hold.token };
        let terms = Terms { is_fixed: false, ..terms };
        self.checker.resumed.push((claim.lock.kind, hold.token));
        self.tickets.push(Request {
            lock: claim.lock.clone(),
            terms,
            manner,
            deadline: Instant::NEVER,
        });
    }

    fn some_time(&mut self) -> Duration {
        let most_us = [50, 2000, 2000, 100_000, 2_000_000][self.rng.usize(..5)];
        Duration::from_micros(self.rng.u64(..most_us))
    }

    fn act(&mut self) {
        let (process, span) = (self.rng.usize(..PROCESSES), self.some_time() * 4);
        if self.now < self.processes[process].paused_until {
            return;
        }
        let own_tasks: Vec<_> =
            (0..self.tasks.len()).filter(|at| self.tasks[*at].process == process).collect();
        match (self.rng.u8(..40), self.rng.choice(own_tasks)) {
            (choice @ 0..16, _) => {
                let deadline = if choice % 4 == 0 { self.now + span } else { Instant::NEVER };
                let request = self.new_request((choice % 8 == 1).then_some(Manner::Try), deadline);
                self.start(process, request, false);
            }
            (16..33, Some(at)) => self.drop_task(at),
            (33, Some(at)) => self.detach(at),
            (34, Some(at)) if self.tasks[at].terms.weight == WRITE_WEIGHT && self.is_valid(at) => {
                let claim = self.tasks[at].claim.clone();
                self.tasks[at].terms.weight = 1;
                self.update(process, |machine, now| machine.handle_downgrade(now, &claim));
            }
            (35, _) if !self.tickets.is_empty() => {
                let ticket = self.tickets[self.rng.usize(..self.tickets.len())].clone();
                self.start(process, ticket, false);
            }
            (36, _) => self.processes[process].paused_until = self.now + span,
            (37, _) => self.processes[process].foreground_stalled_until = self.now + span,
            (38, _) => self.update(process, Machine::handle_reconnect),
            (39, _) => self.network.down_until = self.now + span,
            _ => {}
        }
    }

    fn is_valid(&self, at: usize) -> bool {
        self.tasks[at].claim.valid_until(self.now).is_some()
    }

    /// With no more faults, every caller gets its verdict, and new ones get the lock and keep it.
    fn serve_everyone(&mut self) {
        self.network.stop_faults();
        self.run_for(Duration::from_secs(15));
        for process in 0..PROCESSES {
            let request = self.new_request(None, Instant::NEVER);
            self.start(process, request, true);
        }
        // Detached holds and repeated acquires each take one lease to run out.
        let give_up_at = self.now + self.lease * 2 + Duration::from_secs(10);
        while !self.tasks.is_empty() {
            assert!(self.now < give_up_at, "{} callers are never served", self.tasks.len());
            match self.tasks.iter().position(|task| task.claim.verdict().is_some()) {
                Some(at) => {
                    let Task { must_be_served, claim, terms, .. } = &self.tasks[at];
                    let is_held = self.is_valid(at)
                        || terms.is_fixed && matches!(claim.verdict(), Some(Ok(Some(_))));
                    assert!(!must_be_served || is_held, "with no faults: {:?}", claim.verdict());
                    self.drop_task(at);
                    self.run_for(Duration::from_millis(5));
                }
                None => self.run_for(Duration::from_millis(700)),
            }
        }
    }

    fn check_nothing_is_left(&mut self) {
        self.run_for(Duration::from_secs(5));
        for Process { machine, .. } in &self.processes {
            let left = machine.lines.len()
                + machine.lines_by_entry.len()
                + machine.turn_taking_lines.len()
                + machine.waiters.len()
                + machine.departures.len();
            assert_eq!(
                (left, machine.poll_timeout()),
                (0, Instant::NEVER),
                "a machine is not empty"
            );
        }
        for lock in &self.locks {
            assert_eq!(
                self.network.leftovers(lock, self.now),
                [],
                "entries are left on the server"
            );
        }
    }
}

fn run(seed: u64, prints: bool) -> usize {
    let mut world = World::new(seed, prints);
    for _ in 0..STEPS {
        world.act();
        let pause = world.some_time();
        world.run_for(pause);
    }
    world.serve_everyone();
    world.check_nothing_is_left();
    world.checker.grants
}

#[test]
fn promises_hold_under_every_seed() {
    if let Ok(seed) = std::env::var("DLOCK_SEED") {
        run(seed.parse().expect("DLOCK_SEED is a number"), true);
        return;
    }
    let run_one = |seed| {
        let grants = std::panic::catch_unwind(|| run(seed, false));
        grants.unwrap_or_else(|_| panic!("replay this with DLOCK_SEED={seed}"))
    };
    let grants: usize = (0..SEEDS).map(run_one).sum();
    assert!(grants as u64 > SEEDS * 10, "only {grants} grants: the simulation tests too little");
}

#[test]
fn a_seed_replays_exactly() {
    let trace = || (0..20).map(|seed| run(seed, false)).collect::<Vec<_>>();
    assert_eq!(trace(), trace());
}
