//! What the application and its machine do around dlock: runtimes, threads, panics and clocks.

use std::sync::{Arc, RwLock};
use std::{fs, thread};

use dlock::blocking::Block;
use dlock::{Backend, Runtime};

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    let on_async_std = tests![SINGLE => [a_smol_application_is_served]]
        .into_iter()
        .map(|test| Test { runs_in: |cell| cell.runtime == Runtime::AsyncStd, ..test });
    let free_of_tokio = tests![SINGLE, own_process => [redis_rs_under_async_std_starts_no_tokio]]
        .into_iter()
        .map(|test| Test {
            runs_in: |cell| (cell.backend, cell.runtime) == (Backend::RedisRs, Runtime::AsyncStd),
            is_ignored: !cfg!(target_os = "linux"),
            ..test
        });
    let with_faketime = tests![SINGLE => [a_wrong_wall_clock_has_no_effect]]
        .into_iter()
        .map(|test| Test { is_ignored: faketime_library().is_none(), ..test });
    let general = tests![
        SINGLE, own_process => [a_holder_keeps_its_lock_while_the_executor_is_blocked],
        ALL => [
            the_blocking_api_needs_no_runtime,
            a_guard_may_be_dropped_anywhere,
            a_client_outlives_the_runtime_that_made_it,
        ],
        SINGLE => [a_guard_is_released_from_a_one_thread_runtime_that_then_stands_still],
    ];
    general.into_iter().chain(on_async_std).chain(free_of_tokio).chain(with_faketime).collect()
}

