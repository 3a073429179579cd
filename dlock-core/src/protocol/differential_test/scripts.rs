//! dlock's own scripts, in any order and on keys in any state.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use dlock_testkit::Server;
use fastrand::Rng;

use super::{Condition, Fields, Twins, code_of, command, pick};
use crate::backend::{Command, Value};
use crate::protocol::batch::{self, Envelope};
use crate::protocol::keys::{Deployment, Keyspace};
use crate::protocol::script::{self, Script};
use crate::protocol::{
    Action, ClientId, EntryId, HoldSpec, Kind, Lock, Op, Outcome, Release, WRITE_WEIGHT, reply,
};

const SEEDS: u64 = 30;
const STEPS: usize = 100;
const CLIENTS: [ClientId; 2] = [*b"0123456789abcdef", *b"fedcba9876543210"];
const NONCE: u64 = 7;
const JAVA: &str = "java:1";
/// Where the previous waiter is in an entry, and the first waiter in a header.
const PREVIOUS: Range<usize> = 57..81;
const HEAD: Range<usize> = 42..66;

struct Game {
    twins: Twins,
    random: Rng,
    keyspace: Keyspace,
    locks: Vec<Arc<Lock>>,
    /// Each request so far, by the index of its lock.
    requests: Vec<Vec<(EntryId, HoldSpec)>>,
    last_entry: u64,
    /// The kinds of reply that have come up.
    seen: BTreeSet<&'static str>,
}

impl Game {
    fn new(server: &Server, seed: u64) -> Self {
        // Channels of its own, since the server may not yet have noticed the last listener leave.
        let keyspace = Keyspace::new(&format!("{seed}:"), Deployment::Plain);
        let quorum = Keyspace { deployment: Deployment::Quorum, ..keyspace.clone() };
        let locks = vec![
            keyspace.lock(Keyspace::LOCKS, "mutex", Kind::Mutex),
            keyspace.lock(Keyspace::LOCKS, "rwlock", Kind::RwLock),
            keyspace.lock(Keyspace::LOCKS, "semaphore", Kind::Semaphore),
            quorum.lock(Keyspace::LOCKS, "quorum", Kind::Mutex),
            keyspace.redisson_key(&format!("redisson{seed}")),
            keyspace.lock(Keyspace::LOCKS, "latch", Kind::Mutex),
        ];
        let inboxes = CLIENTS.map(|client| keyspace.inbox(0, &client));
        let hints = locks.iter().map(|lock| lock.hint_channel.as_deref().unwrap_or(&lock.key));
        let channels: Vec<_> = hints.chain(inboxes.iter().map(String::as_str)).collect();
        Self {
            twins: Twins::new(server, &channels),
            random: Rng::with_seed(seed),
            requests: vec![Vec::new(); locks.len()],
            keyspace,
            locks,
            last_entry: 0,
            seen: BTreeSet::new(),
        }
    }

    fn step(&mut self) {
        let at = self.random.usize(..self.locks.len());
        let key = self.locks[at].key.clone();
        match self.random.u8(..40) {
            0..4 => self.twins.real.jump(pick(&mut self.random, &[1, 499, 500, 1000, 3500])),
            4..8 => self.status(&key),
            8..13 => self.latch(&key),
            13..19 => self.fenced_write(at),
            19 => self.interfere(&key),
            20..24 => {
                self.twins
                    .set_condition(pick(&mut self.random, &[Condition::Full, Condition::ReadOnly]));
                self.batch();
                self.latch(&key);
                self.fenced_write(at);
                self.twins.set_condition(Condition::Healthy);
            }
            24 => {
                let [read, written] = [(); 2].map(|()| pick(&mut self.random, &["", "a", "b"]));
                let (stamp, now_ms) = (self.random.u64(..3) * 1000, self.twins.real.now_ms);
                let call =
                    script::TERM.call(1, 0).arg(self.keyspace.term(0)).arg(read).arg(written);
                let call = call
                    .arg("head")
                    .number(now_ms + stamp - 1000)
                    .number(now_ms + stamp - 1)
                    .arg("PUBLISH")
                    .number(now_ms);
                self.agree(&script::TERM, &call);
                let keys = ["", ":receipt1", ":receipt2"].map(|it| self.keyspace.term(0) + it);
                let call =
                    keys.into_iter().fold(script::RECEIPT.call(3, 0), |call, it| call.arg(it));
                self.agree(&script::RECEIPT, &call.number(stamp));
            }
            _ => self.batch(),
        }
        let [real, ours] = self.twins.take_messages();
        self.seen.extend(real.first().map(|_| "a message"));
        assert_eq!(real, ours);
        for (key, sides) in self.twins.stored() {
            let [real, ours] = sides.map(without_stale_links);
            assert_eq!(real, ours, "{key}");
            let ours = self.twins.on_engine(&command("PTTL", &[&key]));
            assert_eq!(Value::Int(self.twins.real.time_to_live(&key)), ours, "the expiry of {key}");
        }
    }

