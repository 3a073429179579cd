//! Futures that are dropped part of the way.

use std::pin::pin;
use std::task::Poll;

use futures::future::poll_fn;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        ALL, each_primitive => [dropping_at_any_step_leaves_nothing],
        SINGLE, each_primitive => [
            an_acquire_cancelled_after_its_grant_is_released,
            a_cancelled_waiter_leaves_at_once,
        ],
    ]
}

/// Drops `future` after this many steps, a step being a poll or the wake-up that follows one.
/// Gives its output if it finished first.
async fn drop_after<T>(mut steps: usize, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    poll_fn(|context| {
        if steps == 0 {
            return Poll::Ready(None);
        }
        match future.as_mut().poll(context) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending if steps == 1 => Poll::Ready(None),
            Poll::Pending => {
                steps -= 2;
                Poll::Pending
            }
        }
    })
    .await
}

async fn dropping_at_any_step_leaves_nothing(cx: Context, primitive: Primitive) -> Result<()> {
    let ((ours, theirs), name) = (cx.pair().await?, cx.unique("a"));
    let (ours, theirs) = (primitive.on(&ours, &name), primitive.on(&theirs, &name));
    let whole_cycle = || async { ours.acquire().await?.release().await };
    for is_contended in [false, true] {
        for steps in 1.. {
            let blocker = soon("the lock is free", theirs.exclusive()).await??;
            if is_contended {
                let unblock = async { (sleep(Duration::from_millis(20)).await, drop(blocker)) };
                cx.spawn(unblock).forget();
            } else {
                blocker.release().await?;
            }
            if let Some(result) = soon("it moves", drop_after(steps, whole_cycle())).await? {
                result?;
                break;
            }
        }
    }
    cx.wait_until_no_keys().await?;
    eventually("no subscription is left", async || Ok(cx.channels()?.is_empty())).await
}

async fn an_acquire_cancelled_after_its_grant_is_released(
    cx: Context,
    primitive: Primitive,
) -> Result<()> {
    let cx = cx.with_proxy()?;
    let ours = primitive.on(&cx.connect().await?, &cx.unique("a"));
    ours.warm_up().await?;
    cx.proxy().on_next_script(Fault::DelayReply(Duration::from_secs(1)));
    let mut acquire = ours.acquire();
    // Only a thread that stalls for the whole delay has the hold already.
    let early = futures::poll!(&mut acquire);
    eventually("the server has granted it", async || Ok(!cx.keys()?.is_empty())).await?;
    drop((acquire, early));
    cx.wait_until_no_keys().await
}

async fn a_cancelled_waiter_leaves_at_once(cx: Context, primitive: Primitive) -> Result<()> {
    let ((ours, theirs), name) = (cx.pair().await?, cx.unique("a"));
    let _blocker = primitive.on(&theirs, &name).exclusive().await?;
    let ours = primitive.on(&ours, &name);
    let mut waiter = ours.acquire();
    let is_queued = async || {
        assert!(futures::poll!(&mut waiter).is_pending());
        Ok(ours.status().await?.waiters.len() == 1)
    };
    eventually("it waits", is_queued).await?;
    drop(waiter);
    // This one may share a flight with the withdrawal. The next comes after it.
    ours.status().await?;
    assert_eq!(ours.status().await?.waiters, []);
    Ok(())
}
