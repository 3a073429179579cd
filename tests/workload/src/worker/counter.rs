//! A counter that is read and written back in two steps, behind a fence. On a quorum, which has no
//! fenced writes, the fence compares tokens.

use dlock::{Error, Held, Result, Write};

use super::Worker;
use crate::locks::COUNTER_KEY;

impl Worker {
    pub(super) async fn read_counter(&self, held: &Held) -> Result<u64> {
        if self.client.is_quorum() {
            return self.pass_token_fence(held, None);
        }
        let value = held.fenced(Write::command("GET").key(COUNTER_KEY)).await?;
        Ok(value.as_str().map_or(0, |text| text.parse().expect("the counter is a number")))
    }

    pub(super) async fn write_counter(&self, held: &Held, value: u64) -> Result<()> {
        if self.client.is_quorum() {
            return self.pass_token_fence(held, Some(value)).map(drop);
        }
        held.fenced(Write::command("SET").key(COUNTER_KEY).arg(value)).await.map(drop)
    }

    fn pass_token_fence(&self, held: &Held, new: Option<u64>) -> Result<u64> {
        let value = self.environment.pass_token_fence(held.token(), new);
        value.ok_or_else(|| Error::Lost(COUNTER_KEY.into()))
    }
}
