//! A running worker, as the harness sees it.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use crate::memory::resident_bytes;
use crate::protocol::{Connect, Request};

/// The longest that any one reply may take.
const REPLY_TIMEOUT: Duration = Duration::from_secs(90);
/// Enough for a profiler around the worker to write its data.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Worker(dlock_testkit::Worker);

impl Worker {
    pub fn spawn(mut command: Command) -> Result<Self> {
        let process = dlock_testkit::Worker::spawn(&mut command);
        process.map(Self).with_context(|| format!("cannot start {:?}", command.get_program()))
    }

    pub fn connect(&self, request: Connect) -> Result<()> {
        self.ask(&Request::Connect(request))
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.send(request)?;
        self.receive()
    }

    pub fn send(&self, request: &Request) -> Result<()> {
        Ok(self.0.write_line(&serde_json::to_string(request)?)?)
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        self.receive_within(REPLY_TIMEOUT)
    }

    pub fn receive_within<T: DeserializeOwned>(&self, limit: Duration) -> Result<T> {
        Ok(serde_json::from_str(&self.0.read_line(limit)?)?)
    }

    pub fn stays_silent_for(&self, time: Duration) -> bool {
        matches!(self.0.read_line(time), Err(dlock_testkit::Error::TimedOut { .. }))
    }

    pub fn resident_bytes(&self) -> u64 {
        resident_bytes(self.0.pid())
    }

    /// As `kill -9`: the worker releases nothing.
    pub fn kill(self) -> Result<()> {
        Ok(self.0.kill()?)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.close_input();
        let _ = self.0.wait(EXIT_TIMEOUT);
    }
}
