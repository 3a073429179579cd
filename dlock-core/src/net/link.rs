//! The task that feeds one server from one lane. Jobs gather while earlier ones are on their way,
//! and that is all the batching there is: no timer ever holds one back.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use futures::StreamExt;
use futures::channel::mpsc::UnboundedReceiver;
use futures::stream::FuturesUnordered;

use super::flight::Runway;
use super::health::Health;
use super::job::{Job, Parcel};
use super::listener::Listener;
use crate::machine::Lane;
use crate::protocol::{Failure, batch};

/// With two, the server works on one while the client works on the other.
const FLIGHTS: usize = 2;
/// How many may be on their way if each of them is full.
const FULL_FLIGHTS: usize = 16;
const FOREGROUND_FLIGHT_JOBS: usize = 256;

/// Jobs that wait for room, and a count of the flights that have left.
struct Queue<'a> {
    health: &'a Health,
    jobs: VecDeque<Job>,
    flights: usize,
}

impl<'a> Queue<'a> {
    fn new(health: &'a Health) -> Self {
        Self { health, jobs: VecDeque::new(), flights: 0 }
    }

    fn take(&mut self, most: usize) -> Parcel {
        Parcel::new(&self.health.context, self.jobs.drain(..most.min(self.jobs.len())).collect())
    }

    /// The next flight, if there is room for it. A `WAIT` blocks its connection, so flights that
    /// end with one go one at a time.
    fn next_flight(&mut self, lane: Lane, is_confirmed: bool) -> Option<Parcel> {
        let (size, room) = match lane {
            _ if is_confirmed => (batch::MAX_OPS * FULL_FLIGHTS, 1),
            Lane::Watchdog => (batch::MAX_OPS, FULL_FLIGHTS),
            Lane::Foreground => (FOREGROUND_FLIGHT_JOBS, FULL_FLIGHTS),
        };
        let room = if self.jobs.len() >= size { room } else { room.min(FLIGHTS) };
        (!self.jobs.is_empty() && self.flights < room).then(|| {
            self.flights += 1;
            self.take(size)
        })
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        drop(self.take(usize::MAX));
    }
}

pub(super) async fn run(
    health: Arc<Health>,
    listener: Arc<Listener>,
    lane: Lane,
    mut parcels: UnboundedReceiver<Parcel>,
) {
    // The second is only used where replicas must confirm, by jobs that must not wait for them.
    let runways = [true, false].map(|confirms| Runway::new(&health, &listener, lane, confirms));
    let mut queues = [Queue::new(&health), Queue::new(&health)];
    let mut flights = FuturesUnordered::new();

    poll_fn(|context| {
        loop {
            while let Poll::Ready(Some((index, breakdown))) = flights.poll_next_unpin(context) {
                let queue: &mut Queue<'_> = &mut queues[index];
                queue.flights -= 1;
                if let Some(error) = breakdown {
                    // Each would otherwise wait out a timeout of its own.
                    queue.take(usize::MAX).fail(&Failure::not_run(error));
                }
            }

            let has_replicas = health.required_replicas() > 0;
            while let Poll::Ready(parcel) = parcels.poll_next_unpin(context) {
                let Some(mut parcel) = parcel else { return Poll::Ready(()) };
                for job in parcel.jobs.drain(..) {
                    let skips = has_replicas && job.skips_confirmation(queues[0].flights > 0);
                    queues[usize::from(skips)].jobs.push_back(job);
                }
            }

            let in_flight = flights.len();
            for (index, (queue, runway)) in queues.iter_mut().zip(&runways).enumerate() {
                while let Some(parcel) = queue.next_flight(lane, has_replicas && index == 0) {
                    flights.push(async move { (index, runway.fly(parcel).await.err()) });
                }
            }
            if flights.len() == in_flight {
                return Poll::Pending;
            }
        }
    })
    .await;
}
