//! Plays random batches against the real lock script on a real server, and against the model.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use dlock_testkit::{Server, redis};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::batch::{self, Envelope};
use super::keys::{Deployment, Keyspace};
use super::model::{Model, Role};
use super::script::{self, Script};
use super::test_server::{TestServer, command};
use super::*;
use crate::backend::{Command, Value};

const CLIENT: ClientId = *b"0123456789abcdef";
/// The keys before these are a mutex, a read-write lock and a semaphore.
const QUORUM: usize = 3;
const REDISSON: usize = 4;
const PLAIN: usize = 5;
const KEYS: usize = 6;
/// No jumps add up to a lease: in its last millisecond a thin mutex stands, and an entry does not.
const SHORT_LEASE_MS: u64 = 2007;
/// Nor do they end within a second after one of these. Install and redisson see only whether there is a
/// key, and that may outlast its entries by so much.
const LONG_LEASES_MS: [u64; 2] = [500_007, 1_500_007];
const JUMPS_MS: [u64; 4] = [1000, 2000, 3500, 1_000_000];
const JAVA_FIELDS: [&str; 2] = ["java:1", "java:2"];

#[derive(Clone, Debug)]
enum Step {
    Jump(u64),
    OthersLock,
    JavaWaits,
    Batch {
        moves: Vec<Move>,
        is_late: bool,
    },
    /// What `handoff.lua` is for: holders of one key leave, and then newcomers wait.
    Turnover {
        key: usize,
        leavers: Vec<usize>,
        newcomers: Vec<usize>,
    },
}

#[derive(Clone, Debug)]
struct Move {
    key: usize,
    verb: u8,
    /// Picks an earlier request, or the spec of a new one.
    pick: usize,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let one_move =
        (0..KEYS, 0..20_u8, 0..1000_usize).prop_map(|(key, verb, pick)| Move { key, verb, pick });
    let batch = (prop::collection::vec(one_move, 1..9), prop::bool::weighted(0.05));
    let picks = || prop::collection::vec(0..1000_usize, 0..4);
    let turnover = (0..3_usize, picks(), picks());
    let step = prop_oneof![
        5 => turnover.prop_map(|(key, leavers, newcomers)| Step::Turnover { key, leavers, newcomers }),
        1 => prop_oneof![3 => Just(Step::OthersLock), 1 => Just(Step::JavaWaits)],
        10 => batch.prop_map(|(moves, is_late)| Step::Batch { moves, is_late }),
        2 => prop::sample::select(&JUMPS_MS[..]).prop_map(Step::Jump),
    ];
    prop::collection::vec(step, 1..40)
}

struct Table {
    server: TestServer,
    /// Subscribes to Redisson's channel, and not to its twin.
    java: redis::Connection,
    keyspace: Keyspace,
    model: Model,
    /// The requests made so far, by key, and the highest token seen on it.
    requests: [Vec<Op>; KEYS],
    tokens: [u64; KEYS],
    last_entry: u64,
    /// Entries above this have not been sent yet.
    last_sent: u64,
    has_no_ttl: bool,
    has_detached: bool,
}

fn lock_in(keyspace: &Keyspace, key: usize, kind: Kind) -> Arc<Lock> {
    let quorum = Keyspace { deployment: Deployment::Quorum, ..keyspace.clone() };
    match key {
        REDISSON => keyspace.redisson_key(&format!("{}redisson", keyspace.prefix)),
        PLAIN => keyspace.plain_key(&format!("{}plain", keyspace.prefix)),
        QUORUM => quorum.lock(Keyspace::LOCKS, "quorum", Kind::Mutex),
        _ => keyspace.lock(Keyspace::LOCKS, &key.to_string(), kind),
    }
}

/// With a token that is below all others, or above.
fn reclaim(spec: HoldSpec, pick: usize) -> Action {
    Action::Reclaim { spec, token: [0, 1 << 52][pick % 2], held_for: Duration::from_millis(10) }
}

fn hint_channel(keyspace: &Keyspace, key: usize) -> Box<str> {
    lock_in(keyspace, key, Kind::Mutex).hint_channel.clone().unwrap()
}

