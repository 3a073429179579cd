//! Turns operations into one call of the lock script. `lua/lock.lua` gives the layout.

use std::time::Duration;

use super::codes::{OpCode, Shortcut};
use super::keys::Keyspace;
use super::{Action, HoldSpec, Kind, Op, expiry, script};
use crate::backend::{Command, write_decimal};

/// The most operations in one call, which bounds how long it occupies the server.
pub(crate) const MAX_OPS: usize = 1000;

/// An operation can add a key and four arguments, and some servers take 3,999 in a command.
const MAX_UNLIKE_OPS: usize = 790;

/// How many of these operations can share a call.
pub(crate) fn most_ops<'a>(ops: impl Iterator<Item = &'a Op>) -> usize {
    let mut specs = ops.filter_map(|op| match &op.action {
        Action::Acquire { spec, .. } | Action::Keep { spec, .. } => {
            Some(Some((op.lock.kind, spec)))
        }
        Action::Leave(_) if op.lock.hint_channel.is_none() => None,
        _ => Some(None),
    });
    let first = specs.next();
    if specs.all(|spec| spec.is_some() && Some(spec) == first) { MAX_OPS } else { MAX_UNLIKE_OPS }
}

const OP_BYTES: usize = 40;
const FIRST_OP_ARGUMENT: usize = 3;

/// What a call needs besides its operations.
pub(crate) struct Envelope<'a> {
    pub(crate) keyspace: &'a Keyspace,
    /// `"pid host "`, to which a hold's label is added.
    pub(crate) process: &'a str,
    pub(crate) nonce: u64,
    pub(crate) not_after_ms: u64,
    /// False leaves out the mark, so that no waiter is granted and the call has one key even while
    /// its slot moves.
    pub(crate) may_grant: bool,
    /// Makes the call write even if it changes nothing, for the `WAIT` that follows.
    pub(crate) must_write: bool,
    pub(crate) sharded: bool,
    /// Leaves the keys with no TTL, and so never thin.
    pub(crate) has_no_ttl: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Argument<'a> {
    HoldSpec(Kind, &'a HoldSpec),
    Bytes(&'a [u8]),
    Id([u8; 24]),
    Number(u64),
}

/// The script's `ARGV` from the third on.
#[derive(Default)]
struct Arguments<'a> {
    list: Vec<Argument<'a>>,
    length: usize,
    /// What the latest operation added, and the index of its first argument.
    latest: Option<([Option<Argument<'a>>; 2], u16)>,
}

impl<'a> Arguments<'a> {
    /// Returns the index of the first. Neighbours on the same spec, the usual case, share them.
    fn add(&mut self, first: Argument<'a>, second: Option<Argument<'a>>) -> u16 {
        let added = [Some(first), second];
        if let Some((_, index)) = self.latest.filter(|(latest, _)| *latest == added) {
            return index;
        }
        let index = (FIRST_OP_ARGUMENT + self.length) as u16;
        for argument in added.into_iter().flatten() {
            self.length += if matches!(argument, Argument::HoldSpec(..)) { 3 } else { 1 };
            self.list.push(argument);
        }
        self.latest = Some((added, index));
        index
    }
}

/// Encodes operations of one slot, with those of one key next to each other.
pub(crate) fn encode<'a>(ops: &[&'a Op], envelope: &Envelope<'_>) -> Command {
    let groups = || ops.chunk_by(|a, b| a.lock.digest == b.lock.digest && a.lock.key == b.lock.key);
    let (locks, key_bytes) =
        groups().fold((0, 0), |(locks, bytes), group| (locks + 1, bytes + group[0].lock.key.len()));
    let slot = ops[0].lock.slot;
    // Another library's key draws no token, and the mark of a prefix with a hash tag is not in its slot.
    let needs_mark = |op: &&Op| {
        !op.lock.kind.is_foreign()
            && (envelope.may_grant || matches!(op.action, Action::Install { .. }))
    };
    let has_mark = ops.iter().any(needs_mark);
    // Such a call only asks where its slot went. If the node has the slot after all, it is turned away.
    let must_not_admit = !envelope.may_grant && ops.iter().any(|op| op.action.admits());
    let not_after_ms = if must_not_admit { 0 } else { envelope.not_after_ms };

    let size = key_bytes + ops.len() * OP_BYTES + 128;
    let mut command = script::LOCK.call(locks + usize::from(has_mark), size);
    groups().for_each(|group| command.push(group[0].lock.key.as_bytes()));
    if has_mark {
        command.push_with(|out| envelope.keyspace.write_mark(slot, out));
    }

    let mut arguments = Arguments::<'a>::default();
    command.push_with(|out| {
        let reserve = |op: &&Op| match op.action {
            Action::Acquire { reserve, .. } => reserve,
            _ => 1,
        };
        out.extend((envelope.nonce as f64).to_le_bytes());
        out.extend((not_after_ms as f64).to_le_bytes());
        out.extend((ops.len() as u16).to_le_bytes());
        out.extend((if has_mark { locks as u16 + 1 } else { 0 }).to_le_bytes());
        out.extend(ops.iter().map(reserve).max().unwrap_or(1).to_le_bytes());
        out.extend([
            u8::from(envelope.must_write),
            u8::from(envelope.sharded),
            u8::from(envelope.has_no_ttl),
        ]);
        let mut last = 0;
        for group in groups() {
            last += group.len() as u16;
            let shortcut = match shortcut(group) {
                Shortcut::Overwrite | Shortcut::Renew if envelope.has_no_ttl => Shortcut::None,
                shortcut => shortcut,
            };
            group.iter().for_each(|op| write_op(op, shortcut, last, &mut arguments, out));
        }
    });
    command.push_with(|out| envelope.keyspace.write_inbox_start(slot, out));
    for argument in arguments.list {
        match argument {
            Argument::HoldSpec(kind, spec) => push_spec(&mut command, envelope.process, kind, spec),
            Argument::Bytes(bytes) => command.push(bytes),
            Argument::Id(id) => command.push(id),
            Argument::Number(number) => command.push_with(|out| write_decimal(out, number)),
        }
    }
    command
}

