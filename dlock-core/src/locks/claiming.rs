//! The future of one request to the machine. It is written by hand so that it needs no box.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::Guard;
use super::held::Part;
use crate::machine::{Claim, Request};
use crate::{Client, Result, telemetry};

/// Dropping it withdraws the request, or releases its grant.
pub(super) struct Claiming {
    client: Client,
    request: Request,
    claim: Option<Arc<Claim>>,
}

impl Claiming {
    pub(super) fn new(client: Client, request: Request) -> Self {
        Self { client, request, claim: None }
    }

    fn withdraw(&mut self) {
        if let Some(claim) = self.claim.take() {
            self.client.driver().update(|machine, now| machine.handle_release(now, &claim, None));
        }
    }
}

impl Future for Claiming {
    type Output = Result<Option<Guard>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            let Self { client, request, claim } = &mut *self;
            let ask = || {
                client.driver().update(|machine, now| machine.handle_request(now, request.clone()))
            };
            let Some(hold) = ready!(claim.get_or_insert_with(ask).poll_verdict(context))? else {
                return Poll::Ready(Ok(None));
            };
            if let Some(claim) = claim.take_if(|claim| claim.valid_until(client.now()).is_some()) {
                telemetry::acquired(&request.lock, hold.token, hold.since - claim.asked_at);
                let part = Part { client: client.clone(), claim, hold };
                return Poll::Ready(Ok(Some(Guard::new(part, request.spec.weight))));
            }
            // The task was not polled for a whole lease, and asks again.
            self.withdraw();
        }
    }
}

impl Drop for Claiming {
    fn drop(&mut self) {
        self.withdraw();
    }
}