impl Table {
    /// Each case has its own channels, since the server may still count the last one's listeners.
    fn new(server: &Server, case: u32, has_no_ttl: bool) -> Self {
        let keyspace = Keyspace::new(&format!("{case}:"), Deployment::Plain);
        let [quorum, redisson, plain] =
            [QUORUM, REDISSON, PLAIN].map(|key| hint_channel(&keyspace, key));
        let (inbox, twin) = (keyspace.inbox(0, &CLIENT), format!("{redisson}:dlock"));
        Self {
            server: TestServer::new(server, &[&inbox, &quorum, &redisson, &twin, &plain]),
            java: server.connection().unwrap(),
            keyspace,
            model: Model::default(),
            requests: Default::default(),
            tokens: [0; KEYS],
            last_entry: 0,
            last_sent: 0,
            has_no_ttl,
            has_detached: false,
        }
    }

    fn lock(&self, key: usize, kind: Kind) -> Arc<Lock> {
        lock_in(&self.keyspace, key, kind)
    }

    fn fresh_id(&mut self) -> EntryId {
        self.last_entry += 1;
        EntryId { client: CLIENT, number: self.last_entry }
    }

    fn new_request(&mut self, Move { key, verb, pick }: Move) -> Op {
        let kinds = [Kind::Mutex, Kind::RwLock, Kind::Semaphore];
        let kind =
            if key < QUORUM { kinds[(key + usize::from(pick % 23 == 0)) % 3] } else { Kind::Mutex };
        let (weight, limit) = match kind {
            Kind::RwLock => ([1, 1, WRITE_WEIGHT][pick % 3], WRITE_WEIGHT),
            Kind::Semaphore => (1 + pick as u64 % 3, 3 + pick as u64 / 3 % 2),
            _ if key < QUORUM && pick % 4 == 1 => (1, MUTEX_SHARES),
            _ => (1, 1),
        };
        let lease = if key < QUORUM && pick % 5 == 0 {
            SHORT_LEASE_MS
        } else {
            LONG_LEASES_MS[pick / 7 % 2]
        };
        let spec = HoldSpec {
            weight,
            limit,
            lease: Duration::from_millis(lease),
            is_fixed: pick % 11 == 0,
            label: None,
        };
        let (waits, reserve, token) = (verb > 0, 1 + pick as u16 % 4, self.token_ahead());
        let action = match key {
            REDISSON => {
                Action::TakeForeign { spec, waits, token, courtesy_ms: pick as u16 % 2 * 10 }
            }
            PLAIN => Action::TakeForeign { spec, waits, token, courtesy_ms: pick as u16 % 3 * 400 },
            QUORUM if pick % 3 == 0 => Action::Install { spec, token, reserve },
            _ if key < QUORUM && pick % 13 == 0 => reclaim(spec, pick),
            _ => Action::Acquire { spec, waits, reserve },
        };
        let op = Op { lock: self.lock(key, kind), entry: self.fresh_id(), action };
        self.requests[key].push(op.clone());
        op
    }

    fn op(&mut self, step: Move) -> Op {
        let Move { key, verb, pick } = step;
        let earlier =
            self.requests[key].iter().rev().take(6).cycle().nth(pick).filter(|_| verb > 6).cloned();
        let Some(mut op) = earlier else { return self.new_request(step) };
        let (Action::Acquire { spec, .. }
        | Action::Resume { spec, .. }
        | Action::Install { spec, .. }
        | Action::Reclaim { spec, .. }
        | Action::TakeForeign { spec, .. }) = op.action.clone()
        else {
            unreachable!("only requests are remembered")
        };
        // A renewal or an install can be overtaken by one with a longer lease.
        let spec = match verb {
            14 | 17 => HoldSpec { lease: Duration::from_millis(LONG_LEASES_MS[pick % 2]), ..spec },
            _ => spec,
        };
        op.action = match verb {
            7..=11 => Action::Leave(Release::First),
            12..=14 => {
                Action::Keep { spec, token: 0, held_for: Duration::ZERO, replaces_token: false }
            }
            15 => Action::Keep {
                spec: HoldSpec { weight: 1, ..spec },
                token: 0,
                held_for: Duration::ZERO,
                replaces_token: false,
            },
            17 | 19 if key >= REDISSON => Action::Evict(JAVA_FIELDS[pick % 2].into()),
            17 | 19 if key == QUORUM => {
                Action::Install { spec, token: self.token_ahead(), reserve: 2 }
            }
            19 if pick % 2 == 0 => reclaim(spec, pick / 2),
            16 if pick % 3 == 0 => Action::Revoke("revoked".into()),
            16 => {
                self.has_detached = true;
                Action::Detach(spec.lease)
            }
            17 => Action::Peek(spec),
            18 => {
                let from = Box::new(std::mem::replace(&mut op.entry, self.fresh_id()));
                op.action = Action::Resume { spec, from, token: 0 };
                self.requests[key].push(op.clone());
                op.action
            }
            _ => op.action,
        };
        op
    }

