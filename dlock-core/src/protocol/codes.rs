//! The numbers that the client and the lock script exchange. The script gets them from here.

macro_rules! codes {
    ($(#[$doc:meta])* $set:ident { $($name:ident = $lua:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(super) enum $set {
            $($name,)*
        }

        impl $set {
            pub(super) const ALL: &[Self] = &[$(Self::$name,)*];

            /// Lua that gives each its name and its number, one to a line.
            pub(super) fn lua() -> String {
                let codes = [$($lua,)*].into_iter().zip(Self::ALL.iter().map(|code| *code as u8));
                codes.map(|(name, code)| format!("local {name} = {code}")).collect::<Vec<_>>().join("\n")
            }
        }
    };
}

codes! {
    /// An operation. Those up to `Reclaim` can make an entry.
    OpCode {
        Try = "TRY",
        Wait = "WAIT",
        Resume = "RESUME",
        Install = "INSTALL",
        TakeForeign = "TAKE_FOREIGN",
        RecordRun = "RECORD_RUN",
        SetLimit = "SET_LIMIT",
        Reclaim = "RECLAIM",
        Keep = "KEEP",
        Leave = "LEAVE",
        Detach = "DETACH",
        Revoke = "REVOKE",
        Peek = "PEEK",
        Evict = "EVICT",
    }
}

codes! {
    /// What the operations on one key may do to a thin mutex. Those from `Take` to `Overwrite` write
    /// a holder. `PlainKey` is none, on a key that is a string.
    Shortcut {
        PlainKey = "PLAIN_KEY",
        None = "NO_SHORTCUT",
        Take = "TAKE",
        Swap = "SWAP",
        Overwrite = "OVERWRITE",
        Free = "FREE",
        Renew = "RENEW",
    }
}

codes! {
    /// An outcome that is not plain success.
    Report {
        Granted = "GRANTED",
        Queued = "QUEUED",
        Busy = "BUSY",
        Room = "ROOM",
        Gone = "GONE",
        OverLimit = "OVER_LIMIT",
        Late = "LATE",
        WrongKind = "WRONG_KIND",
        Failed = "FAILED",
    }
}
