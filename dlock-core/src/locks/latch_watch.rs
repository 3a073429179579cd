//! Noticing that a latch has changed.

use std::sync::Arc;
use std::time::Duration;

use event_listener::Event;
use foldhash::HashMap;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};

use super::handle::Handle;
use super::latch::{Latch, Reading};
use crate::Result;
use crate::runtime::until;

/// Covers a lost wake-up, and notices expiry.
const POLL_EVERY: Duration = Duration::from_secs(1);

type Watch = BoxFuture<'static, Result<Reading>>;
/// The latch's key, and the id of the setting that is watched.
type WatchKey = (Box<str>, Option<Vec<u8>>);

/// All of a client's waiters on one latch share one poll.
#[derive(Default)]
pub(crate) struct LatchWatches(parking_lot::Mutex<HashMap<WatchKey, WeakShared<Watch>>>);

impl Latch {
    pub(super) fn shared_watch(&self, setter: Option<Vec<u8>>) -> Shared<Watch> {
        let key = (self.handle.lock.key.clone(), setter);
        let mut watches = self.handle.client.latch_watches().0.lock();
        watches.get(&key).and_then(WeakShared::upgrade).unwrap_or_else(|| {
            let watch = Listed { latch: self.clone(), key: key.clone() }.watch().boxed().shared();
            watches.extend(watch.downgrade().map(|weak| (key, weak)));
            watch
        })
    }
}

/// A watch that is in its client's list for as long as it runs.
struct Listed {
    latch: Latch,
    key: WatchKey,
}

impl Listed {
    /// Is ready once the latch is at zero, or is no longer the setting that is watched.
    async fn watch(self) -> Result<Reading> {
        let Handle { client, lock, .. } = &self.latch.handle;
        let (driver, hint) = (client.driver(), Arc::new(Event::new()));
        let mut heard_at = client.now();
        loop {
            let (hinted, asked_at) = (hint.listen(), client.now());
            match self.latch.read().await {
                Ok(Some((1.., setter))) if Some(&setter) == self.key.1.as_ref() => {}
                Ok(None) if self.key.1.is_none() => {}
                Err(error)
                    if error.is_transient()
                        && client.now() - heard_at < driver.settings.outage_tolerance =>
                {
                    continue;
                }
                changed => return changed,
            }
            heard_at = asked_at;
            driver.watch_latch(lock, asked_at, hint.clone());
            until(driver.sleep(POLL_EVERY), hinted).await;
        }
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.latch.handle.client.latch_watches().0.lock().remove(&self.key);
    }
}
