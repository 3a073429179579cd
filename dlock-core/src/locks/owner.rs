//! Re-entry. It is counted in this process, and the server sees one hold.

use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::Arc;

use event_listener::{Event, EventListener};
use foldhash::HashMap;

use super::Guard;
use super::handle::{Handle, Options, WaitUntil};
use super::held::Part;
use crate::clock::Instant;
use crate::protocol::{ClientId, Kind, Lock, WRITE_WEIGHT};
use crate::runtime::until;
use crate::{Client, Error, Result};

/// An identity that may take a lock again while it holds it. Its clones are the same owner.
///
/// Tasks move between threads, so re-entry is never by thread. Taking the lock again costs no
/// round trip and keeps the token, lease and label; the lock is released with the last guard.
///
/// ```
/// # use dlock_core as dlock;
/// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
/// let (stock, me) = (locks.mutex("stock:42"), locks.owner());
/// let outer = stock.lock().owner(&me).await?;
/// let inner = stock.lock().owner(&me).await?;
/// assert_eq!((inner.token(), inner.hold_count()), (outer.token(), 2));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Owner(Arc<Holdings>);

type Key = (ClientId, Arc<Lock>);

#[derive(Default)]
struct Holdings {
    by_lock: parking_lot::Mutex<HashMap<Key, Standing>>,
    on_settled: Event,
}

enum Standing {
    /// One of the owner's calls is taking the lock.
    Taking {
        waits: bool,
    },
    Held(Holding),
}

struct Holding {
    part: Part,
    guards: usize,
    writers: usize,
}

/// Who is left in a hold when one guard goes.
pub(super) enum Left {
    Nobody,
    /// Readers, and the last writer has just gone.
    OnlyReaders,
    Others,
}

enum Step {
    Entered(Guard),
    Take,
    Busy,
    Wait(EventListener),
}

fn key_of(client: &Client, lock: &Arc<Lock>) -> Key {
    (client.driver().client, lock.clone())
}

impl Owner {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    pub(super) async fn enter(
        &self,
        handle: &Handle,
        options: &Options,
        wait_until: WaitUntil,
    ) -> Result<Option<Guard>> {
        if handle.lock.kind == Kind::Semaphore {
            return Err(Error::bad_input(
                "a semaphore or a pool has no owners: each acquire takes more",
            ));
        }
        handle.client.driver().refuse_if_inherited()?;
        let key = key_of(&handle.client, &handle.lock);
        let mut guard = loop {
            match (self.step(&key, options.weight, wait_until.is_some())?, wait_until) {
                (Step::Entered(guard), _) => break guard,
                (Step::Busy, _) => return Ok(None),
                (Step::Wait(settled), None | Some(Instant::NEVER)) => settled.await,
                (Step::Wait(settled), Some(deadline)) => {
                    let timeout = handle.client.driver().sleep(deadline - handle.client.now());
                    until(timeout, settled).await.ok_or_else(|| handle.lock.timed_out())?;
                }
                (Step::Take, _) => {
                    let mut taking = Taking { holdings: &self.0, key: &key, taken: None };
                    let Some(guard) = handle.take_afresh(options, wait_until).await? else {
                        return Ok(None);
                    };
                    let (part, writers) = (guard.held.parts[0].clone(), writers_in(options.weight));
                    taking.taken = Some(Holding { part, guards: 1, writers });
                    break guard;
                }
            }
        };
        guard.owner = Some(self.clone());
        Ok(Some(guard))
    }

    fn step(&self, key: &Key, weight: u64, waits: bool) -> Result<Step> {
        let mut by_lock = self.0.by_lock.lock();
        match by_lock.entry(key.clone()) {
            Entry::Vacant(vacant) => {
                vacant.insert(Standing::Taking { waits });
                Ok(Step::Take)
            }
            Entry::Occupied(occupied) => match occupied.into_mut() {
                Standing::Taking { waits: true } if !waits => Ok(Step::Busy),
                Standing::Taking { .. } => Ok(Step::Wait(self.0.on_settled.listen())),
                Standing::Held(holding) if holding.part.valid_for().is_zero() => {
                    Err(holding.part.claim.lost())
                }
                Standing::Held(holding) if weight == WRITE_WEIGHT && holding.writers == 0 => {
                    Err(Error::bad_input(format!(
                        "this owner is reading {:?}, and an upgrade to writing could deadlock: \
                         release the read guard first",
                        key.1.name()
                    )))
                }
                Standing::Held(holding) => {
                    holding.guards += 1;
                    holding.writers += writers_in(weight);
                    Ok(Step::Entered(Guard::new(Part { weight, ..holding.part.clone() })))
                }
            },
        }
    }

    fn with_holding<T>(&self, part: &Part, act: impl FnOnce(&mut Holding) -> T) -> Option<T> {
        let key = key_of(&part.client, &part.claim.lock);
        let mut by_lock = self.0.by_lock.lock();
        let Standing::Held(holding) = by_lock.get_mut(&key)? else { return None };
        let result = act(holding);
        if holding.guards == 0 {
            by_lock.remove(&key);
        }
        Some(result)
    }

    pub(super) fn count(&self, part: &Part) -> usize {
        self.with_holding(part, |holding| holding.guards).unwrap_or(0)
    }

    pub(super) fn leave(&self, part: &Part) -> Left {
        let weight = part.weight;
        let left = self.with_holding(part, |holding| {
            holding.guards -= 1;
            holding.writers -= writers_in(weight);
            match (holding.guards, holding.writers) {
                (0, _) => Left::Nobody,
                (_, 0) if weight == WRITE_WEIGHT => Left::OnlyReaders,
                _ => Left::Others,
            }
        });
        left.unwrap_or(Left::Nobody)
    }

    /// Returns whether that was the last writer.
    pub(super) fn stop_writing(&self, part: &Part) -> bool {
        let writers = self.with_holding(part, |holding| {
            holding.writers -= 1;
            holding.writers
        });
        writers.is_none_or(|writers| writers == 0)
    }
}

fn writers_in(weight: u64) -> usize {
    usize::from(weight == WRITE_WEIGHT)
}

/// Lets the owner's other calls go on, however this one ends.
struct Taking<'a> {
    holdings: &'a Holdings,
    key: &'a Key,
    taken: Option<Holding>,
}

impl Drop for Taking<'_> {
    fn drop(&mut self) {
        let mut by_lock = self.holdings.by_lock.lock();
        match self.taken.take() {
            Some(holding) => by_lock.insert(self.key.clone(), Standing::Held(holding)),
            None => by_lock.remove(self.key),
        };
        drop(by_lock);
        self.holdings.on_settled.notify(usize::MAX);
    }
}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Owner").finish_non_exhaustive()
    }
}
