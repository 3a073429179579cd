//! What is behind `Acquire` and `TryAcquire`: options until the first poll, and then a request.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tracing::instrument::Instrumented;
use tracing::{Instrument, Span};

use super::claiming::Claiming;
use super::handle::{Handle, Options, WaitUntil};
use super::multi::{self, Member};
use super::write::check_body;
use super::{Guard, Pool, timeout};
use crate::clock::Instant;
use crate::protocol::fence::Body;
use crate::{Error, Result};

pub(super) enum Subject {
    One(Handle),
    Many(Arc<[Member]>),
    Any(Pool),
    Invalid(Error),
}

impl Subject {
    /// There is at least one.
    fn handles(&self) -> Result<Vec<&Handle>> {
        Ok(match self {
            Self::One(handle) => vec![handle],
            Self::Many(members) => members.iter().map(|member| &member.handle).collect(),
            Self::Any(pool) => [&pool.queue].into_iter().chain(&*pool.resources).collect(),
            Self::Invalid(error) => return Err(error.clone()),
        })
    }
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
    fn start(self) -> Attempt {
        let wait_until = self.insists.then_some(Instant::NEVER);
        let is_plain =
            self.options.max_hold.is_none() && (!self.insists || self.timeout == Duration::MAX);
        match self.subject {
            Subject::One(handle) if is_plain && handle.is_direct(&self.options) => {
                if let Err(error) = handle.check(&self.options) {
                    return Attempt::failed(error);
                }
                let (span, mode) = (span(&handle), handle.mode(&self.options, wait_until));
                Attempt::Direct(
                    handle.into_request(&self.options, mode, wait_until).instrument(span),
                )
            }
            _ => Attempt::Boxed(self.run().boxed()),
        }
    }

    async fn run(self) -> Result<Option<Guard>> {
        let (handles, options) = (self.subject.handles()?, &self.options);
        handles.iter().try_for_each(|handle| handle.check(options))?;
        let (first, client) = (handles[0], &handles[0].client);
        let wait_until = (!self.timeout.is_zero()).then(|| client.now() + self.timeout);
        match self.take(first, wait_until).instrument(span(first)).await {
            Ok(Some(guard)) => {
                options.max_hold.into_iter().for_each(|most| guard.limit_to(most));
                guard.link_parts();
                Ok(Some(guard))
            }
            Err(Error::TimedOut(mut timeout)) => {
                timeout::settle(&mut timeout, &handles, wait_until.unwrap_or(client.now())).await;
                Err(Error::TimedOut(timeout))
            }
            other => other,
        }
    }

    async fn take(&self, first: &Handle, wait_until: WaitUntil) -> Result<Option<Guard>> {
        let (mut options, deadline) = (self.options.clone(), wait_until.unwrap_or(Instant::NEVER));
        // A max_hold starts anew with the guard, and must not end the holds on the way to it.
        if !matches!(&self.subject, Subject::One(handle) if !handle.lock.kind.is_foreign()) {
            options.max_hold = options.max_hold.map(|most| most.max(first.client.lease()));
        }
        let options = &options;
        // The single attempts and the releases of these have no deadline of their own.
        let guard = match &self.subject {
            Subject::Many(members) => {
                first.client.within(deadline, multi::take(members, options, wait_until)).await
            }
            Subject::Any(pool) => {
                first.client.within(deadline, pool.take(options, wait_until)).await
            }
            _ => first.take(options, wait_until).await,
        }?;
        if guard.is_none() && self.insists { Err(first.lock.timed_out()) } else { Ok(guard) }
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

    /// Has `body` sent with the request, if that is for a single lock of dlock's own.
    pub(super) fn read_ahead(&mut self, body: &Arc<Body>) -> Result<()> {
        let Self::Planned(Plan { subject, options, .. }) = self else { return Ok(()) };
        let locks: Vec<_> = subject.handles()?.iter().map(|it| (&it.client, &*it.lock)).collect();
        check_body(body, &locks)?;
        if matches!(subject, Subject::One(handle) if handle.is_direct(options)) {
            options.first_read = Some(body.clone());
        }
        Ok(())
    }

    pub(super) fn into_member(self) -> Result<Member> {
        match self {
            Self::Planned(Plan { subject: Subject::Invalid(error), .. }) => Err(error),
            Self::Planned(Plan { subject: Subject::One(handle), options, timeout, .. })
                if options.is_default() && timeout == Duration::MAX =>
            {
                Ok(Member { handle, weight: options.weight, limit: options.limit })
            }
            _ => Err(Error::bad_input(
                "a multi-lock joins requests for single locks, with no options; set those on the multi-lock",
            )),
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
