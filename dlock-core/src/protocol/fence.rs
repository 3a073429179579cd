//! The user's commands and scripts, which run only while a hold stands. `lua/fence.lua` gives the layout.

use std::sync::{Arc, LazyLock};

use super::script::{self, Script};
use super::{EntryId, Lock};
use crate::backend::{Command, Value};
use crate::error::{Cause, Reason};
use crate::{Error, Result};

static COMMAND: LazyLock<Arc<Script>> =
    LazyLock::new(|| script::fenced("return redis.call(unpack(ARGV))"));

#[derive(Clone, Debug, Default)]
pub(crate) struct Body {
    /// `None` for a command, whose name and keys are among its arguments.
    pub(crate) script: Option<Arc<Script>>,
    pub(crate) keys: Vec<String>,
    pub(crate) arguments: Vec<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Purpose {
    /// The write with this number.
    Write(u64),
    /// The same, after which a hold that nobody waits behind is released.
    LastWrite(u64),
    /// A read that follows its acquire.
    FirstRead,
    /// A read for the next task of a turn, which runs only if the write with this number has.
    ReadAfter(u64),
}

#[derive(Clone, Debug)]
pub(crate) struct FencedCall {
    pub(crate) command: Command,
    pub(crate) script: Arc<Script>,
    pub(crate) slot: u16,
    pub(crate) purpose: Purpose,
}

/// A hold that must stand for a body to run.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Fence<'a> {
    pub(crate) lock: &'a Lock,
    pub(crate) entry: EntryId,
    /// The least that it must still weigh.
    pub(crate) weight: u64,
    /// `None` for a read that goes ahead of its hold.
    pub(crate) token: Option<u64>,
}

/// What came of a body that ran.
pub(crate) struct Ran {
    pub(crate) result: Result<Value>,
    pub(crate) has_released: bool,
}

impl Body {
    /// There is at least one hold.
    pub(crate) fn call(&self, holds: &[Fence<'_>], purpose: Purpose) -> FencedCall {
        let script = self.script.clone().unwrap_or_else(|| COMMAND.clone());
        let mut command = script.call(holds.len() + self.keys.len(), 0);
        holds.iter().for_each(|hold| command.push(hold.lock.key.as_bytes()));
        self.keys.iter().for_each(|key| command.push(key));
        let (verb, number) = match purpose {
            Purpose::Write(number) => ("write", number),
            Purpose::LastWrite(number) => ("release", number),
            Purpose::FirstRead => ("read", 0),
            Purpose::ReadAfter(number) => ("read", number),
        };
        command = command.arg(verb).number(holds.len() as u64).number(number);
        for Fence { entry, weight, token, .. } in holds {
            let numbers = token.map_or(weight.to_string(), |token| format!("{weight} {token}"));
            command.push([&entry.to_bytes(), numbers.as_bytes()].concat());
        }
        self.arguments.iter().for_each(|argument| command.push(argument));
        FencedCall { command, script, slot: holds[0].lock.slot, purpose }
    }
}

/// Whether the server has turned the body away, since it does not have the hold.
pub(crate) fn has_not_run(reply: &Value) -> bool {
    matches!(reply.as_array(), Some([Value::Int(0)]))
}

/// `None` if the body did not run, since the server does not have the hold.
pub(crate) fn decode(reply: Value) -> Result<Option<Ran>> {
    let (result, released) = match reply.as_array() {
        _ if has_not_run(&reply) => return Ok(None),
        Some([Value::Int(1), Value::Int(released), value @ ..]) => {
            (Ok(value.first().cloned().unwrap_or(Value::Nil)), released)
        }
        Some([Value::Int(2), Value::Int(released), Value::Bytes(text)]) => (
            Err(Error::Refused(Cause::new(Reason::Script, String::from_utf8_lossy(text)))),
            released,
        ),
        // A proxy has sent it twice, and the other copy came first.
        Some([Value::Int(3)]) => {
            let cause = "the write has run, and its reply was lost";
            return Err(Error::unreachable(Reason::NoAnswer, cause));
        }
        _ => return Err(Error::unexpected_reply("a fenced write")),
    };
    Ok(Some(Ran { result, has_released: *released == 1 }))
}
