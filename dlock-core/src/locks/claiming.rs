//! The future of one request to the machine. It is written by hand so that it needs no box.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::Guard;
use super::held::Part;
use crate::clock::Instant;
use crate::machine::{Claim, Request};
use crate::telemetry::{self, Attempt};
use crate::{Client, Result};

/// Dropping it withdraws the request, or releases its grant.
pub(super) struct Claiming {
    client: Client,
    request: Request,
    claim: Option<Arc<Claim>>,
    /// From the first poll until the outcome has been reported.
    asked_at: Option<Instant>,
}

impl Claiming {
    pub(super) fn new(client: Client, request: Request) -> Self {
        Self { client, request, claim: None, asked_at: None }
    }

    /// Gives each client's machine its requests in one step, so that no other task's come between.
    pub(super) fn ask_together(all: &mut [Self]) -> Result<()> {
        for of_one_client in all.chunk_by_mut(|a, b| a.client.is(&b.client)) {
            let driver = of_one_client[0].client.driver().clone();
            driver.refuse_if_inherited()?;
            driver.update(|machine, now| {
                for Self { request, claim, .. } in of_one_client {
                    *claim = Some(machine.handle_request(now, request.clone()));
                }
            });
        }
        Ok(())
    }

    fn withdraw(&mut self) {
        if let Some(claim) = self.claim.take().filter(|_| !self.client.driver().is_inherited()) {
            self.client.driver().update(|machine, now| machine.handle_release(now, &claim, None));
        }
    }

    fn poll_guard(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Guard>>> {
        self.client.driver().refuse_if_inherited()?;
        loop {
            let Self { client, request, claim, asked_at } = self;
            let ask = || {
                client.driver().update(|machine, now| machine.handle_request(now, request.clone()))
            };
            let asked = claim.get_or_insert_with(ask);
            if asked_at.replace(asked_at.unwrap_or(asked.asked_at)).is_none() {
                telemetry::waiting(&request.lock);
            }
            let Some(hold) = ready!(asked.poll_verdict(context))? else {
                return Poll::Ready(Ok(None));
            };
            if let Some(claim) = claim.take_if(|claim| claim.valid_until(client.now()).is_some()) {
                let part =
                    Part { client: client.clone(), claim, hold, weight: request.spec.weight };
                return Poll::Ready(Ok(Some(Guard::new(part))));
            }
            // The task was not polled for a whole lease, and asks again.
            self.withdraw();
        }
    }

    fn report(&mut self, attempt: &Attempt<'_>, ended_at: Option<Instant>) {
        if let Some(asked_at) = self.asked_at.take() {
            telemetry::waited(
                &self.request.lock,
                attempt,
                ended_at.unwrap_or_else(|| self.client.now()) - asked_at,
            );
        }
    }
}

impl Future for Claiming {
    type Output = Result<Option<Guard>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(self.poll_guard(context));
        match &result {
            Ok(Some(guard)) => self.report(
                &Attempt::Acquired { token: guard.token() },
                Some(guard.held.parts[0].hold.since),
            ),
            Ok(None) => self.report(&Attempt::Busy, None),
            Err(error) => self.report(&Attempt::Failed(error), None),
        }
        Poll::Ready(result)
    }
}

impl Drop for Claiming {
    fn drop(&mut self) {
        self.withdraw();
        self.report(&Attempt::Cancelled, None);
    }
}
