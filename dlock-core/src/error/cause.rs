//! Why a call has failed: for a program, and for a person.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::Guard;

type Source = dyn std::error::Error + Send + Sync;

/// What has happened. An [`Error`](crate::Error)'s variant says whether to try again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// No connection could be opened, or it broke.
    Connection,
    /// The server did not answer in time.
    NoAnswer,
    /// The server is starting, failing over, moving a slot or running a long script.
    NotReady,
    /// The server takes no more connections.
    TooManyClients,
    /// The server cannot save to its disk, and refuses writes until it can.
    Persistence,
    /// Too few replicas have confirmed a write.
    Replicas,
    /// The provider of credentials failed or gave no answer.
    Provider,
    /// The user or the password is wrong, or missing.
    Password,
    /// The user may not run a command or touch a key.
    Permission,
    /// The server's certificate is not trusted, or it does not trust ours.
    Certificate,
    /// The server's memory is full.
    OutOfMemory,
    /// A fenced command or script has failed.
    Script,
    /// The server does not speak RESP3, or a reply made no sense.
    Protocol,
    /// A newer version of dlock wrote the lock or the ticket.
    NewerFormat,
    /// The server may evict a lock.
    Eviction,
    /// The server hides something that dlock has to check.
    Hidden,
    /// One of the [limits](crate::limits) was passed.
    Limit,
    /// A quorum does not offer this.
    NotOnQuorum,
    /// A ticket is damaged, or is from another prefix.
    Ticket,
    /// The key of a `once` has been used with another fingerprint.
    Fingerprint,
    /// A `once` has run, and its result was not kept or cannot be read as the type that is asked for.
    NoResult,
    /// A forced unlock has met a holder of another library's, which cannot be told of it.
    ForeignHolder,
    /// The client was made before the process forked.
    Forked,
    /// None of the above. A later version may give a more exact reason.
    Other,
}

/// A [`Reason`] and a message. It stands for the message wherever a string is wanted.
#[derive(Clone, Debug)]
pub struct Cause {
    reason: Reason,
    text: String,
    source: Option<Arc<Box<Source>>>,
    pub(super) guard: Option<Arc<ParkedGuard>>,
}

/// The guard of a call that was a mistake, as the function that gives it back.
pub(super) struct ParkedGuard(pub(super) Mutex<Option<Box<dyn FnOnce() -> Guard + Send>>>);

impl std::fmt::Debug for ParkedGuard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad("Guard")
    }
}

impl Cause {
    /// A cause with no source.
    pub fn new(reason: Reason, text: impl Into<String>) -> Self {
        Self { reason, text: text.into(), source: None, guard: None }
    }

    /// Adds the error that lies behind it, which must not show a password.
    #[must_use]
    pub fn with_source(self, source: impl Into<Box<Source>>) -> Self {
        Self { source: Some(Arc::new(source.into())), ..self }
    }

    /// What has happened.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    pub(super) fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&***self.source.as_ref()?)
    }

    pub(super) fn map_text(self, rewrite: impl FnOnce(String) -> String) -> Self {
        let text = rewrite(self.text);
        // What was cut from the text, such as a password that the server quoted, is in the source too.
        let source = self.source.filter(|source| text.contains(&source.to_string()));
        Self { text, source, ..self }
    }
}

impl<T: Into<String>> From<T> for Cause {
    fn from(text: T) -> Self {
        Self::new(Reason::Other, text)
    }
}

super::stands_for_text!(Cause, text);
