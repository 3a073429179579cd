//! dlock, on either backend and either runtime, or blocking.

use std::time::Duration;

use anyhow::{Context, Result};
use dlock::blocking::Block;
use dlock::{Backend, Client, Guard, Write};

use super::{Locks, or_exit};
use crate::executor::Executor;
use crate::protocol::{Connect, Library, NO_WAIT_USER, Primitive, Target, Topology};

/// Where tasks are threads, it uses the blocking API.
#[derive(Clone)]
pub struct Dlock {
    locks: Client,
    executor: Executor,
}

pub async fn connect(request: &Connect, executor: Executor) -> Result<Client> {
    let urls = &request.endpoints.urls;
    let mut builder = match request.endpoints.topology {
        Topology::Quorum => dlock::quorum(urls.iter().map(String::as_str)),
        _ => dlock::builder(urls[0].as_str()),
    };
    if request.library == Library::DlockFred {
        builder = builder.backend(Backend::Fred);
    }
    if request.library == Library::DlockUnconfirmed {
        // Under the same prefix it would share its term, and so its way of working, with the others.
        builder = builder.username(NO_WAIT_USER).password(NO_WAIT_USER).prefix("unconfirmed:");
    }
    if let Some(lease_ms) = request.lease_ms {
        builder = builder.lease(Duration::from_millis(lease_ms));
    }
    Ok(match executor {
        Executor::Threads => builder.connect_blocking(),
        _ => builder.runtime(executor.runtime()).connect().await,
    }?)
}

impl Dlock {
    async fn finish<T>(&self, operation: impl Future<Output = dlock::Result<T>>) -> Result<T> {
        Ok(if self.executor == Executor::Threads { operation.block() } else { operation.await }?)
    }
}

impl Locks for Dlock {
    /// None for a latch.
    type Guard = Option<Guard>;

    async fn connect(request: &Connect, executor: Executor) -> Result<Self> {
        Ok(Self { locks: connect(request, executor).await?, executor })
    }

    async fn acquire(&self, target: &Target, writes: bool) -> Result<Self::Guard> {
        let (locks, name) = (&self.locks, &target.name);
        let acquire = match target.primitive {
            Primitive::Mutex => locks.mutex(name).lock(),
            Primitive::FairMutex => locks.fair_mutex(name).lock(),
            Primitive::ReadWrite if writes => locks.rwlock(name).write(),
            Primitive::ReadWrite => locks.rwlock(name).read(),
            Primitive::Semaphore => locks.semaphore(name, target.permits).acquire(),
            Primitive::MultiLock => locks.multi([0, 1].map(|part| target.child(part).name)).lock(),
            Primitive::RedissonLock => locks.redisson_lock(name).lock(),
            Primitive::PlainLock => locks.plain_lock(name).lock(),
            Primitive::Latch => {
                // Boxed, so that the other primitives' future stays small.
                let latch = locks.latch(name);
                return Box::pin(self.finish(latch.count_down())).await.map(|_| None);
            }
        };
        self.finish(acquire).await.map(Some)
    }

    async fn release(&self, guard: Self::Guard) -> Result<()> {
        let Some(guard) = guard else { return Ok(()) };
        self.finish(guard.release()).await
    }

    async fn acquire_reading(&self, target: &Target, key: &str) -> Result<(Self::Guard, i64)> {
        let reading = self.locks.mutex(&target.name).lock().reading(Write::command("GET").key(key));
        let (guard, left) = self.finish(reading).await?;
        Ok((Some(guard), left.as_int().context("the stock is a number")?))
    }

    async fn commit(&self, guard: Self::Guard, key: &str, value: i64) -> Result<()> {
        let commit = guard.context("it holds")?.commit(Write::command("SET").key(key).arg(value));
        self.finish(commit).await.map(drop)
    }

    fn is_held(guard: &Self::Guard) -> bool {
        guard.as_ref().is_some_and(|guard| guard.is_held())
    }

    async fn try_acquire(&self, target: &Target) -> Result<Option<Self::Guard>> {
        anyhow::ensure!(target.primitive == Primitive::RedissonLock, "only interop tries a lock");
        Ok(self.finish(self.locks.redisson_lock(&target.name).try_lock()).await?.map(Some))
    }

    async fn join_crowd(&self, target: &Target) -> Result<Self::Guard> {
        if target.primitive != Primitive::Latch {
            return self.acquire(target, false).await;
        }
        let (this, latch) = (self.clone(), self.locks.latch(&target.name));
        self.finish(latch.try_set_count(*dlock::limits::PERMITS.end())).await?;
        self.executor.spawn(async move { or_exit(this.finish(latch.wait()).await) }).forget();
        Ok(None)
    }
}
