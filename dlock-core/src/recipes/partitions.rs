//! Partitions that are shared out among the workers that are alive. Each partition is a mutex, and
//! each worker holds a read lock to be counted.
//!
//! Shares never rise with a worker's place in the order of arrival. So a join only lowers the others'
//! shares and a leave only raises them, and no partition moves between two workers that stay.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use futures::channel::oneshot;
use futures::future::{join_all, pending};
use futures::stream::FuturesUnordered;

use crate::limits::{self, check};
use crate::locks::{Handle, free_among};
use crate::runtime::until;
use crate::{Client, Error, Guard, Held, Mutex, Result, RwLock};

const REVIEW_EVERY: Duration = Duration::from_millis(500);
/// While a worker has less than its share.
const SEARCH_EVERY: Duration = Duration::from_millis(100);

/// A number of partitions, each with one owner among the workers that are alive. Shares differ by at
/// most one.
///
/// ```
/// # use dlock_core as dlock;
/// # async fn consume(partition: u32, token: u64) {}
/// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
/// locks.partitions("orders", 12).run(|partition, held| consume(partition, held.token())).await
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing runs until `run` is awaited"]
pub struct Partitions {
    client: Client,
    workers: RwLock,
    count: u32,
}

/// Dropping it ends the work on a partition, and then releases that.
type Stop = oneshot::Sender<()>;

impl Partitions {
    pub(crate) fn new(client: &Client, name: impl AsRef<str>, count: u32) -> Self {
        Self { client: client.clone(), workers: RwLock(client.rwlock(name).0.fair()), count }
    }

    /// Joins the workers, and runs `work` for each partition of this one's share, all in this task.
    ///
    /// When a partition moves or is lost, its work is dropped where it stands, before the next owner
    /// can start. Work that returns is started again within a second, here or elsewhere.
    ///
    /// It goes on through outages. It returns `Ok` when the client is shut down, and otherwise only
    /// an error that does not pass.
    ///
    /// # Cancel safety
    ///
    /// Dropping it drops all the work, and then leaves the partitions to the other workers.
    pub async fn run<F>(&self, mut work: impl FnMut(u32, Held) -> F) -> Result<()>
    where
        F: Future<Output = ()>,
    {
        check("the number of partitions", self.count as usize, limits::RESOURCES)?;
        let name = self.workers.name();
        let mutex = |number: u32| Handle::within(&self.client, name, &number.to_string());
        let mutexes: Vec<_> = (0..self.count).map(mutex).collect();
        let (mut membership, mut running) = (None, FuturesUnordered::new());
        let (mut owned, mut pause) = (BTreeMap::<u32, Stop>::new(), Duration::ZERO);
        loop {
            let review = async {
                self.client.driver().sleep(pause).await;
                owned.retain(|_, stop| !stop.is_canceled());
                let share = self.share(&mut membership).await?;
                while owned.len() > share {
                    owned.pop_last();
                }
                let wanted = share - owned.len();
                Ok::<_, Error>((wanted, self.take_free(&mutexes, wanted).await?))
            };
            let meanwhile = async {
                while running.next().await.is_some() {}
                pending::<()>().await;
            };
            pause = match until(meanwhile, review).await {
                Some(Ok((wanted, taken))) => {
                    let is_short = taken.len() < wanted;
                    for (number, guard) in taken {
                        let (stop, stopped) = oneshot::channel();
                        owned.insert(number, stop);
                        let work = work(number, guard.held());
                        running.push(async move {
                            until(stopped, guard.while_held(|_| work)).await;
                        });
                    }
                    if is_short { SEARCH_EVERY } else { REVIEW_EVERY }
                }
                Some(Err(Error::ShutDown)) => return Ok(()),
                Some(Err(error)) if !error.is_transient() => return Err(error),
                _ => REVIEW_EVERY,
            };
        }
    }

    /// How many partitions are this worker's to have. It joins first, if it is not counted.
    async fn share(&self, membership: &mut Option<Guard>) -> Result<usize> {
        loop {
            let member = match membership.take().filter(|it| it.is_held()) {
                Some(member) => member,
                // Shorter, so that a dead worker is no longer counted when its partitions come free.
                None => {
                    let lease = self.client.lease();
                    let shorter = (lease - REVIEW_EVERY.min(lease / 4)).max(*limits::LEASE.start());
                    self.workers.read().lease(shorter).await?
                }
            };
            let token = membership.insert(member).token();
            let workers = self.workers.status().await?.holders;
            if let Some(place) = workers.iter().position(|it| it.token == Some(token)) {
                let count = self.count as usize;
                return Ok(count / workers.len() + usize::from(place < count % workers.len()));
            }
            // A server that has lost its data is given the hold back, or else that ends.
            if let Some(Err(error)) =
                futures::future::OptionFuture::from(membership.as_ref().map(|it| it.renew())).await
                && !matches!(error, Error::Lost(_))
            {
                return Err(error);
            }
        }
    }

    async fn take_free(&self, mutexes: &[Handle], wanted: usize) -> Result<Vec<(u32, Guard)>> {
        if wanted == 0 {
            return Ok(Vec::new());
        }
        let mut free = free_among(mutexes.iter()).await?;
        // Workers that look together would otherwise all try the same ones.
        fastrand::Rng::with_seed(self.client.driver().random()).shuffle(&mut free);
        let attempts: Vec<_> =
            free.into_iter().take(wanted).map(|it| Mutex(it.clone()).try_lock()).collect();
        let guards = join_all(attempts).await.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(guards
            .into_iter()
            .flatten()
            .filter_map(|it| Some((it.name().parse().ok()?, it)))
            .collect())
    }
}
