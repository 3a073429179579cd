//! The pool. A semaphore is its queue, and each resource is a mutex.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::{OptionFuture, select_all, try_join_all};

use super::attempt::Subject;
use super::handle::{Handle, Options, WaitUntil};
use crate::limits::{self, check};
use crate::{Acquire, Client, Error, Guard, Kind, Result, Status, TryAcquire};

/// Any free one of several named resources, given out in order of arrival.
///
/// The pool's name is that of a semaphore, and each resource is the mutex `pool:resource`. So two
/// processes that list different resources still never have the same one.
///
/// ```
/// # use dlock_core as dlock;
/// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
/// let gpu = locks.pool("gpus", ["a", "b", "c"]).acquire().await?;
/// println!("training on {}", gpu.name());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Pool {
    pub(super) queue: Handle,
    pub(super) resources: Arc<[Handle]>,
}

impl Pool {
    pub(crate) fn new(
        client: &Client,
        name: impl AsRef<str>,
        resources: impl IntoIterator<Item: AsRef<str>>,
    ) -> Self {
        let (name, resources) = (name.as_ref(), resources.into_iter());
        let resources: BTreeSet<String> = resources.map(|it| it.as_ref().into()).collect();
        Self {
            queue: Handle::new(client, name, Kind::Semaphore).fair(),
            resources: resources.iter().map(|it| Handle::within(client, name, it)).collect(),
        }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        self.queue.lock.name()
    }

    /// Waits for any free resource, whose [name](crate::Held::name) and token the guard then has.
    /// See [`Acquire`] for options and cancel safety.
    pub fn acquire(&self) -> Acquire {
        Acquire::new(self.subject(), Options::weighing(1, 1))
    }

    /// Takes a resource if one is free and nobody is waiting.
    pub fn try_acquire(&self) -> TryAcquire {
        TryAcquire::new(self.subject(), Options::weighing(1, 1))
    }

    /// Who has a resource and who waits for one.
    pub async fn status(&self) -> Result<Status> {
        self.queue.status().await
    }

    fn subject(&self) -> Subject {
        let checked = check("the number of resources", self.resources.len(), limits::RESOURCES);
        checked.map_or_else(Subject::Invalid, |()| Subject::Any(self.clone()))
    }

    pub(super) async fn take(
        &self,
        options: &Options,
        wait_until: WaitUntil,
    ) -> Result<Option<Guard>> {
        // A fixed lease would run down during a wait, so it is renewed until both are held.
        let defers_fixing = options.fixed_lease.is_some() && wait_until.is_some();
        let options = &Options { defers_fixing, ..options.clone() };
        let in_queue = Options { limit: self.resources.len() as u64, ..options.clone() };
        loop {
            let Some(permit) = self.queue.take(&in_queue, wait_until).await? else {
                return Ok(None);
            };
            let Some(resource) = self.take_resource(options, wait_until).await? else {
                return Ok(None);
            };
            let Some(both) = Guard::join([resource, permit]).filter(|it| it.is_held()) else {
                continue;
            };
            match OptionFuture::from(defers_fixing.then(|| both.fix_leases())).await {
                Some(Err(Error::Lost(_))) => {}
                Some(Err(error)) => return Err(error),
                _ => return Ok(Some(both)),
            }
        }
    }

    async fn take_resource(
        &self,
        options: &Options,
        wait_until: WaitUntil,
    ) -> Result<Option<Guard>> {
        let mut candidates: Vec<_> = self.resources.iter().collect();
        while !candidates.is_empty() {
            let pick = self.queue.client.driver().random() as usize % candidates.len();
            if let Some(guard) = candidates[pick].take(options, None).await? {
                return Ok(Some(guard));
            }
            candidates = free_among(self.resources.iter()).await?;
        }
        if wait_until.is_none() {
            return Ok(None);
        }
        // A dead holder's permit has run out just before its resource, or lists differ.
        let waits = self.resources.iter().map(|it| Box::pin(it.take(options, wait_until)));
        select_all(waits).await.0
    }
}

/// The mutexes that nobody holds, found in one round trip and with none of them taken.
pub(crate) async fn free_among<'a>(
    mutexes: impl Iterator<Item = &'a Handle> + Clone,
) -> Result<Vec<&'a Handle>> {
    let looks: Vec<_> = mutexes.clone().map(|mutex| mutex.room(1)).collect();
    let rooms = try_join_all(looks).await?;
    Ok(mutexes.zip(rooms).filter(|(_, room)| *room > 0).map(|(mutex, _)| mutex).collect())
}
