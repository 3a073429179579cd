//! Passing a hold to another process.

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        QUEUED => [
            another_process_resumes_with_the_same_token,
            of_two_who_resume_a_ticket_one_gets_it,
            a_hold_that_is_never_resumed_runs_out,
            a_resumed_hold_is_renewed,
            the_first_ticket_leads_to_the_latest,
        ],
        SINGLE, each_primitive => [a_ticket_keeps_the_hold_and_resumes_once],
        SINGLE => [
        a_damaged_or_foreign_ticket_is_a_clear_error,
        a_reentered_guard_cannot_be_detached,
        lost_replies_cost_neither_ticket_nor_hold,
        a_task_that_was_handed_the_lock_detaches_its_own_token,
        a_fixed_lease_that_was_waited_for_is_detached_whole,
        a_dropped_resume_strands_no_name,
        a_detach_that_fails_leaves_no_name,
        a_readers_ticket_has_the_readers_lease,
        a_revoked_reader_gets_no_ticket,
    ],
    ]
}

async fn a_ticket_keeps_the_hold_and_resumes_once(cx: Context, primitive: Primitive) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let subject = primitive.on(&ours, &cx.unique("a"));
    let guard = match subject.acquire().await? {
        Hold::Guard(guard) => guard,
        Hold::Term(term) => (term.resign().await?, subject.exclusive().await?).1,
    };
    let (view, token) = (guard.held(), guard.token());
    let ticket = guard.detach().await?;
    assert!(!view.is_held() && subject.is_taken().await?);
    assert!(subject.status().await?.holders[0].is_detached);

    let resumed = theirs.resume(&ticket).await?;
    assert_eq!(resumed.token(), token);
    assert_matches!(ours.resume(&ticket).await, Err(Error::Lost(_)));
    resumed.renew().await?;
    assert!(subject.is_taken().await?);
    resumed.release().await?;
    assert_matches!(theirs.resume(&ticket).await, Err(Error::Lost(_)));
    cx.wait_until_no_keys().await
}

async fn another_process_resumes_with_the_same_token(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let permits = locks.semaphore("a", 5).acquire_many(2).await?;
    let (token, ticket) = (permits.token(), permits.detach().await?);
    locks.shutdown().await;

    let (seats, other) = (cx.connect().await?.semaphore("a", 5), cx.worker()?);
    assert_eq!(other.ask(Order::Resume(ticket))?, Reply::Number(token));
    assert_eq!(seats.available().await?, 3);
    assert_eq!(seats.status().await?.holders[0].pid, Some(other.pid()));
    assert_eq!(other.ask(Order::Release)?, Reply::Done);
    assert_eq!(seats.available().await?, 5);
    Ok(())
}

async fn of_two_who_resume_a_ticket_one_gets_it(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    let ticket = a.multi(["a", "b", "c"]).lock().await?.detach().await?;
    let outcomes = futures::join!(a.resume(&ticket), b.resume(&ticket));
    assert_matches!(
        outcomes,
        (Ok(guard), Err(Error::Lost(_))) | (Err(Error::Lost(_)), Ok(guard))
            if guard.tokens().count() == 3
    );
    Ok(())
}

async fn a_hold_that_is_never_resumed_runs_out(cx: Context) -> Result<()> {
    let locks = cx.with_lease(SHORT_LEASE).connect().await?;
    let ticket = locks.mutex("a").lock().await?.detach().await?;
    let detached = Instant::now();
    let next = soon("the hold runs out", locks.mutex("a").lock()).await??;
    assert_within(SHORT_LEASE, detached);
    assert_matches!(locks.resume(ticket).await, Err(Error::Lost(_)));
    Ok(next.release().await?)
}

async fn a_resumed_hold_is_renewed(cx: Context) -> Result<()> {
    let locks = cx.with_lease(SHORT_LEASE).connect().await?;
    let ticket = locks.mutex("a").lock().await?.detach_for(LONG_LEASE).await?;
    let guard = locks.resume(ticket).await?;
    assert!(locks.status("a").await?.holders[0].lease_left <= SHORT_LEASE);
    sleep(SHORT_LEASE + A_WHILE).await;
    Ok(guard.release().await?)
}

async fn a_damaged_or_foreign_ticket_is_a_clear_error(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let ticket = locks.mutex("a").lock().await?.detach().await?;
    for damaged in ["", "é", &ticket[..ticket.len() - 1], &ticket.to_lowercase()] {
        let result = locks.resume(damaged).await;
        assert_matches!(result, Err(Error::BadInput(cause)) if cause.contains("damaged"));
    }
    let foreign = cx.builder().prefix(cx.unique("other:")).connect().await?.resume(&ticket).await;
    assert_matches!(foreign, Err(Error::BadInput(cause)) if cause.contains("prefix"));
    Ok(locks.resume(ticket).await?.release().await?)
}

