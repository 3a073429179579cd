//! Exclusion, tokens and renewal, with no faults.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use futures::future::try_join_all;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        ALL, each_primitive => [
            a_live_holder_outlasts_its_lease,
            contenders_take_turns_with_rising_tokens,
        ],
        SINGLE, each_primitive => [a_deleted_lock_is_noticed_by_the_next_renewal],
        QUORUM => [a_quorum_refuses_what_it_cannot_make_safe],
    ]
}

async fn a_live_holder_outlasts_its_lease(cx: Context, primitive: Primitive) -> Result<()> {
    let (cx, name) = (cx.with_lease(SHORT_LEASE), cx.unique("a"));
    let (ours, theirs) = cx.pair().await?;
    let hold = primitive.on(&ours, &name).acquire().await?;
    let mut rival = cx.spawn(primitive.on(&theirs, &name).exclusive());
    assert_matches!(within(SHORT_LEASE + A_WHILE, &mut rival).await, None);
    hold.release().await?;
    soon("the rival is served", rival).await??.release().await?;
    Ok(())
}

async fn contenders_take_turns_with_rising_tokens(cx: Context, primitive: Primitive) -> Result<()> {
    const WRITER: u64 = 1000;
    let (inside, last_token) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicU64::new(0)));
    let (ours, theirs) = cx.pair().await?;
    let contender = |locks: &Client, primitive: Primitive| {
        let (inside, last_token) = (inside.clone(), last_token.clone());
        let subject = primitive.on(locks, &cx.unique("a"));
        let weight = if primitive == Primitive::Read { 1 } else { WRITER };
        cx.spawn(async move {
            for _ in 0..4 {
                let hold = subject.acquire().await?;
                let others = inside.fetch_add(weight, SeqCst);
                assert!(others == 0 || others + weight < WRITER, "holds overlap");
                let highest = last_token.fetch_max(hold.token(), SeqCst);
                assert!(weight < WRITER || hold.token() > highest, "a token did not rise");
                assert!(hold.token() < 1 << 53);
                sleep(Duration::from_millis(1)).await;
                inside.fetch_sub(weight, SeqCst);
            }
            anyhow::Ok(())
        })
    };
    let rival = if primitive == Primitive::Read { Primitive::Write } else { primitive };
    let contenders = (0..3).flat_map(|_| [contender(&ours, primitive), contender(&theirs, rival)]);
    soon("all have had their turns", try_join_all(contenders)).await??;
    cx.wait_until_no_keys().await
}

async fn a_deleted_lock_is_noticed_by_the_next_renewal(
    cx: Context,
    primitive: Primitive,
) -> Result<()> {
    let lease = 3 * SHORT_LEASE;
    let locks = cx.with_lease(lease).connect().await?;
    let hold = primitive.on(&locks, &cx.unique("a")).acquire().await?;
    for key in cx.keys()? {
        cx.server().query::<()>(&["DEL", &key])?;
    }
    let deleted = Instant::now();
    soon("the loss is noticed", hold.lost()).await?;
    assert_within(lease / 3, deleted);
    assert_matches!(hold.renew().await, Err(Error::Lost(_)));
    assert!(!hold.is_held());
    assert_eq!(cx.keys()?, [""; 0]);
    Ok(())
}

async fn a_quorum_refuses_what_it_cannot_make_safe(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let mut refusals = Vec::new();
    for primitive in Primitive::ALL.into_iter().filter(|it| !it.is_offered_by_quorum()) {
        refusals.push(primitive.on(&locks, &cx.unique("a")).acquire().await.err());
    }
    let guard = locks.mutex("a").lock().await?;
    refusals.extend([
        locks.latch("b").try_set_count(1).await.err(),
        locks.latch("b").wait().await.err(),
        locks.semaphore("b", 2).available().await.err(),
        locks.once("b", LONG_LEASE).start().await.err(),
        guard.fenced(dlock::Write::command("PING")).await.err(),
        guard.detach().await.err(),
    ]);
    for refusal in refusals {
        assert_matches!(refusal, Some(Error::BadInput(cause)) if cause.contains("quorum"));
    }
    cx.wait_until_no_keys().await
}
