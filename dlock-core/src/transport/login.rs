//! Credentials that the application provides anew for each connection.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::join_all;
use parking_lot::Mutex;

use crate::error::{Cause, Reason};
use crate::runtime::until;
use crate::settings::CredentialsProvider;
use crate::target::{Address, Credentials};
use crate::{Error, Result, Runtime};

/// A holder may need a new connection within a second or two, or it loses its lock.
const TRY_LAST_ANSWER_AFTER: Duration = Duration::from_millis(100);

pub(super) struct Login {
    provider: CredentialsProvider,
    /// The provider is the user's code, which must never run on the watchdog's thread.
    foreground: Arc<dyn Runtime>,
    limit: Duration,
    /// A quorum's members are independent, and none may be sent the password of another.
    is_quorum: bool,
    /// By member in a quorum. Any other deployment has one, which also serves for a new primary.
    last: Arc<Mutex<BTreeMap<Option<Address>, Credentials>>>,
    /// Those of the latest task, which are `None` once it has started. They are dropped with it.
    questions: Mutex<Weak<Mutex<Option<Vec<Question>>>>>,
}

struct Question {
    server: Address,
    member: Option<Address>,
    answer: oneshot::Sender<Result<Credentials>>,
}

impl Login {
    pub(super) fn new(
        provider: CredentialsProvider,
        foreground: Arc<dyn Runtime>,
        limit: Duration,
        is_quorum: bool,
    ) -> Self {
        let (last, questions) = Default::default();
        Self { provider, foreground, limit, is_quorum, last, questions }
    }

    /// Calls `open` with the provider's answer. If that is slow or fails, the last one is tried first:
    /// a renewal must not depend on the application's runtime or on its store of secrets.
    pub(super) async fn open_with<T, F: Future<Output = Result<T>>>(
        &self,
        runtime: &dyn Runtime,
        server: &Address,
        open: impl Fn(Credentials) -> F,
    ) -> Result<T> {
        let member = self.is_quorum.then(|| server.clone());
        let (send, answer) = oneshot::channel();
        self.ask(Question { server: server.clone(), member: member.clone(), answer: send });
        let answer = self.await_answer(runtime, answer).shared();

        let prompt_answer = until(runtime.sleep(TRY_LAST_ANSWER_AFTER), answer.clone()).await;
        let last = self.last.lock().get(&member).cloned();
        if let Some(last) = last.filter(|_| !matches!(prompt_answer, Some(Ok(_)))) {
            match open(last).await {
                Err(Error::Refused(_)) => {}
                opened => return opened,
            }
        }
        open(answer.await?).await
    }

    /// A runtime may stand still for days while the watchdog opens connections, so at most one task
    /// waits on it, with only the questions that are still wanted.
    fn ask(&self, question: Question) {
        let mut latest = self.questions.lock();
        if let Some(questions) = latest.upgrade()
            && let Some(unasked) = questions.lock().as_mut()
        {
            unasked.retain(|it| !it.answer.is_canceled());
            return unasked.push(question);
        }
        let questions = Arc::new(Mutex::new(Some(vec![question])));
        *latest = Arc::downgrade(&questions);
        drop(latest);

        let (provider, last) = (self.provider.clone(), self.last.clone());
        let (foreground, limit) = (self.foreground.clone(), self.limit);
        let task = async move {
            let provide = async |Question { server, member, answer }| {
                let provided = (provider.0)(&server).await.map_err(|error| {
                    Error::Unreachable(failure(&format!("failed: {error}")).with_source(error))
                });
                if let Ok(credentials) = &provided {
                    last.lock().insert(member, credentials.clone());
                }
                let _ = answer.send(provided);
            };
            let questions = questions.lock().take().unwrap_or_default();
            // Its own runtime's timer: the task may outlive the watchdog, whose timers then panic.
            until(foreground.sleep(limit), join_all(questions.into_iter().map(provide))).await;
        };
        self.foreground.spawn(task.boxed());
    }

    async fn await_answer(
        &self,
        runtime: &dyn Runtime,
        answer: oneshot::Receiver<Result<Credentials>>,
    ) -> Result<Credentials> {
        let limit = self.limit;
        until(runtime.sleep(limit), answer).await.and_then(Result::ok).unwrap_or_else(|| {
            Err(Error::Unreachable(failure(&format!("gave no answer within {limit:?}"))))
        })
    }
}

fn failure(how: &str) -> Cause {
    Cause::new(Reason::Provider, format!("the provider of credentials {how}"))
}
