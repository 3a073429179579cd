//! Taking a lock from its holder.

use dlock::error::{LossReason, Reason};

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        ALL, each_primitive => [the_holder_is_told_before_the_next_one_enters],
        ALL => [
            a_token_spares_a_later_holder,
            a_holder_that_winds_down_keeps_others_out_until_it_has_stopped,
        ],
        SINGLE => [
            a_frozen_holders_lock_passes_on_when_it_would_have_stopped_trusting_it,
            two_holders_have_to_be_asked_for,
            a_later_task_of_a_turn_is_named_by_its_own_token,
            a_revoked_hold_cannot_become_a_ticket,
            another_librarys_holder_is_only_removed_on_request,
        ],
    ]
}

async fn the_holder_is_told_before_the_next_one_enters(
    cx: Context,
    primitive: Primitive,
) -> Result<()> {
    let ((ours, theirs), name) = (cx.pair().await?, cx.unique("a"));
    let (stuck, theirs) =
        (primitive.on(&ours, &name).acquire().await?, primitive.on(&theirs, &name));
    let (held, next) = (dlock::Held::clone(&stuck), theirs.exclusive());
    let waiter = cx.spawn(async move { next.await.map(|guard| (held.is_held(), guard)) });
    theirs.wait_for_waiters(1).await?;

    // The lease is far longer than this waits, so only a message can have told the holder.
    assert!(soon("it is unlocked", theirs.force_unlock()).await??);
    assert_matches!(stuck.loss(), Some(loss) if loss.reason() != LossReason::Expired);
    let token = stuck.token();
    // A multi-lock's other names pass on with its guard.
    assert_matches!(stuck.release().await, Err(Error::Lost(_)));
    let (were_two, next) = soon("the waiter is served", waiter).await??;
    assert!(!were_two && next.token() > token);
    Ok(next.renew().await?)
}

async fn a_token_spares_a_later_holder(cx: Context) -> Result<()> {
    let (ours, operator) = cx.pair().await?;
    let earlier = ours.mutex("a").lock().await?.token();
    let later = ours.mutex("a").lock().await?;
    assert_eq!(operator.force_unlock("a").token(earlier).await, Ok(false));
    later.renew().await?;
    assert_eq!(operator.force_unlock("a").token(later.token()).await, Ok(true));
    assert!(!later.is_held());
    Ok(())
}

async fn a_holder_that_winds_down_keeps_others_out_until_it_has_stopped(cx: Context) -> Result<()> {
    let (ours, operator) = cx.pair().await?;
    let guard = ours.mutex("a").lock().await?;
    guard.wind_down_on_loss();
    let mut unlocking = cx.spawn(operator.force_unlock("a"));
    soon("the holder is told", guard.lost()).await?;
    assert!(stays_pending(&mut unlocking).await);
    assert_matches!(ours.mutex("a").try_lock().await, Ok(None));
    assert!(operator.status("a").await?.holders[0].is_revoked);

    drop(guard);
    let stopped = Instant::now();
    assert_eq!(soon("it passes on", unlocking).await?, Ok(true));
    assert_within(A_WHILE, stopped);
    Ok(())
}

async fn a_frozen_holders_lock_passes_on_when_it_would_have_stopped_trusting_it(
    cx: Context,
) -> Result<()> {
    let (operator, holder) = (cx.connect().await?, cx.with_lease(2 * SHORT_LEASE).worker()?);
    holder.acquire(Primitive::Mutex, "a")?;
    holder.pause()?;
    let deadline = Instant::now() + operator.status("a").await?.holders[0].lease_left;
    assert_matches!(operator.force_unlock("a").timeout(A_WHILE).await, Err(Error::TimedOut(_)));
    assert_eq!(soon("the lease ends", operator.force_unlock("a")).await?, Ok(true));
    assert!(Instant::now() + Duration::from_millis(5) >= deadline);
    Ok(())
}

async fn two_holders_have_to_be_asked_for(cx: Context) -> Result<()> {
    let (operator, holder) = (cx.connect().await?, cx.worker()?);
    holder.acquire(Primitive::Mutex, "a")?;
    holder.pause()?;
    assert_eq!(
        soon("it is unlocked", operator.force_unlock("a").allow_two_holders()).await?,
        Ok(true)
    );
    assert_matches!(operator.mutex("a").try_lock().await, Ok(Some(_)));
    Ok(())
}

async fn a_later_task_of_a_turn_is_named_by_its_own_token(cx: Context) -> Result<()> {
    let (ours, operator) = cx.pair().await?;
    let mutex = ours.mutex("a");
    // A busy machine can end a turn before its second task.
    let (first, second) = loop {
        let blocker = operator.mutex("a").lock().await?;
        let mut both = Box::pin(futures::future::join(
            async { mutex.lock().await.map(|guard| guard.token()) },
            mutex.lock(),
        ));
        assert!(stays_pending(&mut both).await);
        let again = mutex.lock();
        drop(blocker);
        let (first, second) = both.await;
        let (_, second) = (first?, second?);
        // Only a turn that follows a turn has tokens in reserve.
        let mut both = Box::pin(futures::future::join(
            async { again.await.map(|guard| guard.token()) },
            mutex.lock(),
        ));
        assert!(stays_pending(&mut both).await);
        drop(second);
        match both.await {
            (Ok(first), Ok(second)) if second.token() == first + 1 => break (first, second),
            (first, second) => drop((first?, second?)),
        }
    };
    assert_eq!(operator.force_unlock("a").token(first).await, Ok(false));
    assert_eq!(operator.force_unlock("a").token(second.token()).await, Ok(true));
    Ok(())
}

async fn a_revoked_hold_cannot_become_a_ticket(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let (ours, operator) = (cx.connect().await?, cx.direct().connect().await?);
    cx.proxy().drop_pushes(true);
    let guard = ours.mutex("a").lock().await?;
    assert_matches!(operator.force_unlock("a").timeout(A_WHILE).await, Err(Error::TimedOut(_)));
    assert_matches!(guard.detach().await, Err(Error::Lost(_)));
    cx.wait_until_no_keys().await
}

async fn another_librarys_holder_is_only_removed_on_request(cx: Context) -> Result<()> {
    let (name, locks) = (cx.unique("a"), cx.connect().await?);
    cx.server().query::<()>(&["SET", &name, "theirs", "PX", "600000"])?;
    let refused = locks.plain_lock(&name).force_unlock().await;
    assert_matches!(refused, Err(error) if error.reason() == Some(Reason::ForeignHolder));
    assert_eq!(locks.plain_lock(&name).force_unlock().allow_two_holders().await, Ok(true));
    Ok(())
}
