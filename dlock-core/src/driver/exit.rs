//! Lets the releases of guards that were dropped just before the process ends reach the server.

use std::sync::{Arc, Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

use super::Driver;
use crate::machine::Machine;

/// A loss that is the reason for the exit should still reach the log.
const TIME_FOR_EVENTS: Duration = Duration::from_millis(100);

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

fn is_worth_waiting_for(driver: &Driver, waited: Duration) -> bool {
    driver.is_still_releasing(waited)
        || waited < TIME_FOR_EVENTS && !driver.is_inherited() && driver.reporter.is_busy()
}

extern "C" fn flush() {
    let mut drivers = DRIVERS.lock().unwrap_or_else(PoisonError::into_inner).clone();
    drivers.retain(|driver| is_worth_waiting_for(driver, Duration::ZERO));
    if drivers.is_empty() {
        return;
    }
    // This thread's thread-locals are already destroyed, and waking a task may need them.
    let waiting = std::thread::Builder::new().spawn(move || {
        let started = Instant::now();
        drivers.iter().for_each(|driver| driver.update(Machine::handle_exit));
        for driver in drivers {
            while is_worth_waiting_for(&driver, started.elapsed()) {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    });
    drop(waiting.map(std::thread::JoinHandle::join));
}
