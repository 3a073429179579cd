//! What holds of the crates themselves, with no server.

use std::process::Command;
use std::time::Duration;

use dlock::*;

fn shared<T: Send + Sync + 'static>() {}

fn spawnable<T: Send + 'static>(_: impl Future<Output = T> + Send + 'static) {}

fn sendable(_: impl Future + Send) {}

/// The compiler checks these, so they are never called.
#[expect(dead_code)]
fn public_types_cross_threads(locks: Client, guard: Guard, other: Guard) {
    shared::<(Client, Builder, Error, Owner, Status, Write, Value)>();
    shared::<(Mutex, RwLock, Semaphore, MultiLock, Latch, Once, Election)>();
    shared::<(Guard, Held, Leadership, OnceRun)>();

    let mutex = locks.mutex("a");
    spawnable(connect("redis://127.0.0.1"));
    spawnable(mutex.lock());
    spawnable(mutex.try_lock());
    spawnable(mutex.lock().run(|held| async move { held.lost().await }));
    spawnable(locks.multi(["a"]).lock());
    spawnable(locks.latch("a").wait());
    spawnable(locks.election("a").campaign("me"));
    sendable(guard.lost());
    sendable(guard.renew());
    sendable(guard.fenced(Write::command("PING")));
    sendable(mutex.status());
    sendable(mutex.force_unlock());
    sendable(locks.list("*"));
    sendable(locks.resume("ticket"));
    sendable(locks.once("a", Duration::MAX).run(|_| async { Ok::<_, Error>(()) }));
    sendable(locks.shutdown());
    spawnable(guard.release());
    spawnable(other.detach());
}

#[test]
fn the_core_depends_on_no_redis_client_and_no_runtime() {
    let arguments =
        "tree --offline --package dlock-core --all-features --edges normal --prefix none";
    let tree = Command::new(env!("CARGO")).args(arguments.split(' ')).output().unwrap();
    assert!(tree.status.success(), "{}", String::from_utf8_lossy(&tree.stderr));
    let tree = String::from_utf8(tree.stdout).unwrap();
    let packages: Vec<_> = tree.lines().filter_map(|line| line.split(' ').next()).collect();
    assert!(packages.contains(&"event-listener"), "{packages:?}");

    let forbidden =
        ["redis", "fred", "tokio", "mio", "async-std", "smol", "async-io", "async-executor"];
    assert_eq!(forbidden.iter().find(|name| packages.contains(name)), None);
}
