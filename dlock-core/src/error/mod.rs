//! The one error type, and what its variants hold.

mod cause;
mod loss;
pub(crate) mod replies;
mod timeout;

use std::time::Duration;

pub use self::cause::{Cause, Reason};
pub use self::loss::{Loss, LossReason};
pub use self::timeout::Timeout;
pub use crate::protocol::term::PauseCause;
pub use crate::settings::ProviderError;
use crate::{Guard, Kind};

/// What went wrong. Messages name the cause and never contain a password.
///
/// The variant says what to do about it, and [`reason`](Self::reason) what has happened.
///
/// ```
/// # use dlock_core as dlock;
/// use dlock::Error;
/// use dlock::error::Reason;
/// # async fn example(stock: dlock::Mutex) {
/// match stock.lock().await {
///     Ok(guard) => println!("token {}", guard.token()),
///     Err(error) if error.reason() == Some(Reason::Password) => println!("check the secret"),
///     Err(error) if error.is_transient() => println!("try again: {error}"),
///     Err(error) => println!("give up: {error}"),
/// }
/// # }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The wait ended while the server was reachable and the lock was taken.
    TimedOut(Timeout),
    /// The hold had ended: its lease ran out, it was unlocked by force, or the client was shut
    /// down.
    Lost(Loss),
    /// The server did not answer in time or cannot serve just now. Trying again may work.
    Unreachable(Cause),
    /// The server grants nothing new until earlier holders have claimed their locks back or stopped
    /// trusting them. Whether the lock is busy is not known.
    Paused {
        /// What has happened to the server.
        cause: PauseCause,
        /// How much longer the pause lasts.
        remaining: Duration,
    },
    /// The replicas did not confirm a write. An unconfirmed grant is undone.
    Unconfirmed(Cause),
    /// The server refused: a wrong password, an ACL, a full memory, an error in a script.
    Refused(Cause),
    /// The server is set up so that it could lose a lock, or hides whether it is.
    UnsafeServer(Cause),
    /// An argument or a combination of settings cannot be used.
    BadInput(Cause),
    /// The name is in use as another kind of lock. It is free for any kind once that has ended.
    WrongKind {
        /// The name.
        name: String,
        /// What it is in use as.
        found: Kind,
        /// What it was asked for as.
        asked: Kind,
    },
    /// The latch was never set, was deleted, or has expired. Holds the name.
    NoLatch(String),
    /// The client has been shut down.
    ShutDown,
}

/// A result with dlock's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Whether the same call may succeed later with nothing changed.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::TimedOut(_) | Self::Unreachable(_) | Self::Unconfirmed(_) | Self::Paused { .. }
        )
    }

    /// What has happened, for the variants that hold a [`Cause`].
    pub fn reason(&self) -> Option<Reason> {
        self.details().map(Cause::reason)
    }

    /// The guard that a mistaken [`downgrade`](Guard::downgrade) or [`detach`](Guard::detach) was
    /// called on, which still has the lock. Left in the error, it is released with that, or after a
    /// lease at most.
    pub fn take_guard(&self) -> Option<Guard> {
        let give_back = self.details()?.guard.as_ref()?.0.lock().take()?;
        Some(give_back())
    }

    pub(crate) fn keeping(mut self, guard: Guard) -> Self {
        if let Self::BadInput(cause) = &mut self {
            let give_back: Box<dyn FnOnce() -> Guard + Send> = Box::new(guard.park());
            cause.guard = Some(cause::ParkedGuard(Some(give_back).into()).into());
        }
        self
    }

    fn details(&self) -> Option<&Cause> {
        match self {
            Self::Unreachable(cause)
            | Self::Unconfirmed(cause)
            | Self::Refused(cause)
            | Self::UnsafeServer(cause)
            | Self::BadInput(cause) => Some(cause),
            _ => None,
        }
    }

    pub(crate) fn bad_input(cause: impl Into<Cause>) -> Self {
        Self::BadInput(cause.into())
    }

    pub(crate) fn unreachable(reason: Reason, text: impl Into<String>) -> Self {
        Self::Unreachable(Cause::new(reason, text))
    }

    pub(crate) fn newer_format() -> Self {
        let text = "a newer version of dlock wrote this lock; upgrade this client";
        Self::Refused(Cause::new(Reason::NewerFormat, text))
    }

    pub(crate) fn unexpected_reply(command: &str) -> Self {
        let text = format!("its reply to {command} is not what dlock expects");
        Self::Refused(Cause::new(Reason::Protocol, text))
    }

    /// Rewrites the text of an error that came from a server or a connection.
    pub(crate) fn map_cause(self, rewrite: impl FnOnce(String) -> String) -> Self {
        match self {
            Self::Unreachable(cause) => Self::Unreachable(cause.map_text(rewrite)),
            Self::Refused(cause) => Self::Refused(cause.map_text(rewrite)),
            other => other,
        }
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::TimedOut(timeout) => timeout.describe(f),
            Self::Lost(loss) => write!(f, "the hold on {:?} was lost: {}", **loss, loss.why()),
            Self::Unreachable(cause) => write!(f, "server unreachable: {cause}"),
            Self::Paused { cause, remaining } => {
                write!(f, "new locks are paused for {remaining:.1?} more, since {cause}")
            }
            Self::Unconfirmed(cause) => write!(f, "not confirmed by the replicas: {cause}"),
            Self::Refused(cause) => write!(f, "refused by the server: {cause}"),
            Self::UnsafeServer(cause) => write!(f, "unsafe server: {cause}"),
            Self::BadInput(cause) => write!(f, "bad input: {cause}"),
            Self::WrongKind { name, found, asked } => {
                let noun =
                    |kind: &Kind| if *kind == Kind::Once { "once key" } else { kind.as_str() };
                write!(
                    f,
                    "{name:?} is in use as a {}, so it cannot be a {}",
                    noun(found),
                    noun(asked)
                )
            }
            Self::NoLatch(name) => write!(f, "the latch {name:?} is not set, or has expired"),
            Self::ShutDown => f.write_str("the client has been shut down"),
        }
    }
}

impl std::error::Error for Error {
    /// The error of the connection or of the provider of credentials, or the one that a lost hold's
    /// renewals met.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Lost(loss) => Some(loss.renewal_error()?),
            other => other.details()?.source(),
        }
    }
}

/// Lets a variant's value stand for one of its fields wherever a string is wanted.
macro_rules! stands_for_text {
    ($value:ty, $text:ident) => {
        impl std::ops::Deref for $value {
            type Target = String;

            fn deref(&self) -> &String {
                &self.$text
            }
        }

        impl AsRef<str> for $value {
            fn as_ref(&self) -> &str {
                self
            }
        }

        impl<T: AsRef<str> + ?Sized> PartialEq<T> for $value {
            fn eq(&self, other: &T) -> bool {
                self.$text == other.as_ref()
            }
        }

        impl Eq for $value {}

        impl std::fmt::Display for $value {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self)
            }
        }
    };
}
use stands_for_text;
