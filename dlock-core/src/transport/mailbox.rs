//! A task per lane, started on first use.

use std::sync::OnceLock;

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::future::BoxFuture;

use crate::runtime::{Lane, Lanes};

/// Dropping it ends its tasks' streams.
pub(crate) struct Mailbox<T>([OnceLock<UnboundedSender<T>>; 2]);

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<T> Mailbox<T> {
    /// Sends to the lane's task, or to the watchdog's if the application's runtime has gone.
    pub(crate) fn send(
        &self,
        lanes: &Lanes,
        lane: Lane,
        message: T,
        task: impl Fn(Lane, UnboundedReceiver<T>) -> BoxFuture<'static, ()>,
    ) {
        let (lane, mut started) = (lanes.usable(lane), None);
        let sender = self.0[lane as usize].get_or_init(|| {
            let (sender, receiver) = unbounded();
            started = Some(receiver);
            sender
        });
        // Not inside `get_or_init`: a runtime that has stopped drops the task, whose requests then
        // fail, and their retries come back here.
        started.into_iter().for_each(|receiver| lanes.runtime(lane).spawn(task(lane, receiver)));
        if let Err(refused) = sender.unbounded_send(message)
            && lane == Lane::Foreground
        {
            self.send(lanes, Lane::Watchdog, refused.into_inner(), task);
        }
    }
}
