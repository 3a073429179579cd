//! Plays random batches against the real lock script on a real server, and against the model.
//!
//! The one change to the script is that it reads the time from a key, so that a test can jump.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use dlock_testkit::{Server, redis};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::batch::{self, Envelope};
use super::keys::{Keyspace, Spread};
use super::model::{Model, Role};
use super::script::{self, Script};
use super::*;
use crate::backend::{Command, Value};

const CLIENT: ClientId = *b"0123456789abcdef";
/// In the year 2100, so that the server's real clock expires no queue.
const START_MS: u64 = 4_102_444_800_000;
/// A thin mutex expires by the real clock. Its leases end far from any time that a test reaches,
/// so that how long the test takes does not matter.
const LONG_LEASES_S: [u64; 2] = [1500, 2500];
const JUMPS_MS: [u64; 4] = [1000, 2000, 3500, 1_000_000];
const REAL_TIME_SLACK: Duration = Duration::from_secs(100);

#[derive(Clone, Debug)]
enum Step {
    Jump(u64),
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
    /// Picks an earlier request, or the terms of a new one.
    pick: usize,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let one_move = (0..3_usize, 0..20_u8, 0..1000_usize).prop_map(|(key, verb, pick)| Move {
        key,
        verb,
        pick,
    });
    let batch = (prop::collection::vec(one_move, 1..7), prop::bool::weighted(0.05));
    let picks = || prop::collection::vec(0..1000_usize, 0..4);
    let turnover = (0..3_usize, picks(), picks());
    let step = prop_oneof![
        5 => turnover.prop_map(|(key, leavers, newcomers)| Step::Turnover { key, leavers, newcomers }),
        6 => batch.prop_map(|(moves, is_late)| Step::Batch { moves, is_late }),
        1 => prop::sample::select(&JUMPS_MS[..]).prop_map(Step::Jump),
    ];
    prop::collection::vec(step, 1..40)
}

struct Table {
    server: redis::Connection,
    inbox: redis::Connection,
    keyspace: Keyspace,
    model: Model,
    now: u64,
    /// The requests made so far, by key, and the highest token seen on it.
    requests: [Vec<Op>; 3],
    tokens: [u64; 3],
    last_entry: u64,
    /// Entries above this have not been sent yet.
    last_sent: u64,
}

impl Table {
    fn new(server: &Server) -> Self {
        let keyspace = Keyspace { prefix: String::new(), spread: Spread::OnePrimary };
        let mut inbox = server.connection().unwrap();
        redis::cmd("SUBSCRIBE").arg(keyspace.inbox(0, &CLIENT)).exec(&mut inbox).unwrap();
        server.query::<()>(&["FLUSHALL"]).unwrap();
        Self {
            server: server.connection().unwrap(),
            inbox,
            keyspace,
            model: Model::default(),
            now: START_MS,
            requests: Default::default(),
            tokens: [0; 3],
            last_entry: 0,
            last_sent: 0,
        }
    }

    fn lock(&self, key: usize, kind: Kind) -> Arc<Lock> {
        self.keyspace.lock(Keyspace::LOCKS, &key.to_string(), kind)
    }

    fn fresh_id(&mut self) -> EntryId {
        self.last_entry += 1;
        EntryId { client: CLIENT, number: self.last_entry }
    }

    fn new_request(&mut self, Move { key, verb, pick }: Move) -> Op {
        let kinds = [Kind::Mutex, Kind::RwLock, Kind::Semaphore];
        let kind = kinds[if pick % 23 == 0 { (key + 1) % 3 } else { key }];
        let (weight, limit) = match kind {
            Kind::RwLock => ([1, 1, WRITE_WEIGHT][pick % 3], WRITE_WEIGHT),
            Kind::Semaphore => (1 + pick as u64 % 3, 3 + pick as u64 / 3 % 2),
            _ => (1, 1),
        };
        let seconds =
            if kind != Kind::Mutex && pick % 5 == 0 { 2 } else { LONG_LEASES_S[pick / 7 % 2] };
        let terms = Terms {
            weight,
            limit,
            lease: Duration::from_secs(seconds),
            is_fixed: pick % 11 == 0,
            label: None,
        };
        let action = Action::Acquire { terms, waits: verb > 0, reserve: 1 + pick as u16 % 4 };
        let op = Op { lock: self.lock(key, kind), entry: self.fresh_id(), action };
        self.requests[key].push(op.clone());
        op
    }

