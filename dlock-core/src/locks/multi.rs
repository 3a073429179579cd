//! The multi-lock.

use std::sync::Arc;

use futures::future::{try_join, try_join_all};

use super::attempt::Subject;
use super::claiming::Claiming;
use super::handle::{Handle, Options, WaitUntil};
use crate::limits::{self, check};
use crate::machine::Mode;
use crate::{Acquire, Error, Guard, Kind, Mutex, Result, TryAcquire};

/// The requests of one client that reach a server in one call, and so cannot interleave with others.
const MOST_IN_ONE_CALL: usize = 256;
/// How many names are tried after one has been waited for. That doubles for as long as all are free,
/// so what has to be given up at the next busy name is in proportion to the way that was made.
const NAMES_AFTER_A_WAIT: usize = 16;

/// Several locks taken as one: all of them or none. The order of the names does not matter, and
/// neither do duplicates. The guard has a token per name, and is lost if any name is.
///
/// ```
/// # use dlock_core as dlock;
/// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
/// let guard = locks.multi(["account:7", "account:3"]).lock().await?;
/// let token = guard.token_of("account:7");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct MultiLock(Result<Arc<[Member]>>);

/// How much of one lock is asked for.
#[derive(Clone, Debug)]
pub(super) struct Member {
    pub(super) handle: Handle,
    pub(super) weight: u64,
    pub(super) limit: u64,
}

impl Member {
    fn options(&self, shared: &Options) -> Options {
        Options { weight: self.weight, limit: self.limit, ..shared.clone() }
    }
}

impl MultiLock {
    /// Joins mutexes, which may come from different clients and servers. One name on one server
    /// must not come in under two different URLs, since it would wait for itself.
    pub fn new(mutexes: impl IntoIterator<Item = Mutex>) -> Self {
        Self::of(mutexes.into_iter().map(|mutex| mutex.lock()))
    }

    /// Joins requests of any kind: to lock, to read, to write, or for permits. Options such as a
    /// timeout go on the multi-lock, and one on a request is an error.
    ///
    /// A write and a read of one name are the write, and permits of one semaphore add up.
    ///
    /// ```
    /// # use dlock_core as dlock;
    /// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
    /// let (prices, exports) = (locks.rwlock("prices"), locks.semaphore("exports", 10));
    /// let guard = dlock::MultiLock::of([prices.read(), exports.acquire_many(2)]).lock().await?;
    /// # Ok(()) }
    /// ```
    pub fn of(requests: impl IntoIterator<Item = Acquire>) -> Self {
        let members = requests.into_iter().map(Acquire::into_member).collect::<Result<Vec<_>>>();
        Self(members.map(|mut members| {
            let order = |a: &Member, b: &Member| {
                let (a, b) = (&a.handle, &b.handle);
                let by_deployment = || a.client.deployment().cmp(&b.client.deployment());
                a.lock.key.cmp(&b.lock.key).then_with(by_deployment)
            };
            members.sort_by(order);
            members.dedup_by(|next, kept| {
                let kind = kept.handle.lock.kind;
                let is_same = order(next, kept).is_eq() && next.handle.lock.kind == kind;
                if is_same {
                    let adds_up = kind == Kind::Semaphore;
                    kept.weight = if adds_up {
                        kept.weight + next.weight
                    } else {
                        kept.weight.max(next.weight)
                    };
                    kept.limit = kept.limit.min(next.limit);
                }
                is_same
            });
            members.into()
        }))
    }

    /// Waits for all the names. While it waits for one, it may hold those that sort before it.
    /// See [`Acquire`] for options and cancel safety.
    pub fn lock(&self) -> Acquire {
        Acquire::new(self.subject(), Options::weighing(1, 1))
    }

    /// Takes all the names if all are free.
    pub fn try_lock(&self) -> TryAcquire {
        TryAcquire::new(self.subject(), Options::weighing(1, 1))
    }

    fn subject(&self) -> Subject {
        let checked = self.0.clone().and_then(|members| {
            check("the number of names in a multi-lock", members.len(), limits::MULTI_NAMES)?;
            for Member { weight, limit, .. } in &*members {
                check("the number of permits, given the semaphore's limit,", *weight, 1..=*limit)?;
            }
            Ok(Subject::Many(members))
        });
        checked.unwrap_or_else(Subject::Invalid)
    }
}