    fn eval(&mut self, script: &Script, call: &Command) -> Value {
        // Which silent waiters a grace spares depends on when dead ones were last cleared, which the
        // model leaves open. The conformance suite tests the grace.
        let call = script.with_source(call);
        let mut arguments = call.arguments();
        let source = String::from_utf8_lossy(arguments.next().unwrap());
        let source = source.replace("= 10000, 1000, 900", "= 10000, 1000, 0");
        self.server.eval(&arguments.fold(Command::new("EVAL").arg(source), Command::arg))
    }

    /// A token that other servers have drawn, and that this one would not yet draw by itself.
    fn token_ahead(&self) -> u64 {
        self.tokens.into_iter().fold(self.server.now_ms * 1000, u64::max) + 20
    }

    /// Takes a key as its own library does, if it is free.
    fn other_library_locks(&mut self, key: usize) {
        let (lock, holder) = (self.lock(key, Kind::Mutex), JAVA_FIELDS[0]);
        if self.server.time_to_live(&lock.key) == -2 {
            let deadline = self.server.now_ms + SHORT_LEASE_MS;
            self.server.run(&match key {
                PLAIN => command("SET", &[&lock.key, holder]),
                _ => command("HSET", &[&lock.key, holder, "1"]),
            });
            self.server.run(&command("PEXPIREAT", &[&lock.key]).number(deadline));
            self.model.foreign_holders.insert(lock.key.clone(), (holder.into(), deadline));
        }
    }

    fn java_waits(&mut self) {
        if !std::mem::replace(&mut self.model.is_java_waiting, true) {
            let channel = hint_channel(&self.keyspace, REDISSON);
            redis::cmd("SUBSCRIBE").arg(&*channel).exec(&mut self.java).unwrap();
        }
    }

    fn batch(&mut self, mut moves: Vec<Move>, is_late: bool) -> Result<(), TestCaseError> {
        moves.sort_by_key(|step| step.key);
        let ops: Vec<_> = moves.into_iter().map(|step| self.op(step)).collect();
        self.play(&ops, is_late)
    }

    fn turnover(
        &mut self,
        key: usize,
        leavers: &[usize],
        newcomers: &[usize],
    ) -> Result<(), TestCaseError> {
        let lock = self.lock(key, Kind::Mutex);
        let holders =
            self.model.live(&lock.key, self.server.now_ms).filter(|it| it.role != Role::Waiting);
        let holders: Vec<_> = holders.map(|holder| holder.id).collect();
        let leave = |pick: &usize| {
            let entry = holders[pick % holders.len()];
            Op { lock: lock.clone(), entry, action: Action::Leave(Release::First) }
        };
        let mut ops: Vec<_> = leavers.iter().take(holders.len()).map(leave).collect();
        ops.extend(newcomers.iter().map(|&pick| self.new_request(Move { key, verb: 1, pick })));
        if ops.is_empty() { Ok(()) } else { self.play(&ops, false) }
    }

    fn key_of(&self, entry: EntryId) -> usize {
        self.requests.iter().position(|ops| ops.iter().any(|op| op.entry == entry)).unwrap()
    }

    /// Each grant's tokens are above those of every earlier call on its key.
    fn check_tokens(&mut self, grants: &[Push]) -> Result<(), TestCaseError> {
        let before = self.tokens;
        for Push { entry, token, reserved, .. } in grants {
            let key = self.key_of(*entry);
            prop_assert!(*token > before[key]);
            self.tokens[key] = self.tokens[key].max(token + reserved - 1);
        }
        Ok(())
    }

