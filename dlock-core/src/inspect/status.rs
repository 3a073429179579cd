//! Who holds a lock and who waits for it, and taking it from them.

use std::time::Duration;

use futures::StreamExt;
use futures::future::try_join_all;
use futures::stream::FuturesUnordered;

use crate::backend::Value;
use crate::driver::Call;
use crate::locks::Handle;
use crate::protocol::{Action, EntryId, Failure, Op, Outcome, Release, WRITE_WEIGHT, script};
use crate::{Client, Error, Kind, Result};

/// A name's state at one moment.
///
/// ```
/// # use dlock_core as dlock;
/// # async fn example(stock: dlock::Mutex) -> dlock::Result<()> {
/// for holder in stock.status().await?.holders {
///     println!("{} has had it for {:?}", holder.host, holder.age);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Status {
    /// The name.
    pub name: String,
    /// What it is used as; `None` if it is not in use.
    pub kind: Option<Kind>,
    /// Its holders, the oldest first.
    pub holders: Vec<Participant>,
    /// Its waiters, in order. Tasks that take turns at a plain mutex appear as one. A quorum keeps
    /// no waiters, and neither does a latch or another library.
    pub waiters: Vec<Participant>,
    /// A latch's count.
    pub count: Option<u32>,
}

impl Status {
    /// Whether anyone holds it.
    pub fn is_locked(&self) -> bool {
        !self.holders.is_empty()
    }
}

/// A holder or a waiter.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Participant {
    /// Its host name; `java` for a Redisson client, and `other` for another library's plain lock.
    pub host: String,
    /// Its process id, if it is a dlock client.
    pub pid: Option<u32>,
    /// Its label. For Java, Redisson's `client id:thread id`; for a plain lock, the key's value.
    pub label: String,
    /// What it has, or asks for.
    pub access: Access,
    /// How long it has held or waited, by the server's clock. Zero for other libraries.
    pub age: Duration,
    /// How long until the server forgets it, if it is not heard from.
    pub lease_left: Duration,
    /// A holder's fencing token. Where tasks take turns, that of the first in the turn.
    pub token: Option<u64>,
    /// Whether the hold was [detached](crate::Guard::detach), as a ticket or a finished `once`.
    pub is_detached: bool,
    pub(crate) id: Vec<u8>,
}

/// How much of a lock a participant has, or asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// A mutex, or a read-write lock for writing.
    Exclusive,
    /// A read-write lock for reading, or a [share of a mutex](crate::Mutex::lock_shared).
    Shared,
    /// This many permits of a semaphore.
    Permits(u32),
}

impl Client {
    /// The state of this name, whatever it is used as.
    pub async fn status(&self, name: impl AsRef<str>) -> Result<Status> {
        self.mutex(name).status().await
    }

    /// Takes a lock of any kind from its present holders, and returns whether there were any. The
    /// next waiter is served.
    ///
    /// The holders only learn of it at their next renewal, so for a third of a lease there may be
    /// two. Fenced writes and tokens still hold. It is for a holder that is known to be stuck.
    ///
    /// # Cancel safety
    ///
    /// If it is dropped, any of the holders may have been removed.
    pub async fn force_unlock(&self, name: impl AsRef<str>) -> Result<bool> {
        self.mutex(name).force_unlock().await
    }
}

impl Handle {
    pub(crate) async fn status(&self) -> Result<Status> {
        let mut status = self.read_status().await?;
        if self.lock.kind.is_foreign() {
            let queue = self.foreign_queue().read_status().await?;
            let has_passed =
                |it: &Participant| status.holders.iter().any(|holder| holder.token == it.token);
            let next_to_take = queue.holders.into_iter().filter(|it| !has_passed(it));
            status.waiters = next_to_take
                .map(|it| Participant { token: None, ..it })
                .chain(queue.waiters)
                .collect();
            status.kind = status.is_locked().then_some(self.lock.kind);
        }
        Ok(status)
    }

    /// Removes the holders by their ids, so that a late or repeated request cannot hit a later one.
    pub(crate) async fn force_unlock(&self) -> Result<bool> {
        let remove = |holder: Participant| async move {
            let (entry, action) =
                match EntryId::from_bytes(&holder.id).filter(|_| holder.pid.is_some()) {
                    Some(entry) => (entry, Action::Leave(Release::Forced)),
                    None => {
                        (EntryId { client: [0; 16], number: 0 }, Action::Evict(holder.label.into()))
                    }
                };
            let answer =
                self.client.driver().run_op(&Op { lock: self.lock.clone(), entry, action }).await?;
            Ok::<_, Error>(answer.outcome == Outcome::Done)
        };
        let removed =
            try_join_all(self.read_status().await?.holders.into_iter().map(remove)).await?;
        Ok(removed.contains(&true))
    }

