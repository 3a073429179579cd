//! What workers record, in a file each.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::clock::Time;
use crate::locks::Lock;

/// Numbers the spans of one process.
pub type SpanId = u32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    /// A guard was valid at `at`, and promised to stay so up to `until`.
    Began {
        span: SpanId,
        origin: Origin,
        weight: u8,
        tokens: Vec<(Lock, u64)>,
        at: Time,
        until: Time,
    },
    Renewed {
        span: SpanId,
        until: Time,
    },
    /// Written before the guard is let go.
    Ended {
        span: SpanId,
        at: Time,
        was_lost: bool,
    },
    /// A once has recorded its run, which keeps others out up to `until`.
    Remembered {
        span: SpanId,
        until: Time,
    },
    /// The store acknowledged a write of the counter.
    Counted {
        token: u64,
        value: u64,
    },
    /// Written before the call.
    CountingDown {
        round: u64,
        at: Time,
    },
    LatchOpened {
        round: u64,
        at: Time,
    },
    /// The faults have stopped, and a task wants this lock once more.
    Waiting(Lock),
    Served(Lock),
    /// An error that no fault excuses, or a panic.
    Failed {
        at: Time,
        cause: String,
    },
}

impl Record {
    /// Whether the server, or a task before in the same turn, granted a lock anew.
    pub fn is_acquisition(&self) -> bool {
        matches!(self, Self::Began { origin: Origin::Granted | Origin::GrantedFixed, .. })
    }
}

/// How a span came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    Granted,
    /// With a fixed lease, whose end is no loss.
    GrantedFixed,
    /// From a ticket, with the token of the hold that was detached.
    Resumed,
    /// The reading that follows a writing.
    Downgraded,
}

/// All that one process recorded.
#[derive(Debug)]
pub struct Log {
    /// Its place among the workers, which the next process takes when it is killed.
    pub seat: usize,
    pub records: Vec<Record>,
}

impl Log {
    pub fn read(seat: usize, path: &Path) -> anyhow::Result<Self> {
        let (bytes, mut records) = (fs::read(path)?, Vec::new());
        let mut rest = &bytes[..];
        loop {
            match postcard::take_from_bytes(rest) {
                Ok((record, after)) => {
                    records.push(record);
                    rest = after;
                }
                // A kill can cut the last record short.
                Err(postcard::Error::DeserializeUnexpectedEnd) => {
                    return Ok(Self { seat, records });
                }
                Err(error) => anyhow::bail!("{} is damaged: {error}", path.display()),
            }
        }
    }
}

/// Writes with no buffer, so that a kill loses nothing.
#[derive(Debug)]
pub struct Recorder(File);

impl Recorder {
    pub fn open(path: &Path) -> std::io::Result<Self> {
        File::options().append(true).open(path).map(Self)
    }

    pub fn write(&self, record: &Record) {
        let bytes = postcard::to_stdvec(record).expect("a record can be encoded");
        if let Err(error) = (&self.0).write_all(&bytes) {
            // Going on would let go of a lock with no record of it.
            eprintln!("cannot write the history: {error}");
            std::process::abort();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_was_cut_short_is_left_out() -> anyhow::Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        let recorder = Recorder::open(file.path())?;
        let whole = Record::Counted { token: 1 << 50, value: 7 };
        recorder.write(&whole);
        recorder.write(&whole);
        file.as_file().set_len(file.as_file().metadata()?.len() - 3)?;
        assert_eq!(Log::read(0, file.path())?.records, [whole]);
        Ok(())
    }
}
