//! Sharing a lock with `SET NX PX` libraries, played here by the commands that they send.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use dlock::Write;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        &[Topology::Single, Topology::Quorum] => [
            each_side_excludes_the_other,
            a_release_that_is_not_announced_is_noticed_at_once,
            a_hold_that_the_other_side_has_taken_is_left_alone,
            status_names_the_other_holder_and_force_unlock_removes_it,
            a_poller_gets_a_turn_among_busy_tasks,
            a_poller_gets_a_turn_beside_one_busy_task,
        ],
        SINGLE => [
            our_own_waiters_are_served_in_order,
            a_key_with_no_ttl_is_held,
            a_fenced_write_runs_once_and_only_under_the_hold,
            a_key_of_another_type_is_an_error,
        ],
        QUORUM => [a_minority_that_the_other_side_has_left_is_no_obstacle],
    ]
}

/// Not text, as rslock's is not.
const VALUE: &[u8] = b"\xff\0theirs";
const LEASE_MS: u64 = 600_000;

struct Other<'a> {
    servers: &'a [Server],
    name: String,
}

impl<'a> Other<'a> {
    fn new(cx: &'a Context) -> Self {
        Self { servers: cx.deployment().servers(), name: cx.unique("a") }
    }

    fn try_lock(&self) -> Result<bool> {
        let mut set = redis::cmd("SET");
        set.arg(&self.name).arg(VALUE).arg("NX").arg("PX").arg(LEASE_MS);
        let mut votes = 0;
        for server in self.servers {
            votes += usize::from(set.query::<bool>(&mut server.connection()?)?);
        }
        if votes <= self.servers.len() / 2 {
            self.unlock()?;
        }
        Ok(votes > self.servers.len() / 2)
    }

    fn unlock(&self) -> Result<()> {
        let script = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end";
        let mut eval = redis::cmd("EVAL");
        eval.arg(script).arg(1).arg(&self.name).arg(VALUE);
        self.servers.iter().try_for_each(|server| Ok(eval.exec(&mut server.connection()?)?))
    }
}

async fn each_side_excludes_the_other(cx: Context) -> Result<()> {
    let other = Other::new(&cx);
    let ours = cx.connect().await?.plain_lock(&other.name);
    assert!(other.try_lock()?);
    assert_matches!(ours.try_lock().await, Ok(None));
    other.unlock()?;

    let guard = soon("it has been released", ours.lock().label("é")).await??;
    assert!(!other.try_lock()?);
    guard.renew().await?;
    // redis-py decodes the value.
    let values = other.servers.iter().map(|it| it.query::<Option<String>>(&["GET", &other.name]));
    let value = values.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().next();
    assert_matches!(value, Some(it) if it.ends_with(" é"));
    guard.release().await?;
    eventually("the other side gets it", async || other.try_lock()).await
}

async fn a_release_that_is_not_announced_is_noticed_at_once(cx: Context) -> Result<()> {
    let other = Other::new(&cx);
    let (ours, mut delays) = (cx.connect().await?.plain_lock(&other.name), Vec::new());
    for _ in 0..5 {
        eventually("the other side has it", async || other.try_lock()).await?;
        let mut waiter = cx.spawn(ours.lock());
        assert!(stays_pending(&mut waiter).await);
        other.unlock()?;
        let released = Instant::now();
        let guard = soon("the waiter is served", waiter).await??;
        delays.push(released.elapsed());
        guard.release().await?;
    }
    // The best, since the machine may be busy. The usual poll of a second would take 700 ms.
    assert!(delays.iter().any(|delay| *delay < A_WHILE), "{delays:?}");
    Ok(())
}

async fn a_hold_that_the_other_side_has_taken_is_left_alone(cx: Context) -> Result<()> {
    let other = Other::new(&cx);
    let ours = cx.connect().await?.plain_lock(&other.name);
    for renews in [true, false] {
        let guard = ours.lock().await?;
        for server in other.servers {
            server.query::<()>(&["SET", &other.name, "later", "PX", "60000"])?;
        }
        let ended = if renews { guard.renew().await } else { guard.release().await };
        assert_matches!(ended, Err(Error::Lost(_)));
        for server in other.servers {
            assert!(server.query::<i64>(&["PTTL", &other.name])? <= 60_000);
            assert_eq!(server.query::<String>(&["GETDEL", &other.name])?, "later");
        }
    }
    Ok(())
}

async fn status_names_the_other_holder_and_force_unlock_removes_it(cx: Context) -> Result<()> {
    let other = Other::new(&cx);
    let ours = cx.connect().await?.plain_lock(&other.name);
    other.try_lock()?;
    let status = ours.status().await?;
    assert_eq!(status.kind, Some(dlock::Kind::Plain));
    assert_matches!(status.holders[..], [it] if it.label == "ff00746865697273" && it.pid.is_none());
    assert!(ours.force_unlock().allow_two_holders().await?);
    cx.wait_until_no_keys().await?;
    assert!(!ours.force_unlock().await?);
    Ok(())
}

