//! A cache that is full, and evicts keys with a TTL all the time.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use dlock_testkit::{Deployment, Server, Topology};
use futures::FutureExt;

use super::cell::Cell;
use super::context::Context;
use super::registry::{SINGLE, Test};

const MEMORY_MB: usize = 64;
/// A megabyte each time, so that a key with a TTL lasts for a second or two.
const FILL_EVERY: Duration = Duration::from_millis(25);
const MOST_FILLS: usize = 24_000;

pub(super) fn make_evict(server: &Server) -> dlock_testkit::Result<()> {
    server.set_config("maxmemory-policy", "volatile-lru")?;
    server.set_config("maxmemory", format!("{MEMORY_MB}mb"))
}

/// The server makes the value itself, which costs next to nothing.
fn fill(cache: &Deployment, number: usize) -> Result<()> {
    let script =
        "redis.call('SETRANGE', KEYS[1], 1000000, 'x') redis.call('EXPIRE', KEYS[1], 3600)";
    Ok(cache.servers()[0].query(&["EVAL", script, "1", &format!("filler:{number}")])?)
}

/// One for all tests that run at the time. It stops, and so does its filler, with the last of them.
fn shared_cache() -> Result<Arc<Deployment>> {
    static CACHE: Mutex<Weak<Deployment>> = Mutex::new(Weak::new());
    let mut shared = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(cache) = shared.upgrade() {
        return Ok(cache);
    }
    let cache = Arc::new(Deployment::start(Topology::Single)?);
    make_evict(&cache.servers()[0])?;
    let enough = MEMORY_MB + 8;
    (0..enough).try_for_each(|number| fill(&cache, number))?;
    ensure!(cache.servers()[0].info("evicted_keys")? != "0", "the cache evicts nothing");
    *shared = Arc::downgrade(&cache);
    let filled = shared.clone();
    thread::spawn(move || {
        for number in enough..MOST_FILLS {
            thread::sleep(FILL_EVERY);
            let Some(cache) = filled.upgrade() else { break };
            // A test that depends on evictions waits for one.
            let _ = fill(&cache, number);
        }
    });
    Ok(cache)
}

impl Context {
    /// The same context on the cache. Servers of its own have the same policy, and no filler.
    pub fn on_full_cache(&self) -> Result<Self> {
        self.require_real_server();
        let mut cx = self.clone();
        (cx.evicts, cx.own) = (true, Some(shared_cache()?));
        Ok(cx)
    }
}

impl Test {
    /// The same test on the cache, in one cell.
    pub fn on_full_cache(self) -> Self {
        let Self { name, body, .. } = self;
        let body = Arc::new(move |cx: Context| {
            let body = body.clone();
            async move { body(cx.on_full_cache()?).await }.boxed_local()
        });
        Self {
            name: format!("full_cache::{name}"),
            topologies: SINGLE.into(),
            body,
            runs_in: Cell::is_first,
            ..self
        }
    }
}
