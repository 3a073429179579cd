//! Turns what a server or a connection has said into an error.

use super::{Cause, Error, Reason};

/// The codes that a reply starts with.
const CODES: [(&str, Reason); 19] = [
    ("LOADING", Reason::NotReady),
    ("BUSY", Reason::NotReady),
    ("READONLY", Reason::NotReady),
    ("MASTERDOWN", Reason::NotReady),
    ("CLUSTERDOWN", Reason::NotReady),
    ("TRYAGAIN", Reason::NotReady),
    ("MOVED", Reason::NotReady),
    ("ASK", Reason::NotReady),
    ("UNBLOCKED", Reason::NotReady),
    ("NOSCRIPT", Reason::NotReady),
    ("LATE", Reason::NoAnswer),
    ("NOREPLICAS", Reason::Replicas),
    ("MISCONF", Reason::Persistence),
    ("WRONGPASS", Reason::Password),
    ("NOAUTH", Reason::Password),
    ("NOPERM", Reason::Permission),
    ("DENIED", Reason::Permission),
    ("OOM", Reason::OutOfMemory),
    ("NOPROTO", Reason::Protocol),
];
/// The same states, where a script or `WAIT` reports them with no code.
const PHRASES: [(&str, Reason); 7] = [
    ("non local key", Reason::NotReady),
    ("cluster is down", Reason::NotReady),
    ("with replica instances", Reason::NotReady),
    ("max number of clients", Reason::TooManyClients),
    ("user executing the script can't", Reason::Permission),
    ("ACL failure in script", Reason::Permission),
    ("HELLO", Reason::Protocol),
];

/// Classifies the text of a server's error reply.
pub fn server_error(text: &str) -> Error {
    if text.contains("NEWER_FORMAT") {
        return Error::newer_format();
    }
    // Redis 6.2 puts the code of an error inside a script in the middle, after a dash.
    let has_code = |code: &str| {
        let mut words = text.split_whitespace();
        words.next() == Some(code) || words.any(|word| word.strip_prefix('-') == Some(code))
    };
    let by_code = CODES.into_iter().find(|(code, _)| has_code(code));
    let known = by_code.or_else(|| PHRASES.into_iter().find(|(phrase, _)| text.contains(phrase)));
    match known.map_or(Reason::Other, |(_, reason)| reason) {
        passing @ (Reason::NotReady
        | Reason::NoAnswer
        | Reason::Replicas
        | Reason::Persistence
        | Reason::TooManyClients) => Error::unreachable(passing, text),
        lasting => Error::Refused(Cause::new(lasting, text)),
    }
}

/// Classifies a failure of the connection itself.
pub fn connection_error(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    let text = error.to_string();
    // Clients report a TLS handshake that can never succeed as an ordinary I/O error.
    if text.to_lowercase().contains("certificate") {
        let cause = Cause::new(Reason::Certificate, format!("TLS failed: {text}"));
        Error::Refused(cause.with_source(error))
    } else {
        Error::Unreachable(Cause::new(Reason::Connection, text).with_source(error))
    }
}

/// What a backend that was built without TLS says when it is asked for it.
pub fn no_tls() -> Error {
    Error::bad_input("TLS needs dlock's `tls` feature; it never falls back to plain text")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_has_a_reason_that_says_whether_it_passes() {
        let replies = [
            ("MOVED 7 a:6379", Reason::NotReady, true),
            ("ASK 7 b:6379", Reason::NotReady, true),
            ("MISCONF Redis is configured to save RDB snapshots", Reason::Persistence, true),
            (
                "ERR Error running script: @user_script:9: -OOM not allowed",
                Reason::OutOfMemory,
                false,
            ),
            ("WRONGPASS invalid username-password pair", Reason::Password, false),
            ("ERR no such LOADING key", Reason::Other, false),
        ];
        for (reply, reason, passes) in replies {
            let error = server_error(reply);
            assert_eq!((error.reason(), error.is_transient()), (Some(reason), passes), "{reply}");
        }
    }
}
