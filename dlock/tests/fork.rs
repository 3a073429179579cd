//! A forked child has a copy of its parent's client and guards. This is a program of its own, since
//! another test's threads could hold a lock of the allocator or of the standard output at the fork.

use std::panic::{AssertUnwindSafe, catch_unwind};

use dlock::Error;
use dlock::blocking::Block;
use dlock_testkit::Server;

/// Runs `child` in a forked process, and says whether it ended in time with no panic.
#[expect(unsafe_code, reason = "the standard library has no fork without an exec")]
fn passes_in_child(child: impl FnOnce()) -> bool {
    let mut status = 0;
    // SAFETY: the child runs only `child`, and ends without the parent's destructors and exit hooks.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            libc::alarm(30);
            libc::_exit(catch_unwind(AssertUnwindSafe(child)).is_err().into());
        }
        libc::waitpid(pid, &mut status, 0) == pid && status == 0
    }
}

#[test]
fn a_child_can_neither_use_nor_release_what_its_parent_holds() {
    let server = Server::start().unwrap();
    let locks = dlock::builder(server.url()).connect_blocking().unwrap();
    let mut guard = Some(locks.mutex("stock").lock().block().unwrap());

    assert!(passes_in_child(|| {
        let guard = guard.take().unwrap();
        assert!(!guard.is_held());
        drop(guard);
        let is_refused = |error| matches!(error, Error::BadInput(it) if it.contains("forked"));
        assert!(is_refused(locks.mutex("free").try_lock().block().unwrap_err()));
        assert!(is_refused(locks.status("stock").block().unwrap_err()));
        assert!(is_refused(locks.latch("ready").wait().block().unwrap_err()));
        assert!(is_refused(locks.health().block().unwrap_err()));

        let own = dlock::builder(server.url()).connect_blocking().unwrap();
        assert!(own.mutex("stock").try_lock().block().unwrap().is_none());
        own.mutex("free").lock().block().unwrap().release().block().unwrap();
    }));
    guard.unwrap().release().block().unwrap();
}
