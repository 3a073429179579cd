//! The task that runs the machine's timers, on a thread that the application cannot block.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::Driver;
use super::exit::FlushAtExit;
use crate::clock::Instant;
use crate::machine::Machine;
use crate::runtime::until;

/// A runtime's timers stand still while the machine is suspended, and our clock does not.
const LONGEST_SLEEP: Duration = Duration::from_millis(500);

pub(super) async fn run(driver: Arc<Driver>, _flush: FlushAtExit) {
    loop {
        driver.update(Machine::handle_timeout);
        let woken = driver.wake_watchdog.listen();
        let next_timer = {
            let mut state = driver.state.lock();
            if state.machine.is_finished() && driver.open_votes.load(SeqCst) == 0 {
                break;
            }
            state.watchdog_wakes_at = state.machine.poll_timeout();
            state.watchdog_wakes_at
        };
        match next_timer - driver.now() {
            _ if next_timer == Instant::NEVER => woken.await,
            Duration::ZERO => {}
            pause => drop(until(driver.sleep(pause.min(LONGEST_SLEEP)), woken).await),
        }
    }
    driver.disconnect();
}
