//! Requests, replies and wake-ups that are lost, late or repeated.

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![SINGLE, each_primitive => [
        a_holder_that_is_cut_off_knows_before_the_next_is_granted,
        a_failed_renewal_is_tried_again,
        every_script_may_run_twice,
        an_acquire_whose_reply_is_lost_is_held_once,
        an_acquire_that_is_sent_again_is_held_once,
        a_late_acquire_is_undone_or_refused,
        a_late_release_spares_the_next_hold,
        a_late_renewal_does_not_bring_a_lock_back,
        a_release_whose_connection_breaks_is_finished,
        a_lost_wake_up_costs_one_poll,
    ]]
}

/// One name on a server of the test's own: for us through a proxy, and for a rival past it.
struct Scene {
    cx: Context,
    ours: Subject,
    theirs: Subject,
}

impl Scene {
    async fn set(cx: Context, primitive: Primitive) -> Result<Self> {
        let (cx, name) = (cx.with_proxy()?, cx.unique("a"));
        let ours = primitive.on(&cx.connect().await?, &name);
        let theirs = primitive.on(&cx.direct().connect().await?, &name);
        ours.warm_up().await?;
        Ok(Self { cx, ours, theirs })
    }

    /// Leaves no request of the acquire under way.
    async fn hold(&self) -> Result<Hold> {
        let hold = self.ours.acquire().await?;
        hold.renew().await?;
        Ok(hold)
    }
}

async fn a_holder_that_is_cut_off_knows_before_the_next_is_granted(
    cx: Context,
    primitive: Primitive,
) -> Result<()> {
    let scene = Scene::set(cx.with_lease(SHORT_LEASE), primitive).await?;
    // Validity that counted from the reply would outlast the server's lease by this.
    scene.cx.proxy().set_latency(A_WHILE);
    let hold = scene.hold().await?;
    scene.cx.proxy().blackhole();
    let view = (*hold).clone();
    let told = scene.cx.spawn(async move { view.lost().await });

    let _next = soon("the lease ends", scene.theirs.exclusive()).await??;
    assert!(!hold.is_held());
    assert!(futures::poll!(std::pin::pin!(hold.lost())).is_ready());
    soon("a task that waits for the loss is woken", told).await?;

    scene.cx.proxy().heal();
    assert_matches!(hold.renew().await, Err(Error::Lost(_)));
    Ok(())
}

async fn a_failed_renewal_is_tried_again(cx: Context, primitive: Primitive) -> Result<()> {
    let lease = 2 * SHORT_LEASE;
    let scene = Scene::set(cx.with_lease(lease), primitive).await?;
    let (hold, proxy) = (scene.hold().await?, scene.cx.proxy());
    let (first_lease_ends, mut rival) = (Instant::now() + lease, scene.theirs.exclusive());

    wait_until_fired(&proxy.on_next_script(Fault::DropRequest(Then::Close))).await?;
    proxy.refuse();
    sleep(A_WHILE).await;
    proxy.heal();
    assert_matches!(within(first_lease_ends + A_WHILE - Instant::now(), &mut rival).await, None);
    Ok(hold.release().await?)
}

async fn every_script_may_run_twice(cx: Context, primitive: Primitive) -> Result<()> {
    let scene = Scene::set(cx, primitive).await?;
    scene.cx.proxy().repeat_scripts(true);
    let first = scene.hold().await?;
    let waiting = primitive.on(&scene.cx.connect().await?, &scene.cx.unique("a"));
    let waiter = scene.cx.spawn(waiting.exclusive());
    scene.theirs.wait_for_waiters(1).await?;
    assert_eq!(scene.theirs.status().await?.holders.len(), 1);

    let token = first.token();
    first.release().await?;
    let second = soon("the waiter is served", waiter).await??;
    second.renew().await?;
    assert!(second.token() > token && scene.theirs.is_taken().await?);
    second.release().await?;
    scene.cx.wait_until_no_keys().await
}

