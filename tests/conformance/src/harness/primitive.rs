//! Every way to hold something, behind one interface.

use std::ops::Deref;

use anyhow::Result;
use dlock::{Acquire, Client, Error, Guard, Held, Leadership, Mutex, Status};
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use serde::{Deserialize, Serialize};

use super::waiting::{A_WHILE, eventually, sleep};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Primitive {
    Mutex,
    Fair,
    Read,
    Write,
    Semaphore,
    Multi,
    Redisson,
    Plain,
    Election,
}

impl Primitive {
    pub const ALL: [Self; 9] = [
        Self::Mutex,
        Self::Fair,
        Self::Read,
        Self::Write,
        Self::Semaphore,
        Self::Multi,
        Self::Redisson,
        Self::Plain,
        Self::Election,
    ];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn is_offered_by_quorum(self) -> bool {
        matches!(self, Self::Mutex | Self::Multi | Self::Plain | Self::Election)
    }

    /// Whether its key is in another library's format, and so has a TTL and no prefix.
    pub fn is_foreign(self) -> bool {
        matches!(self, Self::Redisson | Self::Plain)
    }

    pub fn on(self, locks: &Client, name: &str) -> Subject {
        Subject { primitive: self, locks: locks.clone(), name: name.into() }
    }
}

/// One name, used as one primitive by one client.
#[derive(Clone)]
pub struct Subject {
    primitive: Primitive,
    locks: Client,
    name: String,
}

impl Subject {
    pub fn acquire(&self) -> BoxFuture<'static, dlock::Result<Hold>> {
        let Self { primitive, locks, name } = self;
        match primitive {
            Primitive::Election => locks.election(name).campaign("me").map_ok(Hold::Term).boxed(),
            Primitive::Read => locks.rwlock(name).read().map_ok(Hold::Guard).boxed(),
            _ => self.exclusive().map_ok(Hold::Guard).boxed(),
        }
    }

    /// A request that cannot be granted beside a hold from [`Self::acquire`].
    pub fn exclusive(&self) -> Acquire {
        let Self { primitive, locks, name } = self;
        match primitive {
            Primitive::Mutex | Primitive::Election => locks.mutex(name).lock(),
            Primitive::Fair => locks.fair_mutex(name).lock(),
            Primitive::Read | Primitive::Write => locks.rwlock(name).write(),
            Primitive::Semaphore => locks.semaphore(name, 3).acquire_many(2),
            Primitive::Multi => locks.multi([name.clone(), format!("{name}, too")]).lock(),
            Primitive::Redisson | Primitive::Plain => self.mutex().lock(),
        }
    }

    /// Opens the connection and loads the scripts, so that a fault strikes the request it is meant
    /// for. Returns a token that has been used.
    pub async fn warm_up(&self) -> Result<u64> {
        let hold = self.acquire().await?;
        let token = hold.token();
        hold.release().await?;
        self.status().await?;
        Ok(token)
    }

    pub async fn is_taken(&self) -> Result<bool> {
        match self.exclusive().timeout(std::time::Duration::ZERO).await {
            Ok(guard) => Ok(guard.release().await.map(|()| false)?),
            Err(Error::TimedOut(_)) => Ok(true),
            Err(error) => Err(error.into()),
        }
    }

    /// A mutex's status and forced unlock work whatever kind of lock its name is.
    pub fn mutex(&self) -> Mutex {
        match self.primitive {
            Primitive::Redisson => self.locks.redisson_lock(&self.name),
            Primitive::Plain => self.locks.plain_lock(&self.name),
            _ => self.locks.mutex(&self.name),
        }
    }

    pub async fn status(&self) -> dlock::Result<Status> {
        self.mutex().status().await
    }

    pub async fn force_unlock(&self) -> dlock::Result<bool> {
        self.mutex().force_unlock().await
    }

    /// A quorum shows no waiters, so there they are only given time to arrive.
    pub async fn wait_for_waiters(&self, count: usize) -> Result<()> {
        if self.locks.is_quorum() {
            sleep(A_WHILE).await;
            return Ok(());
        }
        let is_so = async || Ok(self.status().await?.waiters.len() == count);
        eventually(&format!("{count} wait for {:?}", self.name), is_so).await
    }
}

#[derive(Debug)]
pub enum Hold {
    Guard(Guard),
    Term(Leadership),
}

impl Hold {
    pub async fn release(self) -> dlock::Result<()> {
        match self {
            Self::Guard(guard) => guard.release().await,
            Self::Term(term) => term.resign().await,
        }
    }
}

impl Deref for Hold {
    type Target = Held;

    fn deref(&self) -> &Held {
        match self {
            Self::Guard(guard) => guard,
            Self::Term(term) => term,
        }
    }
}
