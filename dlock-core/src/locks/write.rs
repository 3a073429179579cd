//! Writes that only take effect while a hold stands.

use std::sync::atomic::Ordering::SeqCst;

use super::held::Part;
use super::{Guard, Held};
use crate::backend::Value;
use crate::driver::Call;
use crate::error::{Loss, LossReason, Reason};
use crate::limits::{self, check};
use crate::protocol::fence::{self, Body, Fence, Purpose, Ran};
use crate::protocol::keys::slot_of;
use crate::protocol::{Failure, Lock, script};
use crate::{Client, Error, Result};

/// A command or a Lua script for [`Held::fenced`], [`Guard::commit`] and
/// [`Acquire::reading`](crate::Acquire::reading).
#[derive(Clone, Debug)]
#[must_use = "a write does nothing until it is given to `fenced`"]
pub struct Write(pub(super) Body);

impl Write {
    /// A command. Add its keys and arguments in the order in which it takes them.
    pub fn command(name: &str) -> Self {
        Self(Body { arguments: vec![name.into()], ..Body::default() })
    }

    /// A script, which finds its keys in `KEYS` and its arguments in `ARGV`. Pass data that way,
    /// and never as part of `source`.
    pub fn script(source: &str) -> Self {
        Self(Body { script: Some(script::fenced(source)), ..Body::default() })
    }

    /// Adds a key. The client's prefix is not added to it.
    pub fn key(mut self, key: impl AsRef<str>) -> Self {
        self.0.keys.push(key.as_ref().into());
        if self.0.script.is_none() { self.arg(key.as_ref()) } else { self }
    }

    /// Adds an argument, as text.
    pub fn arg(self, argument: impl ToString) -> Self {
        self.bytes(argument.to_string())
    }

    /// Adds an argument, as bytes.
    pub fn bytes(mut self, argument: impl Into<Vec<u8>>) -> Self {
        self.0.arguments.push(argument.into());
        self
    }
}

/// Whether `body` can run under these locks, of which there is at least one.
pub(super) fn check_body(body: &Body, locks: &[(&Client, &Lock)]) -> Result<()> {
    let (client, first) = locks[0];
    client.refuse_on_quorum("a fenced write")?;
    let size = body.keys.len() + body.arguments.len();
    check("the number of keys and arguments of a write", size, limits::WRITE_ARGUMENTS)?;
    if locks.iter().any(|(other, _)| !other.is(client)) {
        return Err(Error::bad_input("a fenced write needs all its locks to be of one client"));
    }
    let mut keys =
        locks.iter().map(|(_, lock)| &*lock.key).chain(body.keys.iter().map(String::as_str));
    match keys.find(|key| client.keyspace().is_sharded && slot_of(key) != first.slot) {
        Some(key) => Err(Error::bad_input(format!(
            "{key:?} is not in the Cluster slot of the lock {:?}: give both the same {{hash tag}}",
            first.name()
        ))),
        None => Ok(()),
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
    /// may or may not have run. It never runs twice, and never under a later holder that this one
    /// excludes, nor after a downgrade.
    pub async fn fenced(&self, write: Write) -> Result<Value> {
        self.check_write(&write.0)?;
        self.run_fenced(&write.0).await
    }

    pub(super) async fn run_fenced(&self, body: &Body) -> Result<Value> {
        // A writer's write is held up, the writer downgrades, and B reads. It must not land now.
        let holds = || {
            self.parts.iter().map(|Part { claim, hold, .. }| Fence {
                lock: &claim.lock,
                entry: hold.entry,
                weight: claim.weight.load(SeqCst),
                token: Some(hold.token),
            })
        };
        let (asked, Part { client, claim, .. }): (Vec<_>, _) = (holds().collect(), &self.parts[0]);
        let _turn = claim.turn_to_write().await;
        for _ in 0..2 {
            let writing = async {
                let number = client.driver().update(|machine, _| machine.fresh_id()).number;
                let call = Call::from(body.call(&asked, Purpose::Write(number)));
                client.driver().run_call(&call, false).await
            };
            if let Some(ran) = self.in_doubt_during(writing).await? {
                return ran.result;
            } else if !holds().eq(asked.iter().copied()) {
                return Err(Error::Lost(Loss::new(self.name(), LossReason::Released, None)));
            }
            // This claims the hold back from a server that has lost data, or else ends it.
            self.renew().await?;
        }
        Err(Error::unreachable(Reason::NotReady, "the server has yet to take the hold back"))
    }

    /// Until a write is known to have run or not, the hold is handed to no other task.
    async fn in_doubt_during(
        &self,
        write: impl Future<Output = Result<Value>>,
    ) -> Result<Option<Ran>> {
        self.parts.iter().for_each(|part| _ = part.claim.writes_in_doubt.fetch_add(1, SeqCst));
        self.check()?;
        let ran = write.await.and_then(fence::decode);
        if !ran.as_ref().is_err_and(Error::is_transient) {
            self.parts.iter().for_each(|part| _ = part.claim.writes_in_doubt.fetch_sub(1, SeqCst));
        }
        ran
    }

    fn check_write(&self, body: &Body) -> Result<()> {
        check_body(
            body,
            &self.parts.iter().map(|it| (&it.client, &*it.claim.lock)).collect::<Vec<_>>(),
        )
    }
}

impl Guard {
    /// A [fenced](Held::fenced) write and the release, as one. It returns once the next taker can have
    /// the lock. If a task of this client is next and has asked for a
    /// [read](crate::Acquire::reading), the two share a round trip.
    ///
    /// Its result is the write's. The lock is released whatever that is, unless the write is
    /// [`Error::BadInput`], from which the guard can be [taken back](Error::take_guard).
    ///
    /// ```
    /// # use dlock_core as dlock;
    /// # async fn example(guard: dlock::Guard) -> dlock::Result<()> {
    /// guard.commit(dlock::Write::command("SET").key("stock:42").arg(99)).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// As for [`Held::fenced`]. The release is finished in the background.
    pub async fn commit(mut self, write: Write) -> Result<Value> {
        if let Err(error) = self.check_write(&write.0) {
            return Err(error.keeping(self));
        }
        let mut ran = Ok(None);
        if let ([part], None) = (&mut self.held.parts[..], &self.owner) {
            let watched = Held { parts: [part.clone()].into() };
            let _turn = watched.parts[0].claim.turn_to_write().await;
            ran = watched.in_doubt_during(send_commit(part, &write.0)).await;
        }
        if let Ok(Some(Ran { has_released: true, .. })) = ran {
            let Part { client, claim, .. } = &self.held.parts[0];
            client.driver().update(|machine, now| machine.handle_committed(now, claim));
        }
        let result = match ran {
            Ok(None) => self.run_fenced(&write.0).await,
            Ok(Some(ran)) => ran.result,
            Err(error) => Err(error),
        };
        // The write's outcome is what matters, and a release that fails goes on in the background.
        let _ = self.release().await;
        result
    }
}

async fn send_commit(Part { client, claim, .. }: &mut Part, body: &Body) -> Result<Value> {
    let driver = client.driver();
    let sent = driver.update(|machine, now| machine.handle_commit(now, claim, body));
    let (call, reply) = sent.ok_or_else(|| claim.lost())?;
    match reply.await.unwrap_or(Err(Failure::unknown(Error::ShutDown))) {
        Err(Failure { error, may_have_run: false }) if error.is_transient() => {
            driver.run_call(&call.into(), false).await
        }
        reply => reply.map_err(|failure| failure.error),
    }
}