fn outside_any_runtime<T: Send>(act: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let outcome = thread::scope(|scope| scope.spawn(act).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// One client waits for the other's lock, and is handed it.
async fn hand_over(cx: &Context) -> Result<(Client, Client)> {
    let (ours, theirs) = cx.pair().await?;
    let (blocker, mut waiter) = (theirs.mutex("a").lock().await?, ours.mutex("a").lock());
    assert!(stays_pending(&mut waiter).await);
    cx.wait_until_subscribed().await?;
    drop(blocker);
    soon("the waiter is served", waiter).await??.release().await?;
    Ok((ours, theirs))
}

async fn a_holder_keeps_its_lock_while_the_executor_is_blocked(cx: Context) -> Result<()> {
    let locks = cx.with_lease(SHORT_LEASE).connect().await?;
    let (kept, dropped) =
        (locks.mutex("a").lock().await?, cx.connect().await?.mutex("b").lock().await?);
    let gate = Arc::new(RwLock::new(()));
    {
        let _closed = gate.write().unwrap();
        for _ in 0..4 * ASYNC_STD_THREADS {
            let gate = gate.clone();
            cx.spawn(async move { drop(gate.read()) }).forget();
        }
        thread::sleep(A_WHILE);
        drop(dropped);
        thread::sleep(SHORT_LEASE + A_WHILE);
        assert!(kept.is_held());
        assert_eq!(cx.keys()?, [cx.lock_key("a")]);
    }
    Ok(kept.release().await?)
}

async fn the_blocking_api_needs_no_runtime(cx: Context) -> Result<()> {
    outside_any_runtime(|| {
        let ours = cx.builder().connect_blocking()?;
        let theirs = cx.builder().connect_blocking()?;
        let guard = ours.mutex("a").lock().block()?;
        assert_matches!(theirs.mutex("a").try_lock().block(), Ok(None));
        assert_matches!(theirs.mutex("a").lock().timeout(SLACK).block(), Err(Error::TimedOut(_)));

        let (token, waiter) =
            (guard.token(), thread::spawn(move || theirs.mutex("a").lock().block()));
        drop(guard);
        let next = waiter.join().expect("it does not panic")?;
        assert!(next.token() > token);
        Ok(next.release().block()?)
    })
}

async fn a_guard_may_be_dropped_anywhere(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let elsewhere = locks.mutex("outside a runtime").lock().await?;
    thread::spawn(|| drop(elsewhere)).join().expect("it does not panic");

    let unwound = locks.mutex("in a panic").lock().await?;
    let panicking = thread::spawn(move || {
        let _guard = unwound;
        std::panic::resume_unwind(Box::new("a panic that prints nothing"));
    });
    assert!(panicking.join().is_err());

    let cancelled = locks.mutex("in a cancelled task").lock().await?;
    drop(cx.spawn(async move { cancelled.lost().await }));
    cx.wait_until_no_keys().await
}

async fn a_client_outlives_the_runtime_that_made_it(cx: Context) -> Result<()> {
    let (locks, kept) = outside_any_runtime(|| {
        cx.cell.block_on(async {
            let locks = cx.connect().await?;
            let in_a_task = locks.mutex("dropped by the shutdown").lock().await?;
            let task = cx.spawn(async move { in_a_task.lost().await });
            Ok((locks.clone(), (task, locks.mutex("kept").lock().await?)))
        })
    })?;
    drop(kept);
    cx.wait_until_no_keys().await?;
    Ok(soon("it is granted", locks.mutex("later").lock()).await??.release().await?)
}

async fn a_guard_is_released_from_a_one_thread_runtime_that_then_stands_still(
    cx: Context,
) -> Result<()> {
    outside_any_runtime(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let _locks = runtime.block_on(async {
            let locks = cx.connect().await?;
            drop(locks.mutex("a").lock().await?);
            anyhow::Ok(locks)
        })?;
        cx.wait_until_no_keys().block()
    })
}

async fn a_smol_application_is_served(cx: Context) -> Result<()> {
    outside_any_runtime(|| {
        smol::block_on(async {
            let (ours, theirs) = hand_over(&cx).await?;
            let _guard = smol::spawn(ours.mutex("b").lock()).await?;
            assert_matches!(smol::spawn(theirs.mutex("b").try_lock()).await, Ok(None));
            Ok(())
        })
    })
}

async fn redis_rs_under_async_std_starts_no_tokio(cx: Context) -> Result<()> {
    let _clients = hand_over(&cx).await?;
    for thread in fs::read_dir("/proc/self/task")? {
        let name = fs::read_to_string(thread?.path().join("comm")).unwrap_or_default();
        assert!(!name.contains("tokio") && !name.contains("async-compat"), "{name}");
    }
    // Whatever its thread is called, a tokio runtime would add a reactor to async-std's.
    let files = fs::read_dir("/proc/self/fd")?.flatten().flat_map(|fd| fs::read_link(fd.path()));
    assert_eq!(files.filter(|file| file.ends_with("anon_inode:[eventpoll]")).count(), 1);
    Ok(())
}

/// Debian's `libfaketime` package.
fn faketime_library() -> Option<String> {
    let path = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
    fs::exists(&path).ok()?.then_some(path)
}

async fn a_wrong_wall_clock_has_no_effect(cx: Context) -> Result<()> {
    let (locks, library) = (cx.connect().await?, faketime_library().context("it is installed")?);
    let mut holders = Vec::new();
    for offset in ["+1h", "-1h"] {
        let environment = [
            ("LD_PRELOAD", &*library),
            ("FAKETIME", offset),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
        ];
        let holder = cx.with_lease(SHORT_LEASE).worker_with(&environment)?;
        let now = std::time::UNIX_EPOCH.elapsed()?.as_secs();
        assert!(holder.ask_number(Order::Clock)?.abs_diff(now) > 3000, "its clock is right");
        let earlier = Primitive::Mutex.on(&locks, offset).warm_up().await?;
        let token = holder.acquire(Primitive::Mutex, offset)?;
        assert!(token > earlier);
        holders.push((holder, locks.mutex(offset), token));
    }
    sleep(SHORT_LEASE + A_WHILE).await;
    for (holder, mutex, _) in &holders {
        assert_eq!(holder.ask(Order::IsHeld)?, Reply::Done);
        assert_matches!(mutex.try_lock().await, Ok(None));
        holder.kill()?;
    }
    for (_, mutex, token) in holders {
        assert!(soon("the lease ends", mutex.lock()).await??.token() > token);
    }
    Ok(())
}
