//! Starts tests only as fast as the processors keep up.
//!
//! Some threads serve many tests, such as async-std's reactor and the one that fred borrows
//! outside tokio. Behind a long run queue they would miss the leases of all of them.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

/// This many run however busy other programs keep the machine.
const FEWEST_AT_ONCE: usize = 10;
const RUNNABLE_PER_CORE: usize = 2;
/// Long enough for the last test that started to show in the run queue.
const PAUSE: Duration = Duration::from_millis(5);

static RUNNING: AtomicUsize = AtomicUsize::new(0);

/// Counts a test as running until it is dropped.
pub(super) struct Admission;

impl Admission {
    pub(super) fn wait() -> Self {
        static DOOR: Mutex<()> = Mutex::new(());
        let _one_at_a_time = DOOR.lock();
        let room = RUNNABLE_PER_CORE * thread::available_parallelism().map_or(1, usize::from);
        while RUNNING.load(SeqCst) >= FEWEST_AT_ONCE {
            thread::sleep(PAUSE);
            if runnable_threads().is_none_or(|runnable| runnable <= room) {
                break;
            }
        }
        RUNNING.fetch_add(1, SeqCst);
        Self
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, SeqCst);
    }
}

/// Only Linux tells.
fn runnable_threads() -> Option<usize> {
    let load = fs::read_to_string("/proc/loadavg").ok()?;
    load.split([' ', '/']).nth(3)?.parse().ok()
}