    async fn read_status(&self) -> Result<Status> {
        self.check_name()?;
        let (driver, lock) = (self.client.driver(), &self.lock);
        let command =
            script::STATUS.call(1, lock.key.len()).arg(lock.key.as_bytes()).arg(lock.kind.as_str());
        let call =
            Call { script: Some(script::STATUS.clone()), slot: lock.slot, ..Call::read(command) };
        if !self.client.is_quorum() {
            return self.parse(&driver.run_call(&call, true).await?);
        }
        driver
            .retry(true, || async { self.ask_quorum(&call).await.map_err(Failure::not_run) })
            .await
    }

    /// What most of a majority say, preferring a holder to none.
    async fn ask_quorum(&self, call: &Call) -> Result<Status> {
        let members = self.client.driver().addresses();
        let majority = self.client.driver().majority();
        let mut replies: FuturesUnordered<_> = members
            .iter()
            .map(|member| self.client.driver().call_server(member, call.clone()))
            .collect();
        let (mut views, mut error) = (Vec::<Status>::new(), Error::ShutDown);
        let holder = |view: &Status| view.holders.first().map(|holder| holder.id.clone());
        while let Some(reply) = replies.next().await {
            match reply.and_then(|reply| self.parse(&reply)) {
                Ok(view)
                    if views.iter().filter(|it| holder(it) == holder(&view)).count() + 1
                        >= majority =>
                {
                    return Ok(view);
                }
                Ok(view) => views.push(view),
                Err(cause) => error = cause,
            }
        }
        let has_majority = views.len() >= majority;
        views.into_iter().max_by_key(Status::is_locked).filter(|_| has_majority).ok_or(error)
    }

    fn parse(&self, reply: &Value) -> Result<Status> {
        let read = || {
            let ([form, count], rows) = reply.as_array()?.split_first_chunk()?;
            let kind = Kind::from_form(form.as_bytes()?);
            let count = u32::try_from(count.as_count()?).ok().filter(|_| kind == Some(Kind::Latch));
            let (mut holders, mut waiters) = (Vec::new(), Vec::new());
            for row in rows {
                let (is_waiting, participant) = parse_row(row, kind, self.lock.kind)?;
                if is_waiting { &mut waiters } else { &mut holders }.push(participant);
            }
            holders.sort_by_key(|holder| holder.token);
            let kind = kind.filter(|_| count.is_some() || !rows.is_empty());
            Some(Status { name: self.lock.name().into(), kind, holders, waiters, count })
        };
        read().ok_or_else(|| Error::unexpected_reply("the status script"))
    }
}

/// Returns whether it is a waiter, and who it is.
fn parse_row(row: &Value, kind: Option<Kind>, asked: Kind) -> Option<(bool, Participant)> {
    let [id, role, weight, age, left, token, who] = row.as_array()? else { return None };
    let (id, role, weight) = (id.as_bytes()?, role.as_str()?, weight.as_count()?);
    let millis = |value: &Value| Some(Duration::from_millis(value.as_int()?.max(0) as u64));
    let who = String::from_utf8_lossy(who.as_bytes()?);
    let mut who = who.splitn(3, ' ');
    let (pid, host, label) = match role {
        "j" => (
            None,
            if asked == Kind::Plain { "other" } else { "java" }.into(),
            String::from_utf8_lossy(id).into(),
        ),
        _ => (Some(who.next()?.parse().ok()?), who.next()?.into(), who.next()?.into()),
    };
    let participant = Participant {
        host,
        pid,
        label,
        access: match kind {
            Some(Kind::Semaphore) => Access::Permits(weight.try_into().ok()?),
            Some(Kind::RwLock) if weight < WRITE_WEIGHT => Access::Shared,
            // A fraction, which the reply has rounded down.
            Some(Kind::Mutex) if weight == 0 => Access::Shared,
            _ => Access::Exclusive,
        },
        age: millis(age)?,
        lease_left: millis(left)?,
        token: token.as_count().filter(|token| *token > 0),
        is_detached: role == "d",
        id: id.into(),
    };
    Some((role == "w", participant))
}
