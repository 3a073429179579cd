//! Sharing a lock with Java, played here by the commands that Redisson sends.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![SINGLE => [
        each_side_excludes_the_other,
        a_waiter_hears_of_javas_release,
        java_hears_of_our_release,
        a_crashed_java_holder_is_waited_out,
        status_names_a_java_holder_and_force_unlock_removes_it,
        java_gets_a_turn_among_busy_tasks,
    ]]
}

const JAVA_THREAD: &str = "6f1c2f0e-8a53-4d5b-9c1e-2b7d4e9a0c11:42";
const JAVA_LOCK: &str = "
    if redis.call('EXISTS', KEYS[1]) == 1 and redis.call('HEXISTS', KEYS[1], ARGV[1]) == 0 then
      return 0
    end
    redis.call('HINCRBY', KEYS[1], ARGV[1], 1)
    return redis.call('PEXPIRE', KEYS[1], ARGV[2])";

struct Java<'a> {
    server: &'a Server,
    name: String,
}

impl<'a> Java<'a> {
    fn new(cx: &'a Context) -> Self {
        Self { server: cx.server(), name: cx.unique("a") }
    }

    fn channel(&self) -> String {
        format!("redisson_lock__channel:{{{}}}", self.name)
    }

    fn try_lock(&self, lease: Duration) -> Result<bool> {
        let lease = lease.as_millis().to_string();
        Ok(self.server.query(&["EVAL", JAVA_LOCK, "1", &self.name, JAVA_THREAD, &lease])?)
    }

    /// Returns how many heard of it.
    fn unlock(&self) -> Result<u32> {
        self.server.query::<()>(&["DEL", &self.name])?;
        Ok(self.server.query(&["PUBLISH", &self.channel(), "0"])?)
    }

    fn listen<T>(&self, with: impl FnOnce(&mut redis::PubSub<'_>) -> Result<T>) -> Result<T> {
        let mut connection = self.server.connection()?;
        let mut subscription = connection.as_pubsub();
        subscription.subscribe(self.channel())?;
        with(&mut subscription)
    }
}

async fn each_side_excludes_the_other(cx: Context) -> Result<()> {
    let java = Java::new(&cx);
    let ours = cx.connect().await?.redisson_lock(&java.name);
    assert!(java.try_lock(LONG_LEASE)?);
    assert_matches!(ours.try_lock().await, Ok(None));
    java.unlock()?;

    let guard = ours.try_lock().await?.context("Java has released it")?;
    assert!(!java.try_lock(LONG_LEASE)?);
    guard.release().await?;
    assert!(java.try_lock(LONG_LEASE)?);
    Ok(())
}

async fn a_waiter_hears_of_javas_release(cx: Context) -> Result<()> {
    let java = Java::new(&cx);
    java.try_lock(LONG_LEASE)?;
    let waiter = cx.spawn(cx.connect().await?.redisson_lock(&java.name).lock());
    eventually("it listens", async || Ok(cx.channels()?.contains(&java.channel()))).await?;
    assert_eq!(java.unlock()?, 1);
    assert!(soon("the waiter is served", waiter).await??.is_held());
    Ok(())
}

async fn java_hears_of_our_release(cx: Context) -> Result<()> {
    let java = Java::new(&cx);
    let guard = cx.connect().await?.redisson_lock(&java.name).lock().await?;
    let message: String = java.listen(|subscription| {
        drop(guard);
        Ok(subscription.get_message()?.get_payload()?)
    })?;
    assert_eq!(message, "0");
    Ok(())
}

async fn a_crashed_java_holder_is_waited_out(cx: Context) -> Result<()> {
    let (java, lease) = (Java::new(&cx), Duration::from_secs(1));
    let ours = cx.connect().await?.redisson_lock(&java.name);
    java.try_lock(lease)?;
    let crashed = Instant::now();
    soon("its lease ends", ours.lock()).await??.release().await?;
    assert_within(lease, crashed);
    Ok(())
}

async fn status_names_a_java_holder_and_force_unlock_removes_it(cx: Context) -> Result<()> {
    let java = Java::new(&cx);
    let ours = cx.connect().await?.redisson_lock(&java.name);
    java.try_lock(LONG_LEASE)?;
    let status = ours.status().await?;
    assert_eq!(status.kind, Some(dlock::Kind::Redisson));
    assert_matches!(status.holders[..], [it] if it.label == JAVA_THREAD && it.pid.is_none());
    assert_eq!(
        (ours.force_unlock().allow_two_holders().await?, ours.force_unlock().await?),
        (true, false)
    );
    assert_eq!(cx.keys()?, [""; 0]);
    Ok(())
}

async fn java_gets_a_turn_among_busy_tasks(cx: Context) -> Result<()> {
    let (java, is_over) = (Java::new(&cx), Arc::new(AtomicBool::new(false)));
    let ours = cx.connect().await?.redisson_lock(&java.name);
    let first = ours.lock().await?;
    let hogs = [(); 3].map(|()| {
        let (ours, is_over) = (ours.clone(), is_over.clone());
        cx.spawn(async move {
            while !is_over.load(SeqCst) {
                ours.lock().run(|_| sleep(Duration::from_millis(20))).await?;
            }
            anyhow::Ok(())
        })
    });
    let started = Instant::now();
    java.listen(|subscription| {
        drop(first);
        while !java.try_lock(LONG_LEASE)? {
            assert!(started.elapsed() < PATIENCE, "Java starves");
            subscription.get_message()?;
        }
        Ok(())
    })?;
    is_over.store(true, SeqCst);
    java.unlock()?;
    soon("our tasks go on", futures::future::try_join_all(hogs)).await?.map(drop)
}
