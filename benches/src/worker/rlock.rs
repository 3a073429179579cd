//! rlock, which polls, renews from a task for each lock, and can release on drop.

use std::time::Duration;

use anyhow::Result;
use redis::aio::ConnectionManagerConfig;
use rlock::async_lock::{RLock, RLockGuard, RReadLockGuard, RWriteLockGuard};
use rlock::{AcquireOptions, LeaseState};

use super::{Locks, store};
use crate::executor::Executor;
use crate::protocol::{Connect, Primitive, Target};

#[derive(Clone)]
pub struct Rlock {
    locks: RLock,
    options: AcquireOptions,
}

pub enum Guard {
    Mutex(RLockGuard),
    Read(RReadLockGuard),
    Write(RWriteLockGuard),
}

impl Locks for Rlock {
    type Guard = Guard;

    async fn connect(request: &Connect, _: Executor) -> Result<Self> {
        let defaults = AcquireOptions::default();
        let options = AcquireOptions::builder()
            .ttl(request.lease_ms.map_or(defaults.ttl(), Duration::from_millis))
            .retry_interval(
                request.retry_ms.map_or(defaults.retry_interval(), Duration::from_millis),
            )
            .build()?;
        // The default of 500 ms would turn a busy moment into a failed run.
        let config = ConnectionManagerConfig::new().set_response_timeout(None);
        let client = store::client(request.endpoints.addresses[0])?;
        let connection = client.get_connection_manager_with_config(config).await?;
        Ok(Self { locks: RLock::with_connection_manager(connection).await?, options })
    }

    async fn acquire(&self, target: &Target, writes: bool) -> Result<Guard> {
        let (locks, name, options) = (&self.locks, &target.name, self.options.clone());
        Ok(match target.primitive {
            Primitive::ReadWrite if writes => {
                Guard::Write(locks.acquire_write_with_options(name, options).await?)
            }
            Primitive::ReadWrite => {
                Guard::Read(locks.acquire_read_with_options(name, options).await?)
            }
            _ => Guard::Mutex(locks.acquire_mutex_with_options(name, options).await?),
        })
    }

    async fn release(&self, guard: Guard) -> Result<()> {
        Ok(match guard {
            Guard::Mutex(mut guard) => guard.release().await,
            Guard::Read(mut guard) => guard.release().await,
            Guard::Write(mut guard) => guard.release().await,
        }?)
    }

    fn is_held(guard: &Guard) -> bool {
        let state = match guard {
            Guard::Mutex(guard) => guard.lease_state(),
            Guard::Read(guard) => guard.lease_state(),
            Guard::Write(guard) => guard.lease_state(),
        };
        state == LeaseState::Active
    }
}