    /// What others do to a key.
    fn interfere(&mut self, key: &str) {
        let options = [
            command("SET", &[key, "no hash"]),
            command("HSET", &[key, "dlock", "2M"]),
            command("HSET", &[key, JAVA, "1"]),
            command("DEL", &[key]),
        ];
        let [real, ours] = self.twins.run(&pick(&mut self.random, &options));
        assert_eq!(real, ours);
    }

    fn not_after_ms(&mut self) -> u64 {
        self.twins.real.now_ms - u64::from(self.random.u8(..15) == 0)
    }

    fn agree(&mut self, script: &Script, call: &Command) -> Value {
        let [real, ours] = self.twins.eval(&script.with_source(call));
        assert_eq!(real, ours);
        if let Value::Error(code) = &real {
            self.seen.insert(code_of(code));
        }
        real
    }

    fn status(&mut self, key: &str) {
        let call = script::STATUS.with_source(&script::STATUS.call(1, 0).arg(key).arg("").arg("0"));
        // Holders come in the order of a Lua table, and waiters in that of the queue.
        let [real, ours] = self.twins.eval(&call).map(|mut status| {
            if let Value::Array(rows) = &mut status {
                rows[5..].sort_by_key(|row| {
                    let row = row.as_array().unwrap();
                    (row[1].as_str() != Some("w")).then(|| row[0].as_bytes().map(Vec::from))
                });
            }
            status
        });
        assert_eq!(real, ours);
    }

    fn latch(&mut self, other_key: &str) {
        let own_key = &self.locks[self.locks.len() - 1].key;
        let key = if self.random.u8(..8) == 0 { other_key } else { own_key };
        let verbs: [&[&str]; 4] = [
            &["read"],
            &["set", "the id of the first call", "2", "4000"],
            &["down", "a"],
            &["down", "b"],
        ];
        let call = script::LATCH.call(1, 0).arg(key);
        let call = pick(&mut self.random, &verbs).iter().fold(call, Command::arg);
        let call = call.arg("PUBLISH").number(self.not_after_ms());
        self.agree(&script::LATCH, &call);
    }

    fn fenced_write(&mut self, at: usize) {
        let Some((entry, _)) = self.earlier_request(at) else { return };
        let script = script::fenced("return redis.call('INCRBY', KEYS[1], ARGV[1])");
        let call = script.call(2, 0).arg(&*self.locks[at].key).arg("counter");
        let call = call
            .arg(pick(&mut self.random, &["write", "write", "release", "read"]))
            .number(1)
            .number(self.random.u64(1..3))
            .arg([&entry.to_bytes()[..], b"1"].concat());
        let call = call.arg(pick(&mut self.random, &["1", "2", "x"])).arg("PUBLISH");
        let call = call.number(self.not_after_ms());
        if let Some([_, _, _]) = self.agree(&script, &call).as_array() {
            self.seen.insert("written");
            self.agree(&script, &call);
        }
    }

    fn earlier_request(&mut self, at: usize) -> Option<(EntryId, HoldSpec)> {
        self.requests[at].iter().rev().nth(self.random.usize(..4)).cloned()
    }

    fn new_request(&mut self, at: usize) -> (EntryId, HoldSpec) {
        let random = &mut self.random;
        let (weight, limit) = match self.locks[at].kind {
            Kind::RwLock => (pick(random, &[1, 1, WRITE_WEIGHT]), WRITE_WEIGHT),
            Kind::Semaphore => (random.u64(1..3), 4),
            _ => (1, 1),
        };
        let lease = Duration::from_millis(pick(random, &[500, 2000, 30_000]));
        let label = random.bool().then(|| "café".into());
        let spec = HoldSpec { weight, limit, lease, is_fixed: random.u8(..8) == 0, label };
        self.last_entry += 1;
        let entry = EntryId { client: pick(random, &CLIENTS), number: self.last_entry };
        self.requests[at].push((entry, spec.clone()));
        (entry, spec)
    }

