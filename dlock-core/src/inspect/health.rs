//! Whether a lock could be granted now.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use crate::backend::Command;
use crate::driver::Call;
use crate::error::Reason;
use crate::runtime::until;
use crate::{Client, Error, Result};

/// Readiness.
impl Client {
    /// `Ok` only if a lock could be granted right now, and otherwise why not. It is for a readiness
    /// probe, and answers within the response timeout.
    ///
    /// It asks every primary, or a quorum's members, and then takes and releases a lock of its own,
    /// since only that shows a full server or a missing permission.
    ///
    /// ```
    /// # use dlock_core as dlock;
    /// # async fn example(locks: dlock::Client) {
    /// let status = if locks.health().await.is_ok() { 200 } else { 503 };
    /// # }
    /// ```
    pub async fn health(&self) -> Result<()> {
        let limit = self.driver().settings.response_timeout;
        let silence =
            || Err(Error::unreachable(Reason::NoAnswer, format!("no answer within {limit:?}")));
        until(self.driver().sleep(limit), self.check_health()).await.unwrap_or_else(silence)
    }

    async fn check_health(&self) -> Result<()> {
        let driver = self.driver();
        driver.await_servers().await?;
        let check = async |address| {
            driver.call_server(&address, Call::read(Command::new("TIME"))).await?;
            driver.server_state(&address).await.grants
        };
        let mut checks: FuturesUnordered<_> = driver.addresses().into_iter().map(check).collect();
        let (mut missing, mut error) = (driver.majority(), None);
        // A quorum does not wait for a member that it can do without.
        while let Some(checked) = checks.next().await {
            match checked {
                Ok(()) if missing == 1 => return self.take_scratch_lock().await,
                Ok(()) => missing -= 1,
                Err(cause) => error = Some(cause),
            }
        }
        Err(error.unwrap_or(Error::ShutDown))
    }

    async fn take_scratch_lock(&self) -> Result<()> {
        let id = self.driver().update(|machine, _| machine.fresh_id());
        let name = format!("dlock-health:{}:{}", id.client.escape_ascii(), id.number);
        self.mutex(name).lock().timeout(Duration::ZERO).label("health").await?.release().await
    }
}
