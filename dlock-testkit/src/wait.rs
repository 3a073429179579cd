use std::{
    thread,
    time::{Duration, Instant},
};

use crate::{Error, Result};

/// The limit on the kit's own waits: generous, since only a failure ever reaches it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// Polls `check` until it gives `Ok(true)`, or fails after `limit` with an error that names `what`.
///
/// An error from `check` counts as "not yet", since servers in transition refuse many things.
pub fn wait_until(
    what: &str,
    limit: Duration,
    mut check: impl FnMut() -> Result<bool>,
) -> Result<()> {
    wait_for(what, limit, || Ok(check()?.then_some(())))
}

/// Like [`wait_until`], for a check that produces a value.
pub(crate) fn wait_for<T>(
    what: &str,
    limit: Duration,
    mut check: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let started = Instant::now();
    loop {
        let cause = match check() {
            Ok(Some(value)) => return Ok(value),
            Ok(None) => None,
            Err(error) => Some(Box::new(error)),
        };
        let waited = started.elapsed();
        if waited >= limit {
            return Err(Error::TimedOut { what: what.to_owned(), limit, cause });
        }
        thread::sleep((waited / 8).clamp(Duration::from_millis(1), Duration::from_millis(25)));
    }
}