    fn play(&mut self, ops: &[Op], is_late: bool) -> Result<(), TestCaseError> {
        let ops: Vec<_> = ops.iter().collect();
        let not_after_ms = self.server.now_ms - u64::from(is_late);
        let envelope = Envelope {
            keyspace: &self.keyspace,
            process: "1 host ",
            nonce: 7,
            not_after_ms,
            may_grant: true,
            must_write: false,
            sharded: false,
            has_no_ttl: self.has_no_ttl,
        };
        let reply = self.eval(&script::LOCK, &batch::encode(&ops, &envelope));
        let (server_ms, outcomes) = reply::decode(&ops, 7, &reply).expect("a well-formed reply");
        let needs_clock = outcomes.iter().any(|it| matches!(it, Outcome::Queued { .. }));
        prop_assert!(server_ms == self.server.now_ms || server_ms == 0 && !needs_clock);

        let (mut grants, mut released) = (Vec::new(), None);
        for (op, real) in ops.iter().zip(outcomes) {
            let expected = self.model.run(op, self.server.now_ms, not_after_ms);
            // A thin mutex answers all copies of a release in one call alike.
            let is_copy = matches!(op.action, Action::Leave(_))
                && released.replace(op.entry) == Some(op.entry)
                && real == Outcome::Done;
            // A thin hold's renewal is not told of a deadline beyond its lease.
            let is_understated = matches!((&op.action, &real, &expected),
                (Action::Keep { spec, .. }, Outcome::Granted(real), Outcome::Granted(expected))
                    if real.lease_left == spec.lease && spec.lease < expected.lease_left);
            prop_assert!(
                is_copy || is_understated || agree(&real, &expected),
                "{op:?} gave {real:?}, not {expected:?}"
            );
            if let (Outcome::Granted(Grant { token, reserved, .. }), Action::Acquire { .. }) =
                (real, &op.action)
                && op.entry.number > self.last_sent
            {
                grants.push(Push { entry: op.entry, token, reserved, deadline_ms: 0 });
            }
            if let (Outcome::Granted(_), Action::Install { token, reserve, .. }) =
                (expected, &op.action)
            {
                let reserved = (*reserve).into();
                grants.push(Push { entry: op.entry, token: *token, reserved, deadline_ms: 0 });
            }
        }
        self.last_sent = self.last_entry;
        let messages = self.server.take_messages();
        self.check_hints(&messages)?;
        let real: Vec<_> = messages.iter().flat_map(|it| reply::decode_pushes(&it.1)).collect();
        let expected = std::mem::take(&mut self.model.pushes);
        self.check_tokens(&[&grants[..], &real].concat())?;
        // Keys are not run in order.
        let by_key = |mut pushes: Vec<Push>| {
            pushes.sort_by_key(|push| self.key_of(push.entry));
            pushes.iter().map(|it| (it.entry, it.deadline_ms, it.reserved)).collect::<Vec<_>>()
        };
        prop_assert_eq!(by_key(real), by_key(expected));
        (0..KEYS).try_for_each(|key| self.compare_state(key))
    }

    /// A release is announced if it leaves the lock free, and nothing else ever is.
    fn check_hints(&mut self, messages: &[(String, Vec<u8>)]) -> Result<(), TestCaseError> {
        let hints = std::mem::take(&mut self.model.hints);
        for key in [QUORUM, REDISSON, PLAIN] {
            let (lock, channel) = (self.lock(key, Kind::Mutex), hint_channel(&self.keyspace, key));
            let real = messages.iter().filter(|it| *it.0 == *channel && it.1 == b"0").count();
            let releases = hints.iter().filter(|it| **it == channel).count();
            let is_free = self.model.live(&lock.key, self.server.now_ms).next().is_none();
            let least = releases.min(is_free.into());
            prop_assert!(
                (least..=releases).contains(&real),
                "{real} hints for {releases} releases"
            );
        }
        Ok(())
    }

