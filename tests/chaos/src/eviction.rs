//! Servers that are always full, and evict keys with a TTL.

use std::thread;
use std::time::Duration;

use dlock_testkit::{Server, ServerBuilder};
use dlock_workload::clock::Time;

use crate::clock::now;

/// The server makes the value itself. Memory turns over in about two seconds.
const FILL: &str =
    "redis.call('SETRANGE', KEYS[1], 400000, 'x') redis.call('EXPIRE', KEYS[1], 600)";
const FILL_EVERY: Duration = Duration::from_millis(50);

pub fn configure(server: ServerBuilder) -> ServerBuilder {
    server.config("maxmemory-policy", "volatile-lru").config("maxmemory", "24mb")
}

/// Fills `server` whenever it is a primary. Returns whether it was seen to evict.
pub fn fill(server: &Server, until: Time) -> bool {
    let mut has_evicted = false;
    for number in (0..).take_while(|_| now() < until) {
        // A replica, a server that is down and a Cluster node without the slot all refuse.
        let _ = server.query::<()>(&["EVAL", FILL, "1", &format!("filler:{number}")]);
        has_evicted = has_evicted || server.info("evicted_keys").is_ok_and(|count| count != "0");
        thread::sleep(FILL_EVERY);
    }
    has_evicted
}
