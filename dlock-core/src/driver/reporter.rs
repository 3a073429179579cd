//! Reports events on a thread that lasts only while there are some. A subscriber or a recorder is
//! the user's code: if it stalled on the watchdog, so would every renewal.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;

use crate::telemetry::Event;

/// Behind a subscriber that has stalled, any more are dropped.
const MOST_WAITING: usize = 100_000;

/// The events that wait, while a thread is at work.
#[derive(Default)]
pub(super) struct Reporter(Arc<Mutex<Option<VecDeque<Event>>>>);

impl Reporter {
    pub(super) fn report(&self, event: Event) {
        if !cfg!(feature = "metrics") && LevelFilter::current() == LevelFilter::OFF {
            return;
        }
        let mut waiting = self.0.lock();
        if let Some(events) = &mut *waiting {
            return events.extend((events.len() < MOST_WAITING).then_some(event));
        }
        let shared = self.0.clone();
        let next = move || {
            let mut waiting = shared.lock();
            let event = waiting.as_mut()?.pop_front();
            waiting.take_if(|_| event.is_none());
            event
        };
        // A subscriber that panics must not silence all later events.
        let report = |event: Event| {
            drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| event.report())));
        };
        let thread = std::thread::Builder::new().name("dlock events".into());
        let started = thread.spawn(move || std::iter::from_fn(next).for_each(report));
        *waiting = started.ok().map(|_| [event].into());
    }

    pub(super) fn is_busy(&self) -> bool {
        self.0.lock().is_some()
    }
}