/// Which path of `lua/thin.lua` a key's operations may take.
fn shortcut(group: &[&Op]) -> Shortcut {
    let [earlier @ .., last] = group else { return Shortcut::None };
    // An attempt is preceded by a copy of the release before it.
    let is_one_release = || {
        earlier
            .iter()
            .all(|op| matches!(op.action, Action::Leave(_)) && op.entry == earlier[0].entry)
    };
    match (last.lock.kind, earlier, &last.action) {
        (Kind::Plain, ..) => Shortcut::PlainKey,
        (_, _, Action::Acquire { spec, .. }) if spec.limit > 1 => Shortcut::None,
        (Kind::Mutex, [], Action::Acquire { .. }) => Shortcut::Take,
        (Kind::Mutex, _, Action::Acquire { .. }) if is_one_release() => Shortcut::Swap,
        (Kind::Mutex, [], Action::Install { .. }) => Shortcut::Overwrite,
        (Kind::Mutex, [], Action::Leave(_)) => Shortcut::Free,
        (Kind::Mutex | Kind::Redisson, [], Action::Keep { spec, replaces_token: false, .. })
            if !spec.is_fixed =>
        {
            Shortcut::Renew
        }
        _ => Shortcut::None,
    }
}

fn write_op<'a>(
    op: &'a Op,
    shortcut: Shortcut,
    group_last: u16,
    arguments: &mut Arguments<'a>,
    out: &mut Vec<u8>,
) {
    let kind = op.lock.kind;
    let on = |spec| Some(Argument::HoldSpec(kind, spec));
    let hints = op.lock.hint_channel.as_deref().map(|it| Argument::Bytes(it.as_bytes()));
    let (code, first, second, reserve, amount) = match &op.action {
        Action::Acquire { spec, waits, reserve } => (
            if *waits && hints.is_none() { OpCode::Wait } else { OpCode::Try },
            on(spec),
            None,
            *reserve,
            0,
        ),
        Action::Resume { spec, from, token } => {
            (OpCode::Resume, on(spec), Some(Argument::Id(from.to_bytes())), 0, *token)
        }
        Action::Install { spec, token, reserve } => {
            (OpCode::Install, on(spec), None, *reserve, *token)
        }
        Action::TakeForeign { spec, token, courtesy_ms, .. } => {
            (OpCode::TakeForeign, on(spec), hints, *courtesy_ms, *token)
        }
        Action::Keep { spec, token, replaces_token, .. } => {
            (OpCode::Keep, on(spec), None, 0, if *replaces_token { *token } else { 0 })
        }
        Action::Revoke(channel) => {
            (OpCode::Revoke, Some(Argument::Bytes(channel.as_bytes())), None, 0, 0)
        }
        Action::Record(run) => {
            let result = Some(Argument::Bytes(&run.result));
            (OpCode::RecordRun, on(&run.spec), result, run.keeps_hold.into(), run.token)
        }
        Action::SetLimit(limit) => {
            (OpCode::SetLimit, None, None, limit.is_some().into(), limit.unwrap_or(0).into())
        }
        Action::Reclaim { spec, token, held_for } => (
            OpCode::Reclaim,
            on(spec),
            Some(Argument::Number(held_for.as_millis() as u64)),
            0,
            *token,
        ),
        Action::Leave(_) => (OpCode::Leave, hints, None, 0, 0),
        Action::Detach(duration) => {
            let drops_ttl = expiry::reason(op, false).is_some();
            (OpCode::Detach, None, None, drops_ttl.into(), millis(*duration))
        }
        Action::Peek(spec) => (OpCode::Peek, on(spec), None, 0, 0),
        Action::Evict(field) => {
            (OpCode::Evict, hints, Some(Argument::Bytes(field.as_bytes())), 0, 0)
        }
    };
    out.extend([code as u8, shortcut as u8]);
    out.extend(op.entry.to_bytes());
    out.extend(first.map_or(0, |first| arguments.add(first, second)).to_le_bytes());
    out.extend(group_last.to_le_bytes());
    out.extend(u16::to_le_bytes(reserve));
    out.extend((amount as f64).to_le_bytes());
}