    /// The same holders, and the same waiters in the same order.
    fn compare_state(&mut self, key: usize) -> Result<(), TestCaseError> {
        let lock = self.lock(key, Kind::Mutex);
        let status = self.eval(
            &script::STATUS,
            &script::STATUS.call(1, 0).arg(&*lock.key).arg(lock.kind.as_str()).arg("0"),
        );
        let row = |row: &Value| {
            let [id, role, ..] = row.as_array().unwrap() else { panic!("a short row") };
            let role = [
                ("w", Role::Waiting),
                ("h", Role::Holding),
                ("t", Role::Detached),
                ("r", Role::Revoked),
            ]
            .into_iter()
            .find(|(letter, _)| role.as_str() == Some(letter));
            (role.unwrap().1, EntryId::from_bytes(id.as_bytes().unwrap()).unwrap().number)
        };
        let is_java = |row: &&Value| row.as_array().unwrap()[1].as_str() == Some("j");
        let (java, rows): (Vec<_>, Vec<_>) =
            status.as_array().unwrap()[5..].iter().partition(is_java);
        let java_deadline = self.model.foreign_holders.get(&lock.key).map_or(0, |(_, at)| *at);
        prop_assert_eq!(java.len(), usize::from(java_deadline > self.server.now_ms));
        let mut real: Vec<_> = rows.into_iter().map(row).collect();
        let mut expected: Vec<_> = self
            .model
            .live(&lock.key, self.server.now_ms)
            .map(|it| (it.role, it.id.number))
            .collect();
        for rows in [&mut real, &mut expected] {
            rows.sort_by_key(|(role, number)| (*role != Role::Waiting).then_some(*number));
        }
        prop_assert_eq!(real, expected);
        let left = self.server.time_to_live(&lock.key);
        let last = self
            .model
            .live(&lock.key, self.server.now_ms)
            .map(|it| it.deadline - self.server.now_ms)
            .max();
        let state = self.server.run(&command("HGET", &[&lock.key, "dlock"]));
        let mut entries = self.model.live(&lock.key, self.server.now_ms);
        let has_ticket = entries.any(|it| it.role == Role::Detached);
        if self.has_no_ttl || has_ticket && lock.hint_channel.is_none() {
            prop_assert!(left < 0, "it has a TTL");
        } else if state.as_bytes().is_some_and(|state| state.starts_with(b"1T"))
            || key == PLAIN && last.is_some()
        {
            prop_assert_eq!(u64::try_from(left).ok(), last, "a thin key's TTL is its deadline");
        } else {
            prop_assert!(
                left == -1 && self.has_detached || left != -1 && u64::try_from(left).ok() >= last,
                "{left} ms, for {last:?}"
            );
        }
        Ok(())
    }
}

fn agree(real: &Outcome, expected: &Outcome) -> bool {
    match (real, expected) {
        (Outcome::Granted(real), Outcome::Granted(expected)) => {
            real.lease_left == expected.lease_left
        }
        (Outcome::Queued { .. }, Outcome::Queued { .. }) => true,
        (Outcome::Busy { used: real, .. }, Outcome::Busy { used: expected, .. }) => {
            real == expected
        }
        (Outcome::Failed(real), Outcome::Failed(expected)) if expected.error.is_transient() => {
            real.error.is_transient() && !real.may_have_run
        }
        _ => real == expected,
    }
}

#[test]
fn the_script_agrees_with_the_model() {
    play(false);
}

#[test]
fn the_script_agrees_with_the_model_on_keys_with_no_ttl() {
    play(true);
}

fn play(has_no_ttl: bool) {
    let server = Server::start().unwrap();
    let config = Config {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let case = Cell::new(0);
    let played = TestRunner::new(config).run(&steps(), |steps| {
        let mut table = Table::new(&server, case.replace(case.get() + 1), has_no_ttl);
        for step in steps {
            match step {
                Step::Jump(ms) => table.server.jump(ms),
                // Another library's key always has a TTL, and a call of its own.
                Step::OthersLock | Step::JavaWaits if has_no_ttl => {}
                Step::Batch { mut moves, is_late } if has_no_ttl => {
                    moves.retain(|it| it.key < REDISSON);
                    if !moves.is_empty() {
                        table.batch(moves, is_late)?
                    }
                }
                Step::OthersLock => {
                    [REDISSON, PLAIN].into_iter().for_each(|key| table.other_library_locks(key))
                }
                Step::JavaWaits => table.java_waits(),
                Step::Batch { moves, is_late } => table.batch(moves, is_late)?,
                Step::Turnover { key, leavers, newcomers } => {
                    table.turnover(key, &leavers, &newcomers)?
                }
            }
        }
        Ok(())
    });
    if let Err(failure) = played {
        panic!("{failure}");
    }
}