    fn op(&mut self, at: usize) -> Op {
        let (lock, verb) = (self.locks[at].clone(), self.random.u8(..20));
        let earlier = self.earlier_request(at).filter(|_| verb > 6);
        let is_new = earlier.is_none();
        let (mut entry, spec) = earlier.unwrap_or_else(|| self.new_request(at));
        let token = self.twins.real.now_ms * 1000 + self.random.u64(..2000);
        let (waits, reserve) = (self.random.u8(..5) > 0, pick(&mut self.random, &[1, 256]));
        let action = match if is_new { 0 } else { verb } {
            7..=12 => Action::Leave(Release::First),
            13 => Action::Keep { spec, token, held_for: Duration::ZERO, replaces_token: waits },
            14 => Action::Reclaim { spec, token, held_for: Duration::from_millis(10) },
            15 if !waits => Action::Revoke("revoked".into()),
            15 if reserve == 1 && lock.kind == Kind::Semaphore => {
                Action::SetLimit(spec.is_fixed.then_some(2))
            }
            15 if reserve == 1 && lock.kind == Kind::Mutex => {
                let (keeps_hold, result) = (spec.is_fixed, b"\0result"[..].into());
                Action::Record(Box::new(crate::protocol::RunRecord {
                    spec,
                    token,
                    result,
                    keeps_hold,
                }))
            }
            15 => Action::Detach(spec.lease),
            16 => {
                let from = Box::new(std::mem::replace(&mut entry, self.new_request(at).0));
                Action::Resume { spec, from, token }
            }
            17 if lock.kind == Kind::Redisson => Action::Evict(JAVA.into()),
            17 => Action::Peek(spec),
            _ if lock.kind == Kind::Redisson => {
                Action::TakeForeign { spec, waits, token, courtesy_ms: self.random.u16(..2) }
            }
            _ if lock.is_on_quorum() && verb % 2 == 0 => Action::Install { spec, token, reserve },
            _ => Action::Acquire { spec, waits, reserve },
        };
        Op { lock, entry, action }
    }

    fn batch(&mut self) {
        let length = self.random.usize(1..10);
        let mut locks: Vec<_> =
            (0..length).map(|_| self.random.usize(..self.locks.len())).collect();
        locks.sort();
        let ops: Vec<_> = locks.into_iter().map(|at| self.op(at)).collect();
        let ops: Vec<_> = ops.iter().collect();
        let envelope = Envelope {
            not_after_ms: self.not_after_ms(),
            keyspace: &self.keyspace,
            process: "1 host ",
            nonce: NONCE,
            may_grant: true,
            must_write: self.random.bool(),
            sharded: false,
            has_no_ttl: false,
        };
        let replies = self.twins.eval(&script::LOCK.with_source(&batch::encode(&ops, &envelope)));
        // A reply that quotes no error is compared byte for byte.
        let [real, ours] = replies.map(|reply| {
            let Some((now, outcomes)) = reply::decode(&ops, NONCE, &reply) else {
                return format!("{reply:?}");
            };
            self.seen.extend(outcomes.iter().map(kind_of));
            let describe = |outcome: &Outcome| match outcome {
                Outcome::Failed(failure) if failure.may_have_run => kind_of(outcome).into(),
                _ => format!("{outcome:?}"),
            };
            let quotes =
                outcomes.iter().any(|it| matches!(it, Outcome::Failed(it) if it.may_have_run));
            let outcomes: Vec<_> = outcomes.iter().map(describe).collect();
            format!("{now} {outcomes:?} {:?}", (!quotes).then_some(reply))
        });
        assert_eq!(real, ours, "{ops:?}");
    }
}

fn kind_of(outcome: &Outcome) -> &'static str {
    match outcome {
        Outcome::Granted(_) => "granted",
        Outcome::Queued { .. } => "queued",
        Outcome::Busy { .. } => "busy",
        Outcome::Room(_) => "room",
        Outcome::Gone => "gone",
        Outcome::Done => "done",
        Outcome::Deferred(_) | Outcome::Paused(_) => unreachable!("no script says so"),
        Outcome::Failed(failure) => code_of(&failure.error.to_string()),
    }
}

/// Only a waiter behind another has its `previous` read. What is left in the others depends on the
/// order in which a sweep walked a Lua table, and that differs between builds of Lua.
fn without_stale_links(mut fields: Fields) -> Fields {
    let head = fields.get(&b"dlock"[..]).and_then(|state| state.get(HEAD)).map(Vec::from);
    for (id, entry) in fields.iter_mut().filter(|(id, _)| id.len() == HEAD.len()) {
        if entry[0] != b'w' || Some(id) == head.as_ref() {
            entry[PREVIOUS].fill(0);
        }
    }
    fields
}

#[test]
fn the_scripts_agree() {
    let (server, mut seen) = (Server::start().unwrap(), BTreeSet::new());
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut game = Game::new(&server, seed);
        (0..STEPS).for_each(|_| game.step());
        seen.append(&mut game.seen);
    }
    let outcomes = ["granted", "queued", "busy", "gone", "done", "written", "a message"];
    let errors = ["OOM", "READONLY", "WRONGTYPE", "LATE", "NEWER_FORMAT"];
    for kind in outcomes.into_iter().chain(errors) {
        assert!(seen.contains(kind), "no seed led to {kind}");
    }
}
