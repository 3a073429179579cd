//! Each worker's history, in a file.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use dlock_workload::history::{Log, Record};

pub fn read_log(seat: usize, path: &Path) -> anyhow::Result<Log> {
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
                return Ok(Log { seat, records });
            }
            Err(error) => anyhow::bail!("{} is damaged: {error}", path.display()),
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
        assert_eq!(read_log(0, file.path())?.records, [whole]);
        Ok(())
    }
}
