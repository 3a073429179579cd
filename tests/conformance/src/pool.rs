//! Any free one of several resources.

use std::collections::BTreeSet;

use futures::future::try_join_all;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        QUEUED => [
            each_resource_has_one_holder,
            waiters_are_served_in_order_by_whichever_comes_free,
        ],
        SINGLE => [
            lists_that_differ_never_share_a_resource,
            a_resource_passes_through_a_ticket,
            an_empty_pool_is_an_error,
            a_resource_that_is_unlocked_by_force_returns_to_the_pool,
        ],
    ]
}

async fn each_resource_has_one_holder(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    let pool = |locks: &Client| locks.pool("gpus", (0..20).chain(0..5).map(|it| it.to_string()));
    let guards =
        try_join_all([&a, &b].repeat(10).into_iter().map(|it| cx.spawn(pool(it).acquire())))
            .await?;
    assert_eq!(guards.iter().map(|it| it.name()).collect::<BTreeSet<_>>().len(), 20);
    assert_matches!(pool(&a).try_acquire().await, Ok(None));
    assert_matches!(a.mutex("gpus:7").try_lock().await, Ok(None));
    drop(guards);
    cx.wait_until_no_keys().await
}

async fn waiters_are_served_in_order_by_whichever_comes_free(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    let pool = |locks: &Client| locks.pool("gpus", ["x", "y"]);
    let (one, other) = (pool(&a).acquire().await?, pool(&a).acquire().await?);
    let first = cx.spawn(pool(&b).acquire());
    wait_for_waiters(&a, "gpus", 1).await?;
    let mut second = cx.spawn(pool(&a).acquire());
    wait_for_waiters(&a, "gpus", 2).await?;

    let (freed, token) = (other.name().to_owned(), other.token());
    drop(other);
    let first = soon("the first is served", first).await??;
    assert!(first.name() == freed && first.token() > token);
    assert!(stays_pending(&mut second).await);
    let freed = one.name().to_owned();
    drop(one);
    assert_eq!(soon("the second is served", second).await??.name(), freed);
    Ok(())
}

async fn lists_that_differ_never_share_a_resource(cx: Context) -> Result<()> {
    let (old, new) = cx.pair().await?;
    let only = old.pool("gpus", ["x"]).acquire().await?;
    let pool = new.pool("gpus", ["x", "y", "z"]);
    let _outside = old.multi(["gpus:y", "gpus:z"]).lock().await?;
    assert_matches!(pool.try_acquire().await, Ok(None));
    let mut waiter = cx.spawn(pool.acquire());
    assert!(stays_pending(&mut waiter).await);
    drop(only);
    assert_eq!(soon("it is served", waiter).await??.name(), "x");
    Ok(())
}

async fn a_resource_passes_through_a_ticket(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    let ticket = a.pool("gpus", ["x"]).acquire().await?.detach().await?;
    let resumed = b.resume(ticket).await?;
    assert_eq!(resumed.name(), "x");
    resumed.release().await?;
    cx.wait_until_no_keys().await
}

async fn an_empty_pool_is_an_error(cx: Context) -> Result<()> {
    let empty = cx.connect().await?.pool("gpus", [""; 0]).acquire().await;
    assert_matches!(empty, Err(Error::BadInput(cause)) if cause.contains("number of resources"));
    Ok(())
}

async fn a_resource_that_is_unlocked_by_force_returns_to_the_pool(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let _stuck = ours.pool("gpus", ["x"]).acquire().await?;
    theirs.force_unlock("gpus:x").await?;
    let next = theirs.pool("gpus", ["x"]).acquire().fixed_lease(LONG_LEASE);
    Ok(soon("it is served", next).await??.release().await?)
}
