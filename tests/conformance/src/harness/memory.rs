//! The cells whose server is inside the process.

use anyhow::{Context as _, Result};
use dlock::Value;
use dlock::memory::Server;

use super::context::Context;

/// Unwinds a test that needs a process, a proxy or a real server's knobs. It counts as ignored.
pub(super) struct NeedsRealServer;

impl Context {
    /// Every way to a real server passes here, so no list of such tests has to be kept.
    pub(super) fn require_real_server(&self) {
        if self.cell.is_in_memory {
            std::panic::resume_unwind(Box::new(NeedsRealServer));
        }
    }

    /// This test's own server.
    pub(super) fn memory(&self) -> Server {
        Server::named(&self.prefix)
    }

    pub(super) fn keys_in_memory(&self) -> Result<Vec<String>> {
        let page = self.memory().command(&["SCAN", "0", "MATCH", &self.unique("*")])?;
        page.as_array().and_then(|page| texts(page.get(1)?)).context("no list of keys")
    }

    pub(super) fn channels_in_memory(&self) -> Result<Vec<String>> {
        texts(&self.memory().command(&["PUBSUB", "CHANNELS", "*"])?).context("no list of channels")
    }
}

fn texts(list: &Value) -> Option<Vec<String>> {
    list.as_array()?.iter().map(|item| item.as_str().map(String::from)).collect()
}
