//! Noticing that a latch has changed.

use std::sync::Arc;
use std::time::Duration;

use event_listener::Event;

use super::handle::Handle;
use super::latch::{Latch, Reading};
use crate::Result;
use crate::runtime::until;

/// Covers a lost wake-up, and notices expiry.
const POLL_EVERY: Duration = Duration::from_secs(1);

impl Latch {
    /// Is ready once the latch is at zero, or is no longer as `setter` set it. All of a client's
    /// waiters on one latch share one poll.
    pub(super) async fn changed_from(&self, setter: Option<Vec<u8>>) -> Result<Reading> {
        let key = (self.handle.lock.key.clone(), setter.clone());
        self.handle.client.latch_watches().join(key, self.clone().watch(setter)).await
    }

    async fn watch(self, watched: Option<Vec<u8>>) -> Result<Reading> {
        let Handle { client, lock, .. } = &self.handle;
        let (driver, hint) = (client.driver(), Arc::new(Event::new()));
        let mut heard_at = client.now();
        loop {
            let (hinted, asked_at) = (hint.listen(), client.now());
            match self.read().await {
                Ok(Some((1.., setter))) if Some(&setter) == watched.as_ref() => {}
                Ok(None) if watched.is_none() => {}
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
