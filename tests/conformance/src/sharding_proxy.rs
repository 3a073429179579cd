//! Proxies that shard and look like one server.

use dlock::Write;
use futures::future::try_join_all;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![SINGLE => [
        every_primitive_works_with_no_special_prefix,
        a_fenced_write_needs_the_slot_of_its_lock,
        no_command_has_over_3999_arguments,
    ]]
}

fn sharded(cx: &Context) -> Result<Context> {
    let cx = cx.with_proxy()?;
    cx.proxy().refuse_cross_slot();
    Ok(cx)
}

async fn every_primitive_works_with_no_special_prefix(cx: Context) -> Result<()> {
    let cx = sharded(&cx)?;
    // The second one's first request is made before it knows of the proxy.
    let (first, second) = (cx.connect().await?, cx.builder().connect_lazy()?);
    try_join_all(Primitive::ALL.map(async |primitive| {
        let hold = primitive.on(&second, &primitive.name()).acquire().await?;
        let mut waiting = cx.spawn(primitive.on(&first, &primitive.name()).exclusive());
        assert!(stays_pending(&mut waiting).await);
        let token = hold.token();
        hold.release().await?;
        let next = soon("the waiter is served", waiting).await??;
        assert!(next.token() > token);
        anyhow::Ok(next.release().await?)
    }))
    .await?;
    assert!(first.latch("ready").try_set_count(1).await?);
    assert_eq!(second.latch("ready").count_down().await?, 0);
    Ok(())
}

async fn a_fenced_write_needs_the_slot_of_its_lock(cx: Context) -> Result<()> {
    let cx = sharded(&cx)?;
    let guard = cx.connect().await?.mutex("{order}").lock().await?;
    assert_eq!(guard.fenced(Write::command("INCR").key("{order}:count")).await?.as_int(), Some(1));
    let elsewhere = guard.fenced(Write::command("INCR").key("count")).await;
    assert_matches!(elsewhere, Err(Error::BadInput(cause)) if cause.contains("hash tag"));
    Ok(())
}

async fn no_command_has_over_3999_arguments(cx: Context) -> Result<()> {
    let cx = sharded(&cx)?;
    cx.proxy().limit_arguments(3999);
    let locks = cx.connect().await?;
    // Requests that differ cannot share their arguments. The delay lets them pile up.
    cx.proxy().set_latency(A_WHILE);
    let take =
        |number: u32| locks.mutex(format!("{{slot}}{number}")).lock().label(number.to_string());
    let guards = try_join_all((0..3000).map(take)).await?;
    try_join_all(guards.into_iter().map(dlock::Guard::release)).await?;
    cx.wait_until_no_keys().await
}
