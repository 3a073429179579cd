//! Catching signals, except those that were ignored when dlock started, as under nohup.

use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;
use std::{io, ptr};

use nix::libc;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, killpg, raise, sigaction};
use nix::unistd::getpgrp;
use tokio::signal::unix;
use tokio::time::timeout;

/// What people and programs send to end a process. The keeper covers all others.
pub const ENDING: [Signal; 8] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU];

const DELIVERY_TAKES_AT_MOST: Duration = Duration::from_millis(500);

/// The error with which dlock ends on a signal, once it has cleaned up.
#[derive(Debug, thiserror::Error)]
#[error("ended by {0}")]
pub struct Interrupted(pub Signal);

pub fn asks_to_stop(signal: Signal) -> bool {
    matches!(signal, SIGINT | SIGQUIT | SIGTERM)
}

pub struct Signals {
    listeners: Vec<(Signal, unix::Signal)>,
    /// Whether they are meant for a command, so that a reload does not end the wait for its start.
    pub are_forwarded: bool,
}

impl Signals {
    pub fn catch(signals: &[Signal]) -> io::Result<Self> {
        let wanted = signals.iter().filter(|signal| !is_ignored(**signal));
        let listen = |&signal| Ok((signal, unix::signal((signal as i32).into())?));
        Ok(Self { listeners: wanted.map(listen).collect::<io::Result<_>>()?, are_forwarded: false })
    }

    pub async fn next(&mut self) -> Signal {
        poll_fn(|context| {
            let mut arrived = self.listeners.iter_mut().filter_map(|(signal, listener)| {
                listener.poll_recv(context).is_ready().then_some(*signal)
            });
            arrived.next().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Drops `work` if a signal comes first.
    pub async fn interrupt<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Interrupted> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                signal = self.next() => if !self.are_forwarded || asks_to_stop(signal) {
                    return Err(Interrupted(signal));
                },
                output = &mut work => return Ok(output),
            }
        }
    }
}

#[expect(unsafe_code, reason = "only sigaction tells how a signal is handled")]
fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: With no new action the call changes nothing, and all zeros are a valid `sigaction`.
    unsafe {
        libc::sigaction(signal as i32, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

#[derive(Clone, Copy)]
pub enum Reach {
    Process,
    /// Also the script or pipeline that dlock is part of, as when a terminal sends the signal.
    Group,
}

pub fn send(signal: Signal, reach: Reach) {
    let _ = match reach {
        Reach::Process => raise(signal),
        Reach::Group => killpg(getpgrp(), signal),
    };
}

/// Stops until continued. Returns false if the system did not stop us, for lack of a shell that
/// could continue us.
pub async fn stop(signal: Signal, reach: Reach) -> bool {
    let Ok(mut continued) = unix::signal((SIGCONT as i32).into()) else { return false };
    suffer(signal, reach);
    timeout(DELIVERY_TAKES_AT_MOST, continued.recv()).await.is_ok()
}

/// Takes a signal as if dlock had no handler for it.
#[expect(unsafe_code, reason = "only sigaction lifts a handler and puts it back")]
pub fn suffer(signal: Signal, reach: Reach) {
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: The default action runs none of our code.
    let Ok(previous) = (unsafe { sigaction(signal, &default) }) else { return };
    send(signal, reach);
    // SAFETY: This is the very action that was installed a moment ago.
    let _ = unsafe { sigaction(signal, &previous) };
}