/// A fixed lease would run down during a wait, so it is renewed until all names are held.
pub(super) async fn take(
    members: &[Member],
    options: &Options,
    wait_until: WaitUntil,
) -> Result<Option<Guard>> {
    if options.fixed_lease.is_none() || wait_until.is_none() {
        return gather(members, options, wait_until).await;
    }
    let renewed = Options { defers_fixing: true, ..options.clone() };
    let mut guard = match gather(members, options, None).await {
        Err(Error::Paused { .. }) => None,
        tried => tried?,
    };
    while guard.is_none() {
        let Some(all) = gather(members, &renewed, wait_until).await? else { break };
        match all.fix_leases().await {
            Err(Error::Lost(_)) => {}
            fixed => guard = fixed.map(|()| Some(all))?,
        }
    }
    Ok(guard)
}

/// Everyone waits for a name while holding only names before it, so there is no cycle.
async fn gather(
    members: &[Member],
    options: &Options,
    wait_until: WaitUntil,
) -> Result<Option<Guard>> {
    let (count, key) = (members.len(), |at: usize| &members[at].handle.lock.key);
    let mut guards: Vec<Option<Guard>> = members.iter().map(|_| None).collect();
    // A and B try the same names in several calls, each gets some, and both give up. So the first
    // name goes alone, and decides between them.
    let goes_alone = wait_until.is_none() && !is_one_call(members, options);
    let (mut from, mut to) = (0, if goes_alone { 1 } else { count });
    loop {
        match try_missing(&members[from..to], options, &mut guards[from..to]).await {
            // Waiting for the first name that is missing waits out the pause too.
            Err(Error::Paused { .. }) if wait_until.is_some() => {}
            tried => tried?,
        }
        let is_missing = |at: &usize| guards[*at].as_ref().is_none_or(|it| !it.is_held());
        let lost_meanwhile = || (0..from).filter(|_| to == count).find(is_missing);
        let Some(busy) = (from..to).find(is_missing).or_else(lost_meanwhile) else {
            if to == count {
                return Ok(Guard::join(guards.into_iter().flatten()));
            }
            (from, to) = (to, if goes_alone { count } else { count.min(to + 2 * (to - from)) });
            continue;
        };
        // Equal keys on different servers have no order that all processes agree on.
        from = members.partition_point(|it| it.handle.lock.key < *key(busy));
        let kept = if wait_until.is_some() { from } else { 0 };
        if let Some(surplus) = Guard::join(guards[kept..to].iter_mut().filter_map(Option::take)) {
            // Whether it was lost meanwhile is of no interest.
            let _ = surplus.release().await;
        }
        let (member, handle) = (&members[busy], &members[busy].handle);
        guards[busy] = match wait_until {
            None => return Ok(None),
            Some(deadline) if deadline <= handle.client.now() => {
                return Err(handle.lock.timed_out());
            }
            Some(_) => handle.take(&member.options(options), wait_until).await?,
        };
        to = count.min(busy + NAMES_AFTER_A_WAIT);
    }
}

fn is_one_call(members: &[Member], options: &Options) -> bool {
    let Handle { client, lock, .. } = &members[0].handle;
    let shard_of = |slot| client.keyspace().shard_of(slot);
    let goes_along = |Member { handle, .. }: &Member| {
        handle.is_direct(options)
            && handle.client.is(client)
            && shard_of(handle.lock.slot) == shard_of(lock.slot)
    };
    members.len() <= MOST_IN_ONE_CALL && members.iter().all(goes_along)
}

/// Tries every name that is not held, in one pipeline.
async fn try_missing(
    members: &[Member],
    options: &Options,
    guards: &mut [Option<Guard>],
) -> Result<()> {
    async fn fill(
        guard: &mut Option<Guard>,
        attempt: impl Future<Output = Result<Option<Guard>>>,
    ) -> Result<()> {
        *guard = attempt.await?;
        Ok(())
    }

    let missing = members.iter().zip(guards).filter(|(_, guard)| guard.is_none());
    let (direct, layered): (Vec<_>, Vec<_>) =
        missing.partition(|(member, _)| member.handle.is_direct(options));
    let request = |it: &Member| it.handle.request(&it.options(options), Mode::Try, None);
    let mut requests: Vec<_> = direct.iter().map(|(member, _)| request(member)).collect();
    Claiming::ask_together(&mut requests)?;
    let direct = direct.into_iter().zip(requests).map(|((_, guard), request)| fill(guard, request));
    let layered = layered.into_iter().map(|(member, guard)| {
        fill(guard, async { member.handle.take(&member.options(options), None).await })
    });
    let (direct, layered) = (try_join_all(direct), try_join_all(layered));
    try_join(direct, layered).await.map(drop)
}
