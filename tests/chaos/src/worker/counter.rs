//! A counter that is read and written back in two steps, behind a fence.

use std::sync::Mutex;

use dlock::{Error, Held, Result, Write};
use dlock_testkit::redis;

use crate::locks::COUNTER_KEY;

/// Refuses a token below the highest that it has seen. Otherwise stores the value, if one is
/// given, and returns the counter.
const TOKEN_FENCE: &str = "
    if tonumber(ARGV[1]) < tonumber(redis.call('HGET', KEYS[1], 'token') or 0) then return nil end
    redis.call('HSET', KEYS[1], 'token', ARGV[1])
    if ARGV[2] then redis.call('HSET', KEYS[1], 'value', ARGV[2]) end
    return redis.call('HGET', KEYS[1], 'value') or 0";

pub enum Counter {
    /// Beside the lock, behind [`Held::fenced`].
    WithTheLock,
    /// On a server of its own, which compares tokens.
    Apart(Box<Mutex<redis::Connection>>),
}

impl Counter {
    pub fn new(store_url: Option<&str>) -> anyhow::Result<Self> {
        Ok(match store_url {
            None => Self::WithTheLock,
            Some(url) => Self::Apart(Box::new(redis::Client::open(url)?.get_connection()?.into())),
        })
    }

    pub async fn read(&self, held: &Held) -> Result<u64> {
        match self {
            Self::WithTheLock => {
                let value = held.fenced(Write::command("GET").key(COUNTER_KEY)).await?;
                Ok(value.as_str().map_or(0, |text| text.parse().expect("the counter is a number")))
            }
            Self::Apart(store) => pass_token_fence(store, held, None),
        }
    }

    pub async fn write(&self, held: &Held, value: u64) -> Result<()> {
        match self {
            Self::WithTheLock => {
                held.fenced(Write::command("SET").key(COUNTER_KEY).arg(value)).await.map(drop)
            }
            Self::Apart(store) => pass_token_fence(store, held, Some(value)).map(drop),
        }
    }
}

/// It blocks the executor, which dlock has to put up with.
fn pass_token_fence(
    store: &Mutex<redis::Connection>,
    held: &Held,
    new: Option<u64>,
) -> Result<u64> {
    let mut store = store.lock().expect("no task has panicked");
    let mut call = redis::cmd("EVAL");
    call.arg((TOKEN_FENCE, 1, COUNTER_KEY, held.token())).arg(new);
    let value: Option<u64> = call.query(&mut store).expect("no fault strikes the store");
    value.ok_or_else(|| Error::Lost(COUNTER_KEY.into()))
}