fn push_spec(command: &mut Command, process: &str, kind: Kind, spec: &HoldSpec) {
    command.push_with(|out| write_decimal(out, millis(spec.lease)));
    command.push_with(|out| {
        out.extend_from_slice(process.as_bytes());
        out.extend_from_slice(spec.label.as_deref().unwrap_or_default().as_bytes());
    });
    command.push_with(|out| {
        out.extend(kind.form());
        let unit = if kind == Kind::Mutex { spec.limit as f64 } else { 1.0 };
        out.extend((spec.weight as f64 / unit).to_le_bytes());
        out.extend((spec.limit as f64 / unit).to_le_bytes());
        out.push(spec.is_fixed.into());
    });
}

/// Rounds up, so that the server never holds for less than the holder believes.
pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000) as u64
}

#[cfg(test)]
mod tests {
    use dlock_testkit::Server;

    use super::*;
    use crate::protocol::keys::Deployment;
    use crate::protocol::test_server::TestServer;
    use crate::protocol::{EntryId, Outcome, reply};

    #[test]
    fn a_call_that_may_not_grant_turns_an_acquire_away() {
        const NO_KEY: i64 = -2;
        let process = Server::start().unwrap();
        let keyspace = Keyspace::new("dlock:", Deployment::Plain);
        let lease = Duration::from_secs(30);
        let spec = HoldSpec { weight: 1, limit: 1, lease, is_fixed: false, label: None };
        for kind in [Kind::Mutex, Kind::Semaphore] {
            for may_grant in [true, false] {
                let mut server = TestServer::new(&process, &[]);
                let op = Op {
                    lock: keyspace.lock(Keyspace::LOCKS, "stock", kind),
                    entry: EntryId { client: *b"0123456789abcdef", number: 1 },
                    action: Action::Acquire { spec: spec.clone(), waits: false, reserve: 1 },
                };
                let envelope = Envelope {
                    keyspace: &keyspace,
                    process: "42 host ",
                    nonce: 1,
                    not_after_ms: server.now_ms,
                    may_grant,
                    must_write: false,
                    sharded: false,
                    has_no_ttl: false,
                };
                let answer = server.eval(&script::LOCK.with_source(&encode(&[&op], &envelope)));
                let (_, outcomes) = reply::decode(&[&op], 1, &answer).expect("a well-formed reply");
                let is_turned_away =
                    matches!(&outcomes[..], [Outcome::Failed(it)] if !it.may_have_run);
                assert_eq!(is_turned_away, !may_grant, "{kind:?}: {outcomes:?}");
                let is_held = server.time_to_live("dlock:lock:stock") != NO_KEY;
                assert_eq!(is_held, may_grant, "{kind:?}");
            }
        }
    }
}
