//! Writes that only take effect while a hold stands.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock};

use super::Held;
use crate::backend::Value;
use crate::driver::Call;
use crate::error::{Cause, Loss, LossReason, Reason};
use crate::limits::{self, check};
use crate::protocol::keys::slot_of;
use crate::protocol::script::{self, Script};
use crate::{Error, Result};

static COMMAND: LazyLock<Arc<Script>> =
    LazyLock::new(|| script::fenced("return redis.call(unpack(ARGV))"));

/// A command or a Lua script for [`Held::fenced`].
#[derive(Clone, Debug)]
#[must_use = "a write does nothing until it is given to `fenced`"]
pub struct Write {
    /// `None` for a command, whose name and keys are among its arguments.
    script: Option<Arc<Script>>,
    keys: Vec<String>,
    arguments: Vec<Vec<u8>>,
}

impl Write {
    /// A command. Add its keys and arguments in the order in which it takes them.
    pub fn command(name: &str) -> Self {
        Self { script: None, keys: Vec::new(), arguments: vec![name.into()] }
    }

    /// A script, which finds its keys in `KEYS` and its arguments in `ARGV`. Pass data that way,
    /// and never as part of `source`.
    pub fn script(source: &str) -> Self {
        Self { script: Some(script::fenced(source)), keys: Vec::new(), arguments: Vec::new() }
    }

    /// Adds a key. The client's prefix is not added to it.
    pub fn key(mut self, key: impl AsRef<str>) -> Self {
        self.keys.push(key.as_ref().into());
        if self.script.is_none() { self.arg(key.as_ref()) } else { self }
    }

    /// Adds an argument, as text.
    pub fn arg(self, argument: impl ToString) -> Self {
        self.bytes(argument.to_string())
    }

    /// Adds an argument, as bytes.
    pub fn bytes(mut self, argument: impl Into<Vec<u8>>) -> Self {
        self.arguments.push(argument.into());
        self
    }
}

impl Held {
    /// Runs `write` on the lock's own server, if and only if the hold still stands there. The check
    /// and the write are one atomic step, so a holder that was paused past its lease gets
    /// [`Error::Lost`] and changes nothing.
    ///
    /// In Cluster its keys must be in the lock's slot: give the lock's name and the keys the same
    /// hash tag, as in `{item:42}` and `{item:42}:stock`. A quorum has no fenced writes.
    ///
    /// ```
    /// # use dlock_core as dlock;
    /// # async fn example(guard: dlock::Guard) -> dlock::Result<()> {
    /// use dlock::Write;
    /// let left = guard.fenced(Write::command("DECRBY").key("stock:42").arg(1)).await?;
    /// println!("{:?} left", left.as_int());
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// If it is dropped, or fails with [`Error::Unreachable`] or [`Error::Unconfirmed`], the write
    /// may or may not have run. It never runs twice, and never after the hold has ended or has
    /// been downgraded.
    pub async fn fenced(&self, write: Write) -> Result<Value> {
        let first = self.parts.first().ok_or(Error::ShutDown)?;
        self.check_write(&write)?;
        // A writer's write is held up, the writer downgrades, and B reads. It must not land now.
        let weights = || self.parts.iter().map(|part| part.claim.weight.load(SeqCst));
        let weighed: Vec<_> = weights().collect();
        let _turn = first.claim.write_turn.lock().await;
        for _ in 0..2 {
            if let Some(value) = self.write_if_held(&write, &weighed).await? {
                return Ok(value);
            } else if !weights().eq(weighed.iter().copied()) {
                return Err(Error::Lost(Loss::new(self.name(), LossReason::Released, None)));
            }
            // This claims the hold back from a server that has lost data, or else ends it.
            self.renew().await?;
        }
        Err(Error::unreachable(Reason::NotReady, "the server has yet to take the hold back"))
    }

    /// `None` if the server does not have the hold.
    async fn write_if_held(&self, write: &Write, weights: &[u64]) -> Result<Option<Value>> {
        let first = &self.parts[0];
        self.parts.iter().for_each(|part| _ = part.claim.writes_in_doubt.fetch_add(1, SeqCst));
        self.check()?;

        let script = write.script.clone().unwrap_or_else(|| COMMAND.clone());
        let driver = first.client.driver();
        let mut command = script.call(self.parts.len() + write.keys.len(), 0);
        self.parts.iter().for_each(|part| command.push(part.claim.lock.key.as_bytes()));
        write.keys.iter().for_each(|key| command.push(key));
        let number = driver.update(|machine, _| machine.fresh_id()).number;
        command = command.number(self.parts.len() as u64).number(number);
        for (part, weight) in self.parts.iter().zip(weights) {
            command.push([&part.hold.entry.to_bytes(), weight.to_string().as_bytes()].concat());
        }
        write.arguments.iter().for_each(|argument| command.push(argument));
        let call = Call {
            script: Some(script),
            slot: first.claim.lock.slot,
            writes: true,
            ..Call::read(command)
        };

        let reply = driver.run_call(&call, false).await;
        if !reply.as_ref().is_err_and(Error::is_transient) {
            self.parts.iter().for_each(|part| _ = part.claim.writes_in_doubt.fetch_sub(1, SeqCst));
        }
        match reply?.as_array() {
            Some([Value::Int(2), Value::Bytes(cause)]) => {
                Err(Error::Refused(Cause::new(Reason::Script, String::from_utf8_lossy(cause))))
            }
            Some([Value::Int(1), value @ ..]) => {
                Ok(Some(value.first().cloned().unwrap_or(Value::Nil)))
            }
            Some([Value::Int(0)]) => Ok(None),
            _ => Err(Error::unexpected_reply("a fenced write")),
        }
    }

    fn check_write(&self, write: &Write) -> Result<()> {
        let (client, lock) = (&self.parts[0].client, &self.parts[0].claim.lock);
        client.refuse_on_quorum("a fenced write")?;
        let size = write.keys.len() + write.arguments.len();
        check("the number of keys and arguments of a write", size, limits::WRITE_ARGUMENTS)?;
        if self.parts.iter().any(|part| !part.client.is(client)) {
            return Err(Error::bad_input("a fenced write needs all its locks to be of one client"));
        }
        let locks = self.parts.iter().map(|part| &*part.claim.lock.key);
        let mut keys = locks.chain(write.keys.iter().map(String::as_str));
        match keys.find(|key| client.keyspace().is_sharded && slot_of(key) != lock.slot) {
            Some(key) => Err(Error::bad_input(format!(
                "{key:?} is not in the Cluster slot of the lock {:?}: give both the same {{hash tag}}",
                lock.name()
            ))),
            None => Ok(()),
        }
    }
}
