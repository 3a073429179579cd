use std::fmt;

use super::resp;

/// A command on its way through a [`Proxy`](super::Proxy).
#[derive(Clone)]
pub struct Request {
    name: String,
    pub(super) frame: Vec<u8>,
}

impl Request {
    pub(super) fn new(frame: &[u8]) -> Self {
        let name = resp::words(frame).next().unwrap_or_default();
        Self { name: String::from_utf8_lossy(name).to_ascii_uppercase(), frame: frame.to_vec() }
    }

    /// The command's name, in upper case.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The words after the name.
    pub fn arguments(&self) -> impl Iterator<Item = &[u8]> {
        resp::words(&self.frame).skip(1)
    }

    /// Whether `text` occurs within any argument.
    pub fn contains(&self, text: &str) -> bool {
        self.arguments().any(|argument| String::from_utf8_lossy(argument).contains(text))
    }

    /// Whether it is `EVAL`, `EVALSHA` or one of their read-only forms.
    pub fn is_script(&self) -> bool {
        self.name.starts_with("EVAL")
    }

    /// Whether a script's first key is the record of a term.
    pub(super) fn is_on_term(&self) -> bool {
        self.arguments().nth(2).is_some_and(|key| key.ends_with(b":term"))
    }

    /// Whether a new connection must send it too, to be the same user on the same database.
    pub(super) fn is_login(&self) -> bool {
        matches!(self.name(), "HELLO" | "AUTH" | "SELECT")
    }

    /// Whether it subscribes or unsubscribes, and so is answered by confirmations.
    pub(super) fn is_subscription(&self) -> bool {
        self.name.ends_with("SUBSCRIBE")
    }

    /// Whether replies stop following requests after it.
    pub(super) fn starts_a_stream(&self) -> bool {
        matches!(self.name(), "PSYNC" | "SYNC" | "MONITOR")
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = resp::words(&self.frame).map(String::from_utf8_lossy);
        formatter.debug_list().entries(words).finish()
    }
}