    fn op(&mut self, step: Move) -> Op {
        let Move { key, verb, pick } = step;
        let earlier =
            self.requests[key].iter().rev().take(6).cycle().nth(pick).filter(|_| verb > 6).cloned();
        let Some(mut op) = earlier else { return self.new_request(step) };
        let (Action::Acquire { terms, .. } | Action::Resume { terms, .. }) = op.action.clone()
        else {
            unreachable!("only requests are remembered")
        };
        op.action = match verb {
            7..=11 => Action::Leave(Urgency::Dropped),
            12..=14 => Action::Keep { terms, token: 0 },
            15 => Action::Keep { terms: Terms { weight: 1, ..terms }, token: 0 },
            16 => Action::Detach(terms.lease),
            17 => Action::Peek(terms),
            18 => {
                let from = Box::new(std::mem::replace(&mut op.entry, self.fresh_id()));
                op.action = Action::Resume { terms, from, token: 0 };
                self.requests[key].push(op.clone());
                op.action
            }
            _ => op.action,
        };
        op
    }

    fn eval(&mut self, script: &Script, call: &Command) -> Value {
        let command = script.with_source(call);
        let mut arguments = command.arguments();
        let source = str::from_utf8(arguments.next().unwrap()).unwrap();
        assert_eq!(source.matches("call('TIME')").count(), 1);
        let source = source.replace("call('TIME')", "call('HMGET', 'time', 's', 'us')");
        let (reply,) = redis::pipe()
            .hset_multiple("time", &[("s", self.now / 1000), ("us", self.now % 1000 * 1000)])
            .ignore()
            .add_command(arguments.fold(redis::cmd("EVAL").arg(source), redis::Cmd::arg).clone())
            .query(&mut self.server)
            .unwrap();
        to_value(reply)
    }

