//! The options that say which locks to take and how, and taking them.

use std::collections::BTreeMap;

use clap::ArgGroup;
use dlock::{Acquire, Client, Error, Guard, Kind, MultiLock, Result, Status};
use futures::future::try_join_all;

use crate::exit;
use crate::inspect::{Named, describe};
use crate::waiting::{self, Deadline, Patience};

/// Those that flock has mean what they mean there.
#[derive(clap::Args)]
#[command(group = ArgGroup::new("kind").args(["shared", "fair", "permits", "redisson", "plain"]))]
pub struct Request {
    #[command(flatten)]
    pub patience: Patience,
    /// Share the lock with others that use -s
    #[arg(short, long, overrides_with = "exclusive")]
    shared: bool,
    /// Hold the lock alone (the default)
    #[arg(short = 'x', short_alias = 'e', long, overrides_with = "shared")]
    exclusive: bool,
    /// Insist on strict order of arrival, which a quorum cannot give
    #[arg(long)]
    fair: bool,
    /// Let up to N commands hold the lock at a time
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    #[arg(conflicts_with = "exclusive")]
    permits: Option<u32>,
    #[command(flatten)]
    pub lock: Named,
    /// Take this lock too: all of them or none, in any order; repeat it for more
    #[arg(long = "and", value_name = "NAME")]
    others: Vec<String>,
    /// What others see as the holder [default: the program's name]
    #[arg(long, value_name = "TEXT")]
    pub label: Option<String>,
    /// Say whether the lock was taken, even with no terminal
    #[arg(short, long)]
    pub verbose: bool,
}

/// How much of a lock is asked for.
#[derive(Clone, Copy, PartialEq)]
pub enum Share {
    Whole,
    Shared,
    Permit,
}

impl Request {
    pub fn names(&self) -> Vec<&str> {
        [&self.lock.name].into_iter().chain(&self.others).map(String::as_str).collect()
    }

    pub fn share(&self) -> Share {
        match self.permits {
            Some(_) => Share::Permit,
            None if self.shared => Share::Shared,
            None => Share::Whole,
        }
    }

    /// `None` is "busy".
    ///
    /// A name is a mutex or a read-write lock, whichever it was first taken as. So that `-s` and `-x`
    /// still queue together, each asks again in the way that fits.
    pub async fn take(
        &self,
        locks: &Client,
        names: &[&str],
        deadline: Deadline,
        label: &str,
    ) -> Result<Option<Guard>> {
        let mut kinds = BTreeMap::new();
        loop {
            let ask = |name: &&str| self.acquire(locks, name, kinds.get(*name).copied());
            let acquire = match names {
                [name] => ask(name),
                _ => MultiLock::of(names.iter().map(ask)).lock(),
            };
            match acquire.label(label).timeout(deadline.left()).await {
                Err(Error::WrongKind {
                    name,
                    found: found @ (Kind::Mutex | Kind::RwLock),
                    asked: Kind::Mutex | Kind::RwLock,
                }) => kinds.insert(name, found),
                Err(Error::TimedOut(_)) => return Ok(None),
                taken => return taken.map(Some),
            };
        }
    }

    /// `found` is what the name has turned out to be in use as.
    fn acquire(&self, locks: &Client, name: &str, found: Option<Kind>) -> Acquire {
        match (self.permits, found) {
            (Some(limit), _) => locks.semaphore(name, limit).acquire(),
            (_, Some(Kind::Mutex)) if self.shared => locks.mutex(name).lock_shared(),
            _ if self.shared => locks.rwlock(name).read(),
            (_, Some(Kind::RwLock)) => locks.rwlock(name).write(),
            _ if self.fair => locks.fair_mutex(name).lock(),
            _ => self.lock.family.lock(locks, name).lock(),
        }
    }

    /// Shows a terminal what `taking` waits for.
    pub async fn show_during<T>(
        &self,
        locks: &Client,
        names: &[&str],
        taking: impl Future<Output = T>,
    ) -> T {
        if names.is_empty() {
            return taking.await;
        }
        let state = async || {
            let status = self.obstacle(locks, names).await?;
            // A lock that nobody has is waited for because its server may not grant.
            if !status.is_locked() {
                locks.servers().await.into_iter().try_for_each(|server| server.grants)?;
            }
            Ok(format!("{}: {}", status.name, describe::wait(&status)))
        };
        waiting::show_during(taking, state).await
    }

    /// Tells a person, or a script that has asked, why the locks were not taken.
    pub async fn explain_refusal(&self, locks: &Client, names: &[&str]) {
        if (self.verbose || waiting::is_watched())
            && !names.is_empty()
            && let Ok(status) = self.obstacle(locks, names).await
        {
            exit::warn(format!("{:?} is {}", status.name, describe::holders(&status)));
        }
    }

    /// The status of the name that is most likely to be in the way.
    async fn obstacle(&self, locks: &Client, names: &[&str]) -> Result<Status> {
        let read = async |name: &&str| self.lock.family.lock(locks, name).status().await;
        let statuses = try_join_all(names.iter().map(read)).await?.into_iter();
        let is_free_for_us = |it: &Status| it.holders.iter().all(describe::is_this_process);
        Ok(statuses.min_by_key(is_free_for_us).expect("there is a name"))
    }
}
