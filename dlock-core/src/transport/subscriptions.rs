//! The subscriptions to one server.
//!
//! Waiters poll about once a second and ask for their channel after each poll. So a subscription
//! that nobody has asked for lately is ended, one that was lost comes back by itself, and a
//! cancelled waiter has nothing to undo.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use event_listener::Event;
use foldhash::fast::FixedState;
use futures::future::{Fuse, FusedFuture, try_join_all};
use futures::stream::FusedStream;
use futures::{FutureExt, StreamExt, select_biased};
use parking_lot::Mutex;

use super::connection::Connection;
use crate::Result;
use crate::backend::{Channel, Command};
use crate::clock::Instant;

const LINGER: Duration = Duration::from_secs(2);
const SWEEP_EVERY: Duration = Duration::from_millis(500);

/// Who wants to hear that it is worth asking the server again.
#[derive(Clone)]
pub(crate) enum Interest {
    Entry(u64),
    Task(Arc<Event>),
}

struct Watch {
    asked_at: Instant,
    /// When the subscription began or last had a message.
    signalled_at: Option<Instant>,
    interested: Vec<(Instant, Interest)>,
}

/// The hasher is fixed, so that one seed gives one history in the simulation.
#[derive(Default)]
pub(crate) struct Subscriptions(Mutex<HashMap<Channel, Watch, FixedState>>);

impl Subscriptions {
    /// Keeps `channel` subscribed, for one who last asked the server at `since`. Returns whether it
    /// has yet to be subscribed to, and `interest` if that may have missed something already.
    pub(crate) fn watch(
        &self,
        channel: &Channel,
        now: Instant,
        since: Instant,
        interest: Option<Interest>,
    ) -> (bool, Option<Interest>) {
        let mut watches = self.0.lock();
        let is_new = !watches.contains_key(channel);
        let unheard = Watch { asked_at: now, signalled_at: None, interested: Vec::new() };
        let watch = watches.entry(channel.clone()).or_insert(unheard);
        watch.asked_at = now;
        if watch.signalled_at.is_some_and(|at| at >= since) {
            return (false, interest);
        }
        watch.interested.extend(interest.map(|interest| (now, interest)));
        (is_new, None)
    }

    /// Keeps `channel` subscribed if it was so before `since`, and returns whether it was.
    pub(crate) fn renew(&self, channel: &Channel, now: Instant, since: Instant) -> bool {
        let mut watches = self.0.lock();
        let live = watches
            .get_mut(channel)
            .filter(|watch| watch.signalled_at.is_some_and(|at| at < since));
        live.map(|watch| watch.asked_at = now).is_some()
    }

    /// A message has come. Returns those who are to be told.
    pub(crate) fn signal(&self, channel: &Channel, now: Instant) -> Vec<Interest> {
        let mut watches = self.0.lock();
        let Some(watch) = watches.get_mut(channel) else { return Vec::new() };
        watch.signalled_at = Some(now);
        watch.interested.drain(..).map(|(_, interest)| interest).collect()
    }

    /// The connection has ended, and its subscriptions with it. Returns those who are to be told.
    pub(crate) fn clear(&self) -> Vec<Interest> {
        let watches = std::mem::take(&mut *self.0.lock());
        watches
            .into_values()
            .flat_map(|watch| watch.interested)
            .map(|(_, interest)| interest)
            .collect()
    }

    /// Forgets the watches that nobody has asked for lately, and returns their channels.
    fn sweep(&self, now: Instant) -> Vec<Channel> {
        let (oldest, mut watches) = (now - LINGER, self.0.lock());
        watches.values_mut().for_each(|watch| watch.interested.retain(|(at, _)| *at >= oldest));
        let is_idle = |watch: &Watch| watch.asked_at < oldest && watch.signalled_at.is_some();
        watches.extract_if(|_, watch| is_idle(watch)).map(|(channel, _)| channel).collect()
    }

    /// Subscribes to `wanted` and to what `more` brings, for as long as `is_wanted` holds.
    pub(crate) async fn serve(
        &self,
        connection: &Connection,
        mut wanted: Vec<Channel>,
        more: &mut (impl FusedStream<Item = Vec<Channel>> + Unpin),
        is_wanted: impl Fn() -> bool,
        tell: impl Fn(Vec<Interest>),
    ) -> Result<()> {
        let mut sweep = Fuse::terminated();
        while is_wanted() {
            try_join_all(wanted.iter().map(|channel| connection.subscribe(channel))).await?;
            wanted.drain(..).for_each(|channel| tell(self.signal(&channel, connection.now())));
            if sweep.is_terminated() && !self.0.lock().is_empty() {
                sweep = connection.runtime.sleep(SWEEP_EVERY).fuse();
            }
            select_biased! {
                () = sweep => {
                    let idle = self.sweep(connection.now());
                    try_join_all(idle.iter().map(|channel| connection.unsubscribe(channel))).await?;
                    // Nothing else would show that the connection has gone silent.
                    connection.ask([Command::new("PING")]).await?;
                }
                more = more.next() => match more {
                    Some(more) => wanted = more,
                    None => break,
                },
            }
        }
        Ok(())
    }
}