    fn jump(&mut self, ms: u64) {
        self.now += ms;
        let shorten_thin = "local state = redis.call('HGET', KEYS[1], 'dlock') or ''
            if state:sub(1, 2) == '1T' then redis.call('PEXPIRE', KEYS[1], redis.call('PTTL', KEYS[1]) - ARGV[1]) end";
        for key in 0..3 {
            let lock = self.lock(key, Kind::Mutex);
            redis::cmd("EVAL")
                .arg(shorten_thin)
                .arg(1)
                .arg(&*lock.key)
                .arg(ms)
                .exec(&mut self.server)
                .unwrap();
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
        let holders = self.model.live(&lock.key, self.now).filter(|it| it.role != Role::Waiting);
        let holders: Vec<_> = holders.map(|holder| holder.id).collect();
        let leave = |pick: &usize| {
            let entry = holders[pick % holders.len()];
            Op { lock: lock.clone(), entry, action: Action::Leave(Urgency::Dropped) }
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
        let not_after_ms = self.now - u64::from(is_late);
        let envelope = Envelope {
            keyspace: &self.keyspace,
            process: "1 host ",
            nonce: 7,
            not_after_ms,
            may_grant: true,
            must_write: false,
            sharded: false,
        };
        let reply = self.eval(&script::LOCK, &batch::encode(&ops, &envelope));
        let (server_ms, outcomes) = reply::decode(&ops, 7, &reply).expect("a well-formed reply");
        let needs_clock = outcomes.iter().any(|it| matches!(it, Outcome::Queued { .. }));
        prop_assert!(server_ms == self.now || server_ms == 0 && !needs_clock);

        let (mut grants, mut released) = (Vec::new(), None);
        for (op, real) in ops.iter().zip(outcomes) {
            let expected = self.model.run(op, self.now, not_after_ms);
            // A thin mutex answers all copies of a release in one call alike.
            let is_copy = matches!(op.action, Action::Leave(_))
                && released.replace(op.entry) == Some(op.entry)
                && real == Outcome::Done;
            prop_assert!(
                is_copy || agree(&real, &expected),
                "{op:?} gave {real:?}, not {expected:?}"
            );
            if let (Outcome::Granted(Grant { token, reserved, .. }), Action::Acquire { .. }) =
                (real, &op.action)
                && op.entry.number > self.last_sent
            {
                grants.push(Push { entry: op.entry, token, reserved, deadline_ms: 0 });
            }
        }
        self.last_sent = self.last_entry;
        let (real, expected) = (self.take_pushes(), std::mem::take(&mut self.model.pushes));
        self.check_tokens(&[&grants[..], &real].concat())?;
        // Keys are not run in order.
        let by_key = |mut pushes: Vec<Push>| {
            pushes.sort_by_key(|push| self.key_of(push.entry));
            pushes.iter().map(|it| (it.entry, it.deadline_ms, it.reserved)).collect::<Vec<_>>()
        };
        prop_assert_eq!(by_key(real), by_key(expected));
        (0..3).try_for_each(|key| self.compare_state(key))
    }

    fn take_pushes(&mut self) -> Vec<Push> {
        let inbox = self.keyspace.inbox(0, &CLIENT);
        redis::cmd("PUBLISH").arg(inbox).arg("end").exec(&mut self.server).unwrap();
        let next = || {
            let message = to_value(self.inbox.recv_response().unwrap());
            let pushes: Vec<_> = reply::decode_pushes(message.as_array()?[2].as_bytes()?).collect();
            Some(pushes).filter(|pushes| !pushes.is_empty())
        };
        std::iter::from_fn(next).flatten().collect()
    }

    /// The same holders, and the same waiters in the same order.
    fn compare_state(&mut self, key: usize) -> Result<(), TestCaseError> {
        let lock = self.lock(key, Kind::Mutex);
        let status = self.eval(&script::STATUS, &script::STATUS.call(1, 0).arg(&*lock.key));
        let row = |row: &Value| {
            let [id, role, ..] = row.as_array().unwrap() else { panic!("a short row") };
            let role = [("w", Role::Waiting), ("h", Role::Holding), ("d", Role::Detached)]
                .into_iter()
                .find(|(letter, _)| role.as_str() == Some(letter));
            (role.unwrap().1, EntryId::from_bytes(id.as_bytes().unwrap()).unwrap().number)
        };
        let mut real: Vec<_> = status.as_array().unwrap()[2..].iter().map(row).collect();
        let mut expected: Vec<_> =
            self.model.live(&lock.key, self.now).map(|it| (it.role, it.id.number)).collect();
        for rows in [&mut real, &mut expected] {
            rows.sort_by_key(|(role, number)| (*role != Role::Waiting).then_some(*number));
        }
        prop_assert_eq!(real, expected);
        // The key outlasts every entry. A thin one is its own deadline, on the real clock.
        let expires_in: i64 = redis::cmd("PTTL").arg(&*lock.key).query(&mut self.server).unwrap();
        let expires_at = UNIX_EPOCH.elapsed().unwrap().as_millis() as i64 + expires_in;
        let last = self.model.live(&lock.key, self.now).map(|it| it.deadline as i64).max();
        prop_assert!(expires_at < START_MS as i64 / 2 || Some(expires_at + 1) >= last);
        Ok(())
    }
}

fn agree(real: &Outcome, expected: &Outcome) -> bool {
    match (real, expected) {
        (Outcome::Granted(real), Outcome::Granted(expected)) => {
            let is_long = expected.lease_left > REAL_TIME_SLACK;
            real.lease_left.abs_diff(expected.lease_left) <= REAL_TIME_SLACK * u32::from(is_long)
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

fn to_value(value: redis::Value) -> Value {
    match value {
        redis::Value::Int(number) => Value::Int(number),
        redis::Value::BulkString(bytes) => Value::Bytes(bytes),
        redis::Value::Array(items) => Value::Array(items.into_iter().map(to_value).collect()),
        other => panic!("the scripts never return {other:?}"),
    }
}

#[test]
fn the_script_agrees_with_the_model() {
    let server = Server::start().unwrap();
    let config = Config {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let played = TestRunner::new(config).run(&steps(), |steps| {
        let mut table = Table::new(&server);
        for step in steps {
            match step {
                Step::Jump(ms) => table.jump(ms),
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
