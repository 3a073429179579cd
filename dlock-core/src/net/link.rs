//! The task that feeds one server from one lane. Jobs gather while earlier ones are on their way,
//! and while other tasks that are ready run. No timer waits for a batch to fill.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::channel::mpsc::UnboundedReceiver;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};

use super::flight::Runway;
use super::health::Health;
use super::job::{Confirmation, Job, Parcel};
use super::listener::Listener;
use crate::Result;
use crate::machine::Lane;
use crate::protocol::{Failure, batch};

/// With two, the server works on one while the client works on the other.
const FLIGHTS: usize = 2;
/// How many may be on their way if each of them is full.
const FULL_FLIGHTS: usize = 16;
/// With fewer jobs than this, other tasks get to run before a flight leaves. tokio would otherwise
/// run the link right after the first of many that one reply has woken.
const FEW_JOBS: usize = 8;
const FOREGROUND_FLIGHT_JOBS: usize = 256;
/// How long a dropped guard's release waits for a confirmed flight to ride with. After that it goes
/// ahead unconfirmed, and has to be sent a second time.
const RIDER_PATIENCE: Duration = Duration::from_millis(10);

/// One connection's flights, and the jobs that wait for room.
struct Queue<'a> {
    runway: &'a Runway<'a>,
    jobs: VecDeque<Job>,
    /// Few, so all are polled at every wake. `FuturesUnordered` would add a wake to each.
    flights: Vec<BoxFuture<'a, Result<()>>>,
}

impl<'a> Queue<'a> {
    fn new(runway: &'a Runway<'a>) -> Self {
        Self { runway, jobs: VecDeque::new(), flights: Vec::new() }
    }

    fn take(&mut self, most: usize) -> Parcel {
        let jobs = self.jobs.drain(..most.min(self.jobs.len())).collect();
        Parcel::new(&self.runway.health.context, jobs)
    }

    fn poll_flights(&mut self, context: &mut Context<'_>) {
        let mut breakdown = None;
        self.flights.retain_mut(|flight| {
            let landing = flight.poll_unpin(context);
            landing.map(|result| result.map_err(|error| breakdown = Some(error))).is_pending()
        });
        if let Some(error) = breakdown {
            // Each would otherwise wait out a timeout of its own.
            self.take(usize::MAX).fail(&Failure::not_run(error));
        }
    }

    /// Starts flights while there is room, and returns whether it started any. A `WAIT` blocks its
    /// connection, so flights that end with one go one at a time.
    fn launch(&mut self, ends_with_wait: bool) -> bool {
        let (size, most) = match self.runway.lane {
            _ if ends_with_wait => (batch::MAX_OPS * FULL_FLIGHTS, 1),
            Lane::Watchdog => (batch::MAX_OPS, FULL_FLIGHTS),
            Lane::Foreground => (FOREGROUND_FLIGHT_JOBS, FULL_FLIGHTS),
        };
        let room = |jobs: usize| if jobs >= size { most } else { most.min(FLIGHTS) };
        let before = self.flights.len();
        while !self.jobs.is_empty() && self.flights.len() < room(self.jobs.len()) {
            let parcel = self.take(size);
            self.flights.push(self.runway.fly(parcel).boxed());
        }
        self.flights.len() > before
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
    let runways = [true, false].map(|confirms| Runway::new(&health, &listener, lane, confirms));
    // The express is only used where replicas must confirm, by jobs that must not wait for them.
    let [mut main, mut express] = runways.each_ref().map(Queue::new);
    let (mut riders, mut rider_timer) = (Parcel::new(&health.context, Vec::new()), None);
    let mut has_yielded = false;

    poll_fn(|context| {
        loop {
            main.poll_flights(context);
            express.poll_flights(context);

            let has_replicas = health.required_replicas() > 0;
            while let Poll::Ready(parcel) = parcels.poll_next_unpin(context) {
                let Some(mut parcel) = parcel else { return Poll::Ready(()) };
                for job in parcel.jobs.drain(..) {
                    match job.confirmation() {
                        Confirmation::Unwanted if has_replicas => express.jobs.push_back(job),
                        Confirmation::Optional if has_replicas => riders.jobs.push(job),
                        _ => main.jobs.push_back(job),
                    }
                }
            }

            if !riders.jobs.is_empty() {
                let start_timer = || health.context.runtime(lane).sleep(RIDER_PATIENCE);
                if main.flights.is_empty() {
                    main.jobs.extend(riders.jobs.drain(..));
                    rider_timer = None;
                } else if rider_timer.get_or_insert_with(start_timer).poll_unpin(context).is_ready()
                {
                    express.jobs.extend(riders.jobs.drain(..));
                    rider_timer = None;
                }
            }
            let is_small = (1..FEW_JOBS).contains(&main.jobs.len()) && main.flights.len() < FLIGHTS;
            has_yielded = is_small && !has_yielded;
            if has_yielded {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            if !(main.launch(has_replicas) | express.launch(false)) {
                return Poll::Pending;
            }
        }
    })
    .await;
}
