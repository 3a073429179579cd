//! The one rule for a caller's timeout, and what is done before one is reported.

use std::time::Duration;

use super::Handle;
use crate::clock::Instant;
use crate::error::{Reason, Timeout};
use crate::machine::FIRST_ANSWER_GRACE;
use crate::runtime::until;
use crate::{Client, Error, Result};

const MOST_HOLDERS_NAMED: usize = 10;

impl Client {
    /// Gives `wait` a moment past its `deadline` to hear from the server, and no more.
    pub(crate) async fn within<T>(
        &self,
        deadline: Instant,
        wait: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        if deadline == Instant::NEVER {
            return wait.await;
        }
        let limit = self.driver().sleep(deadline + FIRST_ANSWER_GRACE - self.now());
        let silence = || Err(Error::unreachable(Reason::NoAnswer, "no answer within the timeout"));
        until(limit, wait).await.unwrap_or_else(silence)
    }
}

/// Finds out who holds the lock, and sees that the waiter has left the queues of all `handles`.
///
/// B's wait times out, A releases and at once tries again. If B's entry were still on its way off the
/// server, the lock would go to B, and A would find it busy.
pub(super) async fn settle(timeout: &mut Timeout, handles: &[&Handle], deadline: Instant) {
    let (client, busy) = (&handles[0].client, handles.iter().find(|it| *timeout == it.lock.name()));
    let settled = async {
        if let Ok(holders) = busy.unwrap_or(&handles[0]).some_holders().await {
            timeout.holders = holders.into_iter().take(MOST_HOLDERS_NAMED).collect();
        }
        for handle in handles {
            let (driver, queue) = (handle.client.driver(), handle.queue_lock());
            let last = driver.update(|machine, _| machine.fresh_id()).number;
            while driver.read(|machine, now| machine.is_releasing(now, &queue, last)) {
                driver.sleep(Duration::from_millis(1)).await;
            }
        }
        Ok(())
    };
    // The timeout stands, whatever the server does now.
    let _ = client.within(deadline, settled).await;
}