async fn an_acquire_whose_reply_is_lost_is_held_once(
    cx: Context,
    primitive: Primitive,
) -> Result<()> {
    is_held_once_after(Fault::DropReply(Then::Close), Scene::set(cx, primitive).await?).await
}

async fn an_acquire_that_is_sent_again_is_held_once(
    cx: Context,
    primitive: Primitive,
) -> Result<()> {
    is_held_once_after(Fault::Resend, Scene::set(cx, primitive).await?).await
}

async fn is_held_once_after(fault: Fault, scene: Scene) -> Result<()> {
    let rule = scene.cx.proxy().on_next_script(fault);
    let hold = soon("it is granted", scene.hold()).await??;
    assert!(rule.fired() && scene.theirs.is_taken().await?);
    hold.release().await?;
    soon("one release frees it", scene.theirs.exclusive()).await??.release().await?;
    scene.cx.wait_until_no_keys().await
}

async fn a_late_acquire_is_undone_or_refused(cx: Context, primitive: Primitive) -> Result<()> {
    let (cx, limit) = (cx.with_proxy()?, Duration::from_secs(2));
    let locks = cx.builder().response_timeout(limit).connect().await?;
    let ours = primitive.on(&locks, &cx.unique("a"));
    ours.warm_up().await?;
    let stray = cx.proxy().on_next_script(Fault::DropRequest(Then::Close));
    ours.warm_up().await?;
    let given_up = Instant::now();

    stray.deliver()?;
    cx.wait_until_no_keys().await?;
    sleep((limit + A_WHILE).saturating_sub(given_up.elapsed())).await;
    stray.deliver()?;
    assert_eq!(cx.keys()?, [""; 0]);
    Ok(())
}

async fn a_late_release_spares_the_next_hold(cx: Context, primitive: Primitive) -> Result<()> {
    let scene = Scene::set(cx, primitive).await?;
    let first = scene.hold().await?;
    let release = scene.cx.proxy().on_next_script(Fault::Observe);
    first.release().await?;
    let second = scene.hold().await?;

    release.deliver()?;
    assert!(scene.theirs.is_taken().await?);
    Ok(second.release().await?)
}

async fn a_late_renewal_does_not_bring_a_lock_back(
    cx: Context,
    primitive: Primitive,
) -> Result<()> {
    let scene = Scene::set(cx, primitive).await?;
    let hold = scene.hold().await?;
    let renewal = scene.cx.proxy().on_next_script(Fault::Observe);
    hold.renew().await?;
    hold.release().await?;

    renewal.deliver()?;
    assert_eq!(scene.cx.keys()?, [""; 0]);
    Ok(())
}

async fn a_release_whose_connection_breaks_is_finished(
    cx: Context,
    primitive: Primitive,
) -> Result<()> {
    let scene = Scene::set(cx, primitive).await?;
    let (hold, proxy) = (scene.hold().await?, scene.cx.proxy());
    proxy.on_next_script(Fault::DropReply(Then::Close));
    assert_eq!(hold.release().await, Ok(()), "its own first try is not a loss");

    let hold = scene.hold().await?;
    proxy.refuse();
    assert_matches!(within(A_WHILE, hold.release()).await, None);
    assert!(scene.theirs.is_taken().await?);
    proxy.heal();
    scene.cx.wait_until_no_keys().await
}

async fn a_lost_wake_up_costs_one_poll(cx: Context, primitive: Primitive) -> Result<()> {
    let scene = Scene::set(cx, primitive).await?;
    scene.cx.proxy().drop_pushes(true);
    let blocker = scene.theirs.exclusive().await?;
    let waiter = scene.cx.spawn(scene.ours.acquire());
    scene.cx.wait_until_subscribed().await?;
    sleep(A_WHILE).await;

    blocker.release().await?;
    let released = Instant::now();
    assert!(soon("the waiter is served", waiter).await??.is_held());
    assert_within(LOST_WAKE_UP_COST, released);
    Ok(())
}
