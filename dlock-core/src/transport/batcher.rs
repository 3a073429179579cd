//! The task that feeds one connection. Requests gather while earlier ones are on their way, and
//! while other tasks that are ready run. No timer waits for a batch to fill.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use futures::channel::mpsc::UnboundedReceiver;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};

use super::request::{Batch, Recipient, Request};
use crate::Result;
use crate::protocol::{Failure, batch};
use crate::runtime::Lane;

/// With fewer requests than this, other tasks get to run before a pipeline leaves. tokio would
/// otherwise run this task right after the first of many that one reply has woken.
const FEW_REQUESTS: usize = 8;

/// This many leave in two halves, with a yield between. In one pipeline, the client would be idle
/// while the server works on it, and the server while the client does.
const MANY_REQUESTS: usize = 32;

/// However many requests wait.
const MOST_PIPELINES: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// Requests in one pipeline.
    size: usize,
    /// Pipelines under way. One more may leave if it has at least `worthwhile` requests.
    pipelines: usize,
    worthwhile: usize,
}

impl Limits {
    /// A request that finds no room waits for up to a round trip, and a caller feels that where the
    /// watchdog does not. A `WAIT` blocks its connection, so pipelines that end with one go one at a time.
    pub(crate) fn new(lane: Lane, ends_with_wait: bool) -> Self {
        match lane {
            _ if ends_with_wait => {
                Self { size: 16 * batch::MAX_OPS, pipelines: 1, worthwhile: usize::MAX }
            }
            Lane::Watchdog => {
                Self { size: batch::MAX_OPS, pipelines: 2, worthwhile: batch::MAX_OPS }
            }
            Lane::Foreground => Self { size: 256, pipelines: 4, worthwhile: 24 },
        }
    }
}

/// The requests that wait for room. Those that came together leave together if they fit a pipeline,
/// so that no other request comes between the names of a multi-lock.
struct Backlog {
    batches: VecDeque<Vec<Request>>,
    length: usize,
    recipient: Arc<dyn Recipient>,
}

impl Backlog {
    fn add(&mut self, requests: Vec<Request>, most: usize) {
        self.length += requests.len();
        let mut requests = requests.into_iter();
        while requests.len() > most {
            self.batches.push_back(requests.by_ref().take(most).collect());
        }
        self.batches.push_back(requests.collect());
    }

    fn take(&mut self, most: usize) -> Batch {
        let mut taken = self.batches.pop_front().unwrap_or_default();
        taken.reserve(self.length.min(most).saturating_sub(taken.len()));
        while self.batches.front().is_some_and(|next| taken.len() + next.len() <= most) {
            taken.extend(self.batches.pop_front().into_iter().flatten());
        }
        self.length -= taken.len();
        Batch::new(self.recipient.clone(), taken)
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        drop(self.take(usize::MAX));
    }
}

/// `exchange` answers every request of a batch, and gives an error if the connection has failed.
pub(crate) async fn run<'a>(
    mut batches: UnboundedReceiver<Batch>,
    recipient: Arc<dyn Recipient>,
    limits: Limits,
    exchange: impl Fn(Batch) -> BoxFuture<'a, Result<()>>,
) {
    let mut backlog = Backlog { batches: VecDeque::new(), length: 0, recipient };
    // Few, so all are polled at every wake. `FuturesUnordered` would add a wake to each.
    let mut under_way: Vec<BoxFuture<'a, Result<()>>> = Vec::new();
    let (mut has_yielded, mut is_staggering) = (false, false);
    poll_fn(|context| {
        loop {
            let mut breakdown = None;
            under_way.retain_mut(|it| {
                it.poll_unpin(context)
                    .map(|it| it.map_err(|error| breakdown = Some(error)))
                    .is_pending()
            });
            if let Some(error) = breakdown {
                // Each would otherwise wait out a timeout of its own.
                backlog.take(usize::MAX).fail(&Failure::not_run(error));
            }
            while let Poll::Ready(batch) = batches.poll_next_unpin(context) {
                let Some(mut batch) = batch else { return Poll::Ready(()) };
                backlog.add(std::mem::take(&mut batch.requests), limits.size);
            }

            let is_small =
                (1..FEW_REQUESTS).contains(&backlog.length) && under_way.len() < limits.pipelines;
            has_yielded = is_small && !has_yielded;
            if has_yielded {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            let room = |waiting: usize| {
                if waiting >= limits.worthwhile { MOST_PIPELINES } else { limits.pipelines }
            };
            if under_way.is_empty() && limits.pipelines > 1 && backlog.length >= MANY_REQUESTS {
                under_way.push(exchange(backlog.take((backlog.length / 2).min(limits.size))));
                is_staggering = true;
                continue;
            } else if std::mem::take(&mut is_staggering) {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            let before = under_way.len();
            while backlog.length > 0 && under_way.len() < room(backlog.length) {
                under_way.push(exchange(backlog.take(limits.size)));
            }
            if under_way.len() == before {
                return Poll::Pending;
            }
        }
    })
    .await;
}
