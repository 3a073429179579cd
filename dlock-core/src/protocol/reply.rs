//! Reads what the lock script packs: its reply, and its messages to waiters. `lua/batch.lua` and
//! `lua/report.lua` give the layouts.

use std::time::Duration;

use super::codes::Report;
use super::{Action, EntryId, Failure, Grant, HoldSpec, Op, Outcome, Push};
use crate::Error;
use crate::backend::Value;
use crate::error::{Cause, Reason};

/// The server's time in ms (0 if it had no need of it) and each operation's outcome. `None` if this
/// is not the call's reply.
pub(crate) fn decode(ops: &[&Op], nonce: u64, reply: &Value) -> Option<(u64, Vec<Outcome>)> {
    let mut reply = Reader(reply.as_bytes()?);
    let [echo, now, token, reserved] = reply.numbers()?;
    if echo != nonce {
        return None;
    }
    let granted = |spec: &HoldSpec, token, reserved| {
        Outcome::Granted(Grant { token, reserved, lease_left: spec.lease, limit: None })
    };
    let plain_success = |op: &&Op| match &op.action {
        Action::Acquire { spec, reserve, .. } => {
            granted(spec, token, reserved.min((*reserve).into()))
        }
        Action::Keep { spec, token, .. }
        | Action::Install { spec, token, .. }
        | Action::TakeForeign { spec, token, .. } => granted(spec, *token, 1),
        _ => Outcome::Done,
    };
    let mut outcomes: Vec<_> = ops.iter().map(plain_success).collect();

    while !reply.0.is_empty() {
        let (index, [code]) = (reply.length()?.checked_sub(1)?, reply.bytes()?);
        let ([time, second, third], text) = (reply.numbers()?, reply.text()?);
        let (lock, until) =
            (&ops.get(index)?.lock, Duration::from_millis(time.saturating_sub(now)));
        outcomes[index] = match Report::ALL.get(usize::from(code))? {
            Report::Granted => {
                let is_resume = matches!(ops[index].action, Action::Resume { .. });
                let limit = Reader(text).numbers().filter(|_| is_resume).map(|[limit]| limit);
                Outcome::Granted(Grant { lease_left: until, token: second, reserved: third, limit })
            }
            Report::Queued => Outcome::Queued { retry_in: until, waiters: second as u32 },
            Report::Busy => Outcome::Busy { retry_in: until, used: second },
            Report::Room => Outcome::Room(second),
            Report::OverLimit => {
                let text = format!(
                    "{:?} has a stored limit of {second}, and more permits were asked for",
                    lock.name()
                );
                Outcome::Failed(Failure::not_run(Error::bad_input(Cause::new(Reason::Limit, text))))
            }
            Report::Gone => Outcome::Gone,
            Report::Late => Outcome::Failed(Failure::not_run(Error::unreachable(
                Reason::NoAnswer,
                "the request reached the server too late",
            ))),
            Report::WrongKind => Outcome::Failed(Failure::not_run(lock.in_use_as(text))),
            Report::Failed => {
                let error = crate::backend::server_error(&String::from_utf8_lossy(text));
                let error = error.map_cause(|cause| format!("key {:?}: {cause}", lock.key));
                Outcome::Failed(Failure::unknown(error))
            }
        };
    }
    Some((now, outcomes))
}

/// Reads a message by which the script hands locks to waiters. Any other message has none.
pub(crate) fn decode_pushes(payload: &[u8]) -> impl Iterator<Item = Push> {
    let mut payload = Reader(payload);
    std::iter::from_fn(move || {
        let entry = EntryId::from_bytes(&payload.bytes::<24>()?)?;
        let [token, reserved, deadline_ms] = payload.numbers()?;
        Some(Push { entry, token, reserved, deadline_ms })
    })
}

/// What is left of a string that Lua has packed.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn length(&mut self) -> Option<usize> {
        Some(u16::from_le_bytes(self.bytes()?).into())
    }

    fn text(&mut self) -> Option<&'a [u8]> {
        let length = self.length()?;
        self.0.split_off(..length)
    }

    /// The script only sends whole numbers that a double holds exactly.
    fn numbers<const N: usize>(&mut self) -> Option<[u64; N]> {
        let mut numbers = [0; N];
        for number in &mut numbers {
            let read = f64::from_le_bytes(self.bytes()?);
            *number = (0.0..=(1_u64 << 53) as f64).contains(&read).then_some(read as u64)?;
        }
        Some(numbers)
    }
}

#[cfg(test)]
mod tests {
    use super::super::Kind;
    use super::super::keys::{Deployment, Keyspace};
    use super::*;

    #[test]
    fn a_reply_that_is_cut_or_foreign_is_rejected_and_none_panics() {
        let keyspace = Keyspace::new("", Deployment::Plain);
        let lock = keyspace.lock(Keyspace::LOCKS, "stock", Kind::Mutex);
        let op = Op {
            lock,
            entry: EntryId { client: [0; 16], number: 1 },
            action: Action::Detach(Duration::ZERO),
        };
        let read = |reply: &[u8], nonce| decode(&[&op], nonce, &Value::Bytes(reply.into()));
        let header = [7.0, 1000.0, 0.0, 0.0].map(f64::to_le_bytes).concat();
        let reply = [&header[..], &[1, 0, Report::Gone as u8], &[0; 26]].concat();

        assert_eq!(read(&reply, 7), Some((1000, vec![Outcome::Gone])));
        assert_eq!(read(&reply, 8), None);
        for length in (0..reply.len()).filter(|length| *length != header.len()) {
            assert_eq!(read(&reply[..length], 7), None);
        }
        for (at, byte) in (0..reply.len()).flat_map(|at| (0..=u8::MAX).map(move |byte| (at, byte)))
        {
            let garbled = [&reply[..at], &[byte], &reply[at + 1..]].concat();
            assert!(read(&garbled, 7).is_none_or(|(_, outcomes)| outcomes.len() == 1));
        }
    }
}