async fn a_reentered_guard_cannot_be_detached(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let (mutex, me) = (locks.mutex("a"), locks.owner());
    let (outer, inner) = (mutex.lock().owner(&me).await?, mutex.lock().owner(&me).await?);
    assert_matches!(inner.detach().await, Err(Error::BadInput(_)));
    outer.detach().await?;
    assert_matches!(mutex.try_lock().owner(&me).await, Ok(None));
    Ok(())
}

async fn lost_replies_cost_neither_ticket_nor_hold(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let locks = cx.connect().await?;
    let guard = locks.mutex("a").lock().await?;
    let token = guard.token();
    let detach = cx.proxy().on_next_script(Fault::DropReply(Then::Close));
    let ticket = guard.detach().await?;
    cx.proxy().on_next_script(Fault::DropReply(Then::Close));
    let guard = locks.resume(&ticket).await?;
    assert_eq!(guard.token(), token);

    detach.deliver()?;
    assert_matches!(locks.resume(&ticket).await, Err(Error::Lost(_)));
    Ok(guard.release().await?)
}

async fn a_task_that_was_handed_the_lock_detaches_its_own_token(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let mutex = locks.mutex("a");
    let pass = || async { mutex.lock().await.map(drop) };
    let detach = async {
        let guard = mutex.lock().await?;
        Ok((guard.token(), guard.detach().await?))
    };
    let ((), (), (token, ticket)) = futures::try_join!(pass(), pass(), detach)?;
    let resumed = locks.resume(ticket).await?;
    assert_eq!(resumed.token(), token);
    drop(resumed);
    assert!(mutex.lock().await?.token() > token);
    Ok(())
}

async fn a_fixed_lease_that_was_waited_for_is_detached_whole(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let (blocker, wait) = (theirs.mutex("a").lock().await?, ours.mutex("a").lock());
    let mut ticket = cx.spawn(async move { wait.fixed_lease(LONG_LEASE).await?.detach().await });
    cx.wait_until_subscribed().await?;
    assert!(stays_pending(&mut ticket).await);
    drop(blocker);
    soon("it is detached", ticket).await??;
    assert!(theirs.status("a").await?.holders[0].lease_left > LONG_LEASE / 2);
    Ok(())
}

async fn a_dropped_resume_strands_no_name(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let ticket = locks.multi(["a", "b", "c"]).lock().await?.detach().await?;
    drop(futures::FutureExt::now_or_never(locks.resume(ticket)));
    cx.wait_until_no_keys().await
}

async fn a_detach_that_fails_leaves_no_name(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let guard = ours.multi(["a", "b", "c"]).lock().await?;
    assert!(theirs.force_unlock("b").await?);
    assert_matches!(guard.detach().await, Err(Error::Lost(_)));
    cx.wait_until_no_keys().await
}

async fn the_first_ticket_leads_to_the_latest(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let first = ours.multi(["a", "b"]).lock().await?.detach().await?;
    assert_eq!(theirs.follow_ticket(&first).await?.1.as_ref(), Some(&first));
    let guard = theirs.resume(&first).await?;
    assert_matches!(ours.follow_ticket(&first).await, Ok((holder, None)) if !holder.is_detached);
    let latest = guard.detach().await?;
    assert_eq!(ours.follow_ticket(&first).await?.1.as_ref(), Some(&latest));
    ours.resume(latest).await?.release().await?;
    ours.multi(["a", "b"]).lock().await?.detach().await?;
    assert_matches!(ours.follow_ticket(&first).await, Err(Error::Lost(_)));
    Ok(())
}

async fn a_readers_ticket_has_the_readers_lease(cx: Context) -> Result<()> {
    let (lock, lease) = (cx.connect().await?.rwlock("report"), LONG_LEASE * 4);
    lock.read().lease(lease).await?.detach().await?;
    let holders = lock.status().await?.holders;
    assert!(holders.iter().any(|it| it.is_detached && it.lease_left > lease / 2));
    Ok(())
}

async fn a_revoked_reader_gets_no_ticket(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let lock = cx.connect().await?.rwlock("report");
    let guard = lock.read().await?;
    cx.proxy().drop_pushes(true);
    let unlocking = cx.connect().await?.rwlock("report").force_unlock().timeout(SHORT_LEASE / 4);
    let _ = unlocking.await;
    assert_matches!(guard.detach().await, Err(Error::Lost(_)));
    Ok(())
}
