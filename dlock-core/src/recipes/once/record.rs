//! What is stored with the record of a run: a byte of flags, a fingerprint if there is one, and the
//! result as JSON. A run with none of these stores nothing.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Cause, Reason};
use crate::{Error, Result, limits};

pub(super) type Fingerprint = [u8; 20];

const HAS_FINGERPRINT: u8 = 1;
const IS_NOT_KEPT: u8 = 2;

pub(super) fn fingerprint(payload: &[u8]) -> Fingerprint {
    sha1_smol::Sha1::from(payload).digest().bytes()
}

#[derive(Debug, Default)]
pub(super) struct Contents {
    pub(super) fingerprint: Option<Fingerprint>,
    json: Vec<u8>,
    /// The result was too large, or is not JSON.
    is_not_kept: bool,
}

impl Contents {
    pub(super) fn keep<T: Serialize>(&mut self, result: &T) {
        let json =
            serde_json::to_vec(result).ok().filter(|it| limits::RESULT_BYTES.contains(&it.len()));
        (self.is_not_kept, self.json) = (json.is_none(), json.unwrap_or_default());
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let flags = self.fingerprint.map_or(0, |_| HAS_FINGERPRINT)
            | if self.is_not_kept { IS_NOT_KEPT } else { 0 };
        if flags == 0 && self.json.is_empty() {
            return Vec::new();
        }
        [&[flags], self.fingerprint.as_slice().as_flattened(), &self.json].concat()
    }

    pub(super) fn decode(mut stored: &[u8]) -> Self {
        let flags = stored.split_off_first().copied().unwrap_or(0);
        let fingerprint = (flags & HAS_FINGERPRINT != 0)
            .then(|| stored.split_off(..size_of::<Fingerprint>())?.try_into().ok());
        Self {
            fingerprint: fingerprint.flatten(),
            json: stored.into(),
            is_not_kept: flags & IS_NOT_KEPT != 0,
        }
    }

    pub(super) fn check_fingerprint(&self, asked: Option<Fingerprint>, key: &str) -> Result<()> {
        if self.fingerprint.zip(asked).is_none_or(|(stored, asked)| stored == asked) {
            return Ok(());
        }
        let text = format!("the key {key:?} has already been used with another fingerprint");
        Err(Error::bad_input(Cause::new(Reason::Fingerprint, text)))
    }

    pub(super) fn result<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        serde_json::from_slice(&self.json).map_err(|error| {
            let why = match self {
                Self { is_not_kept: true, .. } => {
                    let most = limits::RESULT_BYTES.end();
                    format!("its result was not kept, as it is not JSON of at most {most} bytes")
                }
                Self { json, .. } if json.is_empty() => "it stored no result".into(),
                _ => format!("its result is of another type: {error}"),
            };
            Error::bad_input(Cause::new(Reason::NoResult, format!("{key:?} has run, but {why}")))
        })
    }
}
