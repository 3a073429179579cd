//! Requests that a caller awaits itself, outside the machine.

use super::Driver;
use crate::backend::Value;
use crate::clock::{Instant, back_off};
use crate::machine::Lane;
use crate::net::{Call, Job};
use crate::protocol::{Answer, Failure, Op, Outcome};
use crate::{Error, Result};

impl Driver {
    /// Runs an operation that is safe to repeat.
    pub(crate) async fn run_op(&self, op: &Op) -> Result<Answer> {
        let attempt = || async {
            let (job, ballot) = Job::op(op.clone());
            self.router.send(Lane::Foreground, vec![job]);
            match ballot.await.0 {
                Answer { outcome: Outcome::Failed(failure), .. } => Err(failure),
                answer => Ok(answer),
            }
        };
        self.retry(true, attempt).await
    }

    /// Runs a call. One that is not `repeatable` is only tried again if it certainly did not run.
    pub(crate) async fn run_call(&self, call: &Call, repeatable: bool) -> Result<Value> {
        let attempt = || {
            let (job, reply) = Job::call(call.clone());
            self.router.send(Lane::Foreground, vec![job]);
            reply
        };
        self.retry(repeatable, attempt).await
    }

    /// Tries until the connect timeout has passed since the first failure.
    pub(crate) async fn retry<T, F>(&self, repeatable: bool, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let (mut failures, mut gives_up_at) = (0, Instant::NEVER);
        loop {
            if self.state.lock().machine.is_closed() {
                return Err(Error::ShutDown);
            }
            let Failure { error, may_have_run } = match attempt().await {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            let now = self.context.now();
            gives_up_at = gives_up_at.min(now + self.context.settings.connect_timeout);
            if !error.is_transient() || (may_have_run && !repeatable) || now >= gives_up_at {
                return Err(error);
            }
            failures += 1;
            self.sleep(back_off(failures)).await;
        }
    }
}
