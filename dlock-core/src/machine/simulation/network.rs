//! The simulation's server and the unreliable way to it.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use crate::clock::Instant;
use crate::machine::Lane;
use crate::protocol::batch::millis;
use crate::protocol::model::{Model, Role};
use crate::protocol::{Action, Answer, EntryId, Failure, Lock, Op, Outcome, Push, Urgency};
use crate::{Error, Settings};

#[derive(Clone, Debug)]
pub(super) enum Delivery {
    Answer(Op, Answer),
    Push(Push, bool),
}

enum Event {
    /// A request reaches the server. With no `answers_from`, its reply is lost.
    Arrive {
        process: usize,
        op: Op,
        sent: Instant,
        answers_from: Option<Instant>,
    },
    Deliver(usize, Delivery),
}

pub(super) struct Network {
    rng: Rng,
    server: Model,
    /// The server's clock has nothing to do with ours, and runs up to 0.5% fast.
    clock_offset_ms: u64,
    clock_rate_per_mille: u64,
    has_replicas: bool,
    fault_percent: u8,
    pub(super) down_until: Instant,
    timeout: Duration,
    events: BTreeMap<(Instant, u64), Event>,
    last_event: u64,
    /// Copied on the way, so that a copy may make an entry that its client knows nothing of.
    repeated: Vec<EntryId>,
}

impl Network {
    pub(super) fn new(mut rng: Rng) -> Self {
        Self {
            server: Model::default(),
            clock_offset_ms: rng.u64(..7_200_000),
            clock_rate_per_mille: rng.u64(995..=1005),
            has_replicas: rng.u8(..4) == 0,
            fault_percent: [0, 2, 5, 15][rng.usize(..4)],
            down_until: Instant::ZERO,
            timeout: Settings::default().response_timeout,
            events: BTreeMap::new(),
            last_event: 0,
            repeated: Vec::new(),
            rng,
        }
    }

    pub(super) fn stop_faults(&mut self) {
        self.fault_percent = 0;
    }

    fn server_ms(&self, time: Instant) -> u64 {
        self.clock_offset_ms + time.0 / 1000 * self.clock_rate_per_mille / 1_000_000
    }

    pub(super) fn is_holder(&self, lock: &Lock, entry: EntryId, now: Instant) -> bool {
        self.server
            .live(&lock.key, self.server_ms(now))
            .any(|it| it.id == entry && it.role == Role::Holding)
    }

    pub(super) fn leftovers(&self, lock: &Lock, now: Instant) -> Vec<EntryId> {
        let live =
            self.server.live(&lock.key, self.server_ms(now)).filter(|it| it.role != Role::Detached);
        live.map(|it| it.id).filter(|id| !self.repeated.contains(id)).collect()
    }

    fn faults(&mut self) -> bool {
        self.rng.u8(..100) < self.fault_percent
    }

    fn delay(&mut self) -> Duration {
        let most_us = if self.faults() { 900_000 } else { 400 };
        Duration::from_micros(self.rng.u64(20..most_us))
    }

    fn schedule(&mut self, at: Instant, event: Event) {
        self.last_event += 1;
        self.events.insert((at, self.last_event), event);
    }

    pub(super) fn hold_back(&mut self, until: Instant, process: usize, delivery: Delivery) {
        self.schedule(until, Event::Deliver(process, delivery));
    }

    pub(super) fn send(
        &mut self,
        now: Instant,
        process: usize,
        lane: Lane,
        stalled_until: Instant,
        op: Op,
    ) {
        let stalled_until = if lane == Lane::Foreground { stalled_until } else { now };
        // A foreground can stall before it sends, or before it reads the reply.
        let sent = if self.rng.bool() { now.max(stalled_until) } else { now };
        let fail = |network: &mut Self, at: Instant, may_have_run| {
            let failure = Failure { error: Error::Unreachable("a fault".into()), may_have_run };
            let answer = Answer::new(Outcome::Failed(failure), Instant::ZERO);
            network.hold_back(at.max(stalled_until), process, Delivery::Answer(op.clone(), answer));
        };
        let arrival = |answers_from| Event::Arrive { process, op: op.clone(), sent, answers_from };
        let delay = self.delay();
        if sent < self.down_until {
            fail(self, sent + self.timeout.min(delay * 50), false);
        } else if self.faults() {
            let noticed_after = if self.rng.bool() { self.timeout } else { delay };
            fail(self, sent + noticed_after, true);
            if self.rng.bool() {
                let lateness = Duration::from_millis(self.rng.u64(..3000)) * self.rng.u32(..2);
                self.schedule(sent + lateness, arrival(None));
            }
        } else {
            self.schedule(sent + delay, arrival(Some(stalled_until)));
            if self.faults() {
                let lateness = self.delay() * 4;
                self.repeated.push(op.entry);
                self.schedule(sent + delay + lateness, arrival(None));
            }
        }
    }

    pub(super) fn next_at(&self) -> Instant {
        self.events.first_key_value().map_or(Instant::NEVER, |((at, _), _)| *at)
    }

    pub(super) fn step(&mut self, now: Instant) -> Option<(usize, Delivery)> {
        let (process, op, sent, answers_from) = match self.events.pop_first()?.1 {
            Event::Deliver(process, delivery) => return Some((process, delivery)),
            Event::Arrive { process, op, sent, answers_from } => (process, op, sent, answers_from),
        };
        let server_ms = self.server_ms(now);
        let outcome = self.server.run(&op, server_ms, self.server_ms(sent) + millis(self.timeout));
        for push in std::mem::take(&mut self.server.pushes) {
            if !self.faults() {
                self.reply(
                    now,
                    push.entry.client[0].into(),
                    Delivery::Push(push, !self.has_replicas),
                );
            }
        }
        let is_durable = !(self.has_replicas
            && matches!(op.action, Action::Leave(Urgency::Awaited | Urgency::Dropped)));
        let answer = Answer { server_ms, is_durable, ..Answer::new(outcome, sent) };
        self.reply(now.max(answers_from?), process, Delivery::Answer(op, answer));
        None
    }

    fn reply(&mut self, from: Instant, process: usize, delivery: Delivery) {
        for _ in 0..=u8::from(self.faults()) {
            let at = from + self.delay();
            self.hold_back(at, process, delivery.clone());
        }
    }
}