async fn a_poller_gets_a_turn_among_busy_tasks(cx: Context) -> Result<()> {
    a_poller_gets_a_turn(cx, 3).await
}

async fn a_poller_gets_a_turn_beside_one_busy_task(cx: Context) -> Result<()> {
    a_poller_gets_a_turn(cx, 1).await
}

async fn a_poller_gets_a_turn(cx: Context, tasks: usize) -> Result<()> {
    let (other, is_over) = (Other::new(&cx), Arc::new(AtomicBool::new(false)));
    let ours = cx.connect().await?.plain_lock(&other.name);
    let hog = |_| {
        let (ours, is_over) = (ours.clone(), is_over.clone());
        cx.spawn(async move {
            while !is_over.load(SeqCst) {
                ours.lock().run(|_| sleep(Duration::from_millis(700))).await?;
            }
            anyhow::Ok(())
        })
    };
    let hogs: Vec<_> = (0..tasks).map(hog).collect();
    eventually("our side has it", async || Ok(ours.status().await?.is_locked())).await?;
    // With no turn left to it, about one poll in a thousand would find the lock free.
    let started = Instant::now();
    while !other.try_lock()? {
        assert!(started.elapsed() < PATIENCE / 2, "the poller starves");
        sleep(Duration::from_millis(200)).await;
    }
    is_over.store(true, SeqCst);
    other.unlock()?;
    soon("our tasks go on", futures::future::try_join_all(hogs)).await?.map(drop)
}

async fn our_own_waiters_are_served_in_order(cx: Context) -> Result<()> {
    let other = Other::new(&cx);
    other.try_lock()?;
    let mut waiters = Vec::new();
    for place in 1..=3 {
        let subject = Primitive::Plain.on(&cx.connect().await?, &other.name);
        waiters.push(cx.spawn(subject.exclusive()));
        subject.wait_for_waiters(place).await?;
    }
    other.unlock()?;
    for waiter in waiters {
        soon("the next in line is served", waiter).await??.release().await?;
    }
    Ok(())
}

async fn a_key_with_no_ttl_is_held(cx: Context) -> Result<()> {
    let name = cx.unique("a");
    cx.server().query::<()>(&["SET", &name, "redis-py has no timeout by default"])?;
    let mut waiter = cx.spawn(cx.connect().await?.plain_lock(&name).lock());
    assert!(stays_pending(&mut waiter).await);
    cx.server().query::<()>(&["DEL", &name])?;
    Ok(soon("the waiter is served", waiter).await??.release().await?)
}

async fn a_fenced_write_runs_once_and_only_under_the_hold(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let (first, second) = cx.pair().await?;
    let count = || Write::command("INCR").key("count");
    let guard = first.plain_lock("a").lock().await?;
    for _ in 0..20 {
        guard.fenced(count()).await?;
    }
    let write = cx.proxy().on_next(|it| it.contains("INCR"), Fault::Observe);
    guard.fenced(count()).await?;
    guard.renew().await?;
    write.deliver()?;
    assert_eq!(cx.server().query::<i64>(&["GET", "count"])?, 21);

    // Its writes have lower numbers than the first client's.
    let resumed = second.resume(guard.detach().await?).await?;
    assert_eq!(resumed.fenced(count()).await?.as_int(), Some(22));
    assert!(cx.server().query::<i64>(&["PTTL", "a"])? > 0);
    cx.server().query::<()>(&["SET", "a", "later"])?;
    assert_matches!(resumed.fenced(count()).await, Err(Error::Lost(_)));
    Ok(())
}

async fn a_key_of_another_type_is_an_error(cx: Context) -> Result<()> {
    let (locks, name) = (cx.connect().await?, cx.unique("a"));
    let guard = locks.redisson_lock(&name).lock().await?;
    let refused = soon("it fails", locks.plain_lock(&name).lock()).await?;
    assert_matches!(refused, Err(Error::Refused(cause)) if cause.contains("WRONGTYPE"));
    Ok(guard.release().await?)
}

async fn a_minority_that_the_other_side_has_left_is_no_obstacle(cx: Context) -> Result<()> {
    let other = Other::new(&cx);
    other.servers[0].query::<()>(&["SET", &other.name, "left", "PX", "600000"])?;
    let guard =
        soon("a majority is free", cx.connect().await?.plain_lock(&other.name).lock()).await??;
    guard.renew().await?;
    guard.release().await?;
    assert_eq!(other.servers[0].query::<String>(&["GET", &other.name])?, "left");
    Ok(())
}
