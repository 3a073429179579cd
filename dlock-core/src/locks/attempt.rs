//! What is behind `Acquire` and `TryAcquire`: options until the first poll, and then a request.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tracing::instrument::Instrumented;
use tracing::{Instrument, Span};

use super::claiming::Claiming;
use super::site::{Patience, Site, Wish};
use super::{Guard, MultiLock};
use crate::clock::Instant;
use crate::{Error, Result};

pub(super) enum Subject {
    One(Site),
    Many(MultiLock),
    Invalid(Error),
}

pub(super) struct Plan {
    subject: Subject,
    pub(super) wish: Wish,
    /// Zero is one attempt.
    pub(super) timeout: Duration,
    /// Whether "busy" is an error.
    insists: bool,
}

impl Plan {
    fn patience(&self) -> Patience {
        let site = match &self.subject {
            Subject::One(site) => site,
            Subject::Many(multi) => multi.first()?,
            Subject::Invalid(_) => return None,
        };
        match self.timeout {
            Duration::ZERO => None,
            Duration::MAX => Some(Instant::NEVER),
            timeout => Some(site.client.now() + timeout),
        }
    }

    fn start(self) -> Attempt {
        let patience = self.patience();
        match self.subject {
            Subject::One(site)
                if site.is_direct(&self.wish) && (patience.is_some() || !self.insists) =>
            {
                if let Err(error) = site.check(&self.wish) {
                    return Attempt::failed(error);
                }
                let (span, manner) = (span(&site), site.manner(&self.wish, patience));
                Attempt::Direct(site.into_request(&self.wish, manner, patience).instrument(span))
            }
            _ => Attempt::Boxed(self.run(patience).boxed()),
        }
    }

    async fn run(self, patience: Patience) -> Result<Option<Guard>> {
        let Self { subject, wish, insists, .. } = self;
        let (guard, first) = match &subject {
            Subject::One(site) => {
                site.check(&wish)?;
                (site.take(&wish, patience).instrument(span(site)).await?, site)
            }
            Subject::Many(multi) => {
                let first = multi.check(&wish)?;
                (multi.take(&wish, patience).instrument(span(first)).await?, first)
            }
            Subject::Invalid(error) => return Err(error.clone()),
        };
        if guard.is_none() && insists { Err(first.lock.timed_out()) } else { Ok(guard) }
    }
}

fn span(site: &Site) -> Span {
    tracing::debug_span!(target: "dlock", "acquire", name = ?site.lock.name())
}

/// A plan until it is first polled.
pub(super) enum Attempt {
    Planned(Plan),
    Direct(Instrumented<Claiming>),
    Boxed(BoxFuture<'static, Result<Option<Guard>>>),
    Finished,
}

impl Attempt {
    pub(super) fn new(subject: Subject, wish: Wish, timeout: Duration) -> Self {
        Self::Planned(Plan { subject, wish, timeout, insists: !timeout.is_zero() })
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
