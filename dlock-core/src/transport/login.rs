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

    /// The provider's answer. If it has none, its last one and why that has to do: a renewal must
    /// not depend on the application's runtime or on its store of secrets.
    pub(super) async fn ask(&self, runtime: &dyn Runtime) -> Result<(Credentials, Option<Error>)> {
        let (send, answer) = oneshot::channel();
        let (provider, last) = (self.provider.clone(), self.last.clone());
        let providing = async move {
            let answer = (provider.0)().await;
            if let Ok(credentials) = &answer {
                *last.lock() = Some(credentials.clone());
            }
            let _ = send.send(answer);
        };
        self.foreground.spawn(until(runtime.sleep(self.limit), providing).map(drop).boxed());

        let patience = if self.last.lock().is_some() { self.limit / 2 } else { self.limit };
        let failure =
            |how| Cause::new(Reason::Provider, format!("the provider of credentials {how}"));
        let cause = match until(runtime.sleep(patience), answer).await {
            Some(Ok(Ok(credentials))) => return Ok((credentials, None)),
            Some(Ok(Err(error))) => failure(format!("failed: {error}")).with_source(error),
            Some(Err(_)) | None => failure(format!("gave no answer within {patience:?}")),
        };
        let error = Error::Unreachable(cause);
        match self.last.lock().clone() {
            Some(credentials) => Ok((credentials, Some(error))),
            None => Err(error),
        }
    }
}
