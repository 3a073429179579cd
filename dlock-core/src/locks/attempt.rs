//! What is behind `Acquire` and `TryAcquire`: options until the first poll, and then a request.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tracing::instrument::Instrumented;
use tracing::{Instrument, Span};

use super::claiming::Claiming;
use super::handle::{Handle, Options, WaitUntil};
use super::{Guard, MultiLock};
use crate::clock::Instant;
use crate::{Error, Result};

pub(super) enum Subject {
    One(Handle),
    Many(MultiLock),
    Invalid(Error),
}

pub(super) struct Plan {
    subject: Subject,
    pub(super) options: Options,
    /// Zero is one attempt.
    pub(super) timeout: Duration,
    /// Whether "busy" is an error.
    insists: bool,
}

impl Plan {
    fn wait_until(&self) -> WaitUntil {
        let handle = match &self.subject {
            Subject::One(handle) => handle,
            Subject::Many(multi) => multi.first()?,
            Subject::Invalid(_) => return None,
        };
        match self.timeout {
            Duration::ZERO => None,
            Duration::MAX => Some(Instant::NEVER),
            timeout => Some(handle.client.now() + timeout),
        }
    }

    fn start(self) -> Attempt {
        let wait_until = self.wait_until();
        match self.subject {
            Subject::One(handle)
                if handle.is_direct(&self.options) && (wait_until.is_some() || !self.insists) =>
            {
                if let Err(error) = handle.check(&self.options) {
                    return Attempt::failed(error);
                }
                let (span, mode) = (span(&handle), handle.mode(&self.options, wait_until));
                Attempt::Direct(
                    handle.into_request(&self.options, mode, wait_until).instrument(span),
                )
            }
            _ => Attempt::Boxed(self.run(wait_until).boxed()),
        }
    }

    async fn run(self, wait_until: WaitUntil) -> Result<Option<Guard>> {
        let Self { subject, options, insists, .. } = self;
        let (guard, first) = match &subject {
            Subject::One(handle) => {
                handle.check(&options)?;
                (handle.take(&options, wait_until).instrument(span(handle)).await?, handle)
            }
            Subject::Many(multi) => {
                let first = multi.check(&options)?;
                (multi.take(&options, wait_until).instrument(span(first)).await?, first)
            }
            Subject::Invalid(error) => return Err(error.clone()),
        };
        if guard.is_none() && insists { Err(first.lock.timed_out()) } else { Ok(guard) }
    }
}

fn span(handle: &Handle) -> Span {
    tracing::debug_span!(target: "dlock", "acquire", name = ?handle.lock.name())
}

/// A plan until it is first polled.
pub(super) enum Attempt {
    Planned(Plan),
    Direct(Instrumented<Claiming>),
    Boxed(BoxFuture<'static, Result<Option<Guard>>>),
    Finished,
}

impl Attempt {
    pub(super) fn new(subject: Subject, options: Options, timeout: Duration) -> Self {
        Self::Planned(Plan { subject, options, timeout, insists: !timeout.is_zero() })
    }

    fn failed(error: Error) -> Self {
        Self::Boxed(Box::pin(async { Err(error) }))
    }

    pub(super) fn change(&mut self, change: impl FnOnce(&mut Plan)) {
        match self {
            Self::Planned(plan) => change(plan),
            _ => {
                *self =
                    Self::failed(Error::bad_input("options must be set before the lock is awaited"))
            }
        }
    }

    pub(super) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Guard>>> {
        if matches!(self, Self::Planned(_))
            && let Self::Planned(plan) = std::mem::replace(self, Self::Finished)
        {
            *self = plan.start();
        }
        let result = ready!(match self {
            Self::Direct(claiming) => claiming.poll_unpin(context),
            Self::Boxed(future) => future.poll_unpin(context),
            Self::Planned(_) | Self::Finished => Poll::Pending,
        });
        *self = Self::Finished;
        Poll::Ready(result)
    }
}
