//! A task per lane, started on first use.

use std::sync::OnceLock;

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::future::BoxFuture;

use super::Context;
use crate::machine::Lane;

pub(super) struct Mailbox<T>([OnceLock<UnboundedSender<T>>; 2]);

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<T> Mailbox<T> {
    /// Sends to the lane's task, or to the watchdog's if the application's runtime has gone.
    pub(super) fn send(
        &self,
        context: &Context,
        lane: Lane,
        message: T,
        task: impl Fn(Lane, UnboundedReceiver<T>) -> BoxFuture<'static, ()>,
    ) {
        let sender = self.0[lane as usize].get_or_init(|| {
            let (sender, receiver) = unbounded();
            context.runtime(lane).spawn(task(lane, receiver));
            sender
        });
        if let Err(refused) = sender.unbounded_send(message)
            && lane == Lane::Foreground
        {
            self.send(context, Lane::Watchdog, refused.into_inner(), task);
        }
    }
}
