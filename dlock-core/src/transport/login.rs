//! Credentials that the application provides anew for each connection.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use parking_lot::Mutex;

use crate::error::{Cause, Reason};
use crate::runtime::until;
use crate::settings::CredentialsProvider;
use crate::target::Credentials;
use crate::{Error, Result, Runtime};

/// A holder may need a new connection within a second or two, or it loses its lock.
const TRY_LAST_ANSWER_AFTER: Duration = Duration::from_millis(100);

pub(super) struct Login {
    provider: CredentialsProvider,
    /// The provider is the user's code, which must never run on the watchdog's thread.
    foreground: Arc<dyn Runtime>,
    limit: Duration,
    last: Arc<Mutex<Option<Credentials>>>,
}

impl Login {
    pub(super) fn new(
        provider: CredentialsProvider,
        foreground: Arc<dyn Runtime>,
        limit: Duration,
    ) -> Self {
        Self { provider, foreground, limit, last: Arc::default() }
    }

    /// Calls `open` with the provider's answer. If that is slow or fails, the last one is tried first:
    /// a renewal must not depend on the application's runtime or on its store of secrets.
    pub(super) async fn open_with<T, F: Future<Output = Result<T>>>(
        &self,
        runtime: &dyn Runtime,
        open: impl Fn(Credentials) -> F,
    ) -> Result<T> {
        let answer = self.ask(runtime).shared();
        let prompt_answer = until(runtime.sleep(TRY_LAST_ANSWER_AFTER), answer.clone()).await;
        let last = self.last.lock().clone().filter(|_| !matches!(prompt_answer, Some(Ok(_))));
        if let Some(last) = last {
            match open(last).await {
                Err(Error::Refused(_)) => {}
                opened => return opened,
            }
        }
        open(answer.await?).await
    }

    async fn ask(&self, runtime: &dyn Runtime) -> Result<Credentials> {
        let (send, answer) = oneshot::channel();
        let (provider, last, limit) = (self.provider.clone(), self.last.clone(), self.limit);
        let providing = async move {
            let answer = (provider.0)().await;
            if let Ok(credentials) = &answer {
                *last.lock() = Some(credentials.clone());
            }
            let _ = send.send(answer);
        };
        // Its own runtime's timer: the task may outlive the watchdog, whose timers then panic.
        self.foreground.spawn(until(self.foreground.sleep(limit), providing).map(drop).boxed());

        let failure =
            |how| Cause::new(Reason::Provider, format!("the provider of credentials {how}"));
        Err(Error::Unreachable(match until(runtime.sleep(limit), answer).await {
            Some(Ok(Ok(credentials))) => return Ok(credentials),
            Some(Ok(Err(error))) => failure(format!("failed: {error}")).with_source(error),
            Some(Err(_)) | None => failure(format!("gave no answer within {limit:?}")),
        }))
    }
}
