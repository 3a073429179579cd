//! Lets the releases of guards that were dropped just before the process ends reach the server.

use std::sync::{Arc, Mutex, Once, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::Driver;
use crate::machine::Machine;

static DRIVERS: Mutex<Vec<Weak<Driver>>> = Mutex::new(Vec::new());

#[expect(unsafe_code, reason = "the standard library has no hook that runs when `main` returns")]
pub(super) fn flush_at_exit(driver: &Arc<Driver>) {
    static HOOK: Once = Once::new();
    // SAFETY: `flush` takes no arguments, lives as long as the program, and cannot unwind into C.
    HOOK.call_once(|| _ = unsafe { libc::atexit(flush) });
    let mut drivers = DRIVERS.lock().unwrap_or_else(PoisonError::into_inner);
    drivers.retain(|driver| driver.strong_count() > 0);
    drivers.push(Arc::downgrade(driver));
}

extern "C" fn flush() {
    let drivers = std::mem::take(&mut *DRIVERS.lock().unwrap_or_else(PoisonError::into_inner));
    let mut drivers: Vec<_> = drivers.iter().filter_map(Weak::upgrade).collect();
    drivers.retain(|driver| driver.has_pending_releases());
    if drivers.is_empty() {
        return;
    }
    // This thread's thread-locals are already destroyed, and waking a task may need them.
    let waiting = std::thread::Builder::new().spawn(move || {
        let started = Instant::now();
        drivers.iter().for_each(|driver| driver.update(Machine::handle_exit));
        for driver in drivers {
            let limit = driver.context.settings.response_timeout;
            while driver.has_pending_releases() && started.elapsed() < limit {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    });
    drop(waiting.map(std::thread::JoinHandle::join));
}
