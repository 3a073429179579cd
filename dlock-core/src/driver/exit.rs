//! Lets the releases of guards that were dropped just before the process ends reach the server.

use std::sync::{Arc, Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

use super::Driver;
use crate::machine::Machine;

static DRIVERS: Mutex<Vec<Arc<Driver>>> = Mutex::new(Vec::new());

/// Has a driver's releases flushed at exit, until this is dropped.
pub(super) struct FlushAtExit(Arc<Driver>);

impl FlushAtExit {
    #[expect(
        unsafe_code,
        reason = "the standard library has no hook that runs when `main` returns"
    )]
    pub(super) fn new(driver: &Arc<Driver>) -> Self {
        static HOOK: Once = Once::new();
        // SAFETY: `flush` takes no arguments, lives as long as the program, and cannot unwind into C.
        HOOK.call_once(|| _ = unsafe { libc::atexit(flush) });
        DRIVERS.lock().unwrap_or_else(PoisonError::into_inner).push(driver.clone());
        Self(driver.clone())
    }
}

impl Drop for FlushAtExit {
    fn drop(&mut self) {
        DRIVERS
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .retain(|it| !Arc::ptr_eq(it, &self.0));
    }
}

extern "C" fn flush() {
    let mut drivers = DRIVERS.lock().unwrap_or_else(PoisonError::into_inner).clone();
    drivers.retain(|driver| driver.has_pending_releases());
    if drivers.is_empty() {
        return;
    }
    // This thread's thread-locals are already destroyed, and waking a task may need them.
    let waiting = std::thread::Builder::new().spawn(move || {
        let started = Instant::now();
        drivers.iter().for_each(|driver| driver.update(Machine::handle_exit));
        for driver in drivers {
            while driver.has_pending_releases()
                && started.elapsed() < driver.settings.response_timeout
            {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    });
    drop(waiting.map(std::thread::JoinHandle::join));
}
