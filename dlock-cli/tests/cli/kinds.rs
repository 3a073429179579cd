//! Shared locks, permits, several names, latches and other libraries' locks.

use crate::site::Site;

#[test]
fn readers_share_and_a_writer_queues_behind_them() {
    let site = Site::single();
    let readers = [site.hold("-s x"), site.hold("-x -s x")];
    site.sh("dlock run -n x true").exits(1).prints("");
    site.sh("dlock run -n -s -x x true").exits(1).prints("");

    let writer = site.queue("x");
    site.await_waiters("x", 1);
    site.sh("dlock run -n -s x true").exits(1);
    assert!(!writer.has_started());
    readers.into_iter().for_each(|reader| reader.stop());
    writer.await_start();
    site.sh("dlock run -n x true").exits(1);
}

#[test]
fn readers_wait_for_a_mutex_and_then_enter_together() {
    let site = Site::single();
    let writer = site.hold("x");
    let readers = [site.queue("-s x"), site.queue("-s x")];
    site.sh("dlock run -s -n x true").exits(1).prints("");
    site.sh("dlock run -s -w 0.3 x true").exits(1).prints("");
    assert!(!readers.iter().any(|reader| reader.has_started()));
    writer.stop();
    readers.iter().for_each(|reader| reader.await_start());
}

#[test]
fn readers_have_a_place_in_a_mutexs_line() {
    let site = Site::single();
    let first = site.hold("x");
    let [one, other, writer, last] =
        [(1, "-s"), (2, "-s"), (3, ""), (4, "-s")].map(|(place, options)| {
            let waiter = site.queue(&format!("{options} x"));
            site.await_waiters("x", place);
            waiter
        });
    assert_eq!(site.status("x")["waiters"][0]["access"], "shared");
    first.stop();
    [&one, &other].iter().for_each(|reader| reader.await_start());
    assert_eq!(site.count("x", "waiters"), 2);
    [one, other].into_iter().for_each(|reader| reader.stop());
    writer.await_start();
    assert_eq!(site.count("x", "waiters"), 1);
    writer.stop();
    last.await_start();
}

#[test]
fn several_names_are_taken_together() {
    let site = Site::single();
    let holder = site.hold("b");
    site.sh("dlock run -n -v a --and b true").exits(1).mentions("\"b\" is held");
    site.sh("dlock run -n a true").exits(0);
    let waiter = site.queue("b --and c --and a");
    site.await_waiters("b", 1);
    holder.stop();
    waiter.await_start();
    assert_eq!(["a", "b", "c"].map(|name| site.count(name, "holders")), [1, 1, 1]);
    waiter.stop();

    let token = "$(dlock show --json $name | sed \"s/.*token.://; s/,.*//\")";
    let script =
        format!("echo $DLOCK_NAME $DLOCK_TOKENS; echo b $(for name in b a; do echo {token}; done)");
    let out = site.sh(&format!("dlock run b --and a -c '{script}'")).exits(0).out;
    assert_eq!(out.lines().next(), out.lines().nth(1));
}

#[test]
fn several_names_wait_for_the_readers_of_one() {
    let site = Site::single();
    let reader = site.hold("-s b");
    site.sh("dlock run -n a --and b true").exits(1).prints("");
    let waiter = site.queue("a --and b");
    site.await_waiters("b", 1);
    reader.stop();
    waiter.await_start();
    assert_eq!(["a", "b"].map(|name| site.count(name, "holders")), [1, 1]);
    let _readers = [site.hold("-s c --and d"), site.hold("-s d --and c")];
    site.sh("dlock run -n -s c --and a true").exits(1).prints("");
}

#[test]
fn a_plain_lock_is_shared_with_other_libraries() {
    let site = Site::single();
    let take =
        || site.server().query::<bool>(&["SET", "order", "python", "NX", "PX", "600000"]).unwrap();
    assert!(take());
    site.sh("dlock run --plain -n order true").exits(1);
    site.sh("dlock show --plain order").mentions("plain").mentions("python");
    site.sh("dlock unlock --force --plain order").exits(64).mentions("--allow-two-holders");
    site.sh("dlock unlock --force --allow-two-holders --plain order").exits(0).mentions("python");

    let holder = site.hold("--plain order");
    assert!(!take());
    holder.stop();
    assert!(take());
}

#[test]
fn the_default_excludes_a_programs_mutex() {
    let site = Site::single();
    let locks = dlock::builder(&site.urls[0]).connect_blocking().unwrap();
    let try_lock = || futures::executor::block_on(locks.mutex("x").try_lock()).unwrap();
    let holder = site.hold("x");
    assert!(try_lock().is_none());
    holder.stop();
    let _guard = try_lock().unwrap();
    site.sh("dlock run -n x true").exits(1);
}

#[test]
fn fair_waiters_run_in_order() {
    let site = Site::single();
    let holder = site.hold("x");
    let waiters = [1, 2, 3].map(|place| {
        let waiter = site.start(&format!("exec dlock run --fair x -c 'echo {place} >>order'"));
        site.await_waiters("x", place);
        waiter
    });
    holder.stop();
    waiters.into_iter().for_each(|waiter| drop(waiter.finish().exits(0)));
    site.sh("cat order").prints("1\n2\n3\n");
}

#[test]
fn permits_admit_that_many() {
    let site = Site::single();
    let (first, _second) = (site.hold("--permits 2 x"), site.hold("--permits 2 x"));
    site.sh("dlock run -n --permits 2 x true").exits(1);
    site.sh("dlock run -n x true").exits(64).mentions("semaphore");
    first.stop();
    site.sh("dlock run -n --permits 2 x true").exits(0);
}

#[test]
fn a_latch_opens_at_zero() {
    let site = Site::single();
    site.sh("dlock latch down gate").exits(1).mentions("not set");
    let waiter = site.start("exec dlock latch wait gate");
    site.sh("dlock latch set gate 2").exits(0).prints("");
    site.sh("dlock latch set gate 5").exits(1).mentions("already");
    site.sh("dlock latch down gate --id a; dlock latch down gate --id a").prints("1\n1\n");
    site.sh("dlock latch wait gate -w 0.1 -E 3").exits(3).prints("");
    site.sh("dlock ls").mentions("latch(1)");
    site.sh("dlock latch down gate").prints("0\n");
    waiter.finish().exits(0).prints("");
}

#[test]
fn redissons_lock_is_shared_with_java() {
    let site = Site::single();
    let server = site.server();
    server.query::<()>(&["HSET", "order", "some-client:17", "1"]).unwrap();
    server.query::<()>(&["PEXPIRE", "order", "600000"]).unwrap();
    site.sh("dlock run --redisson -n order true").exits(1);
    site.sh("dlock show --redisson order").mentions("java").mentions("some-client:17");
    site.sh("dlock unlock --force --allow-two-holders --redisson order").exits(0).mentions("java");

    let holder = site.hold("--redisson order");
    assert_eq!(server.keys("order").unwrap(), ["order"]);
    holder.stop();
    assert!(server.keys("order").unwrap().is_empty());
}
