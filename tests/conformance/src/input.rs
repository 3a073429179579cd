//! Names are data, and limits are errors.

use dlock::limits;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        ALL => [any_name_is_a_lock_of_its_own],
        QUEUED => [
            any_name_works_for_every_primitive,
            a_name_is_one_kind_of_primitive_at_a_time,
            the_plain_and_the_fair_mutex_are_one_lock,
        ],
        SINGLE => [
            input_past_a_limit_is_an_immediate_error,
            input_at_a_limit_works,
            settings_past_a_limit_are_refused,
        ],
    ]
}

fn odd_names() -> Vec<String> {
    let names =
        ["{", "}", "{}", "{a}", "a", "A", "}{a}{", " ", "\0", "\r\n", "*", "\\", "é🔒", "token"];
    names.map(String::from).into_iter().chain(["é".repeat(limits::NAME_BYTES.end() / 2)]).collect()
}

async fn any_name_is_a_lock_of_its_own(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let (mut names, mut guards) = (odd_names(), Vec::new());
    for name in &names {
        guards.push(ours.mutex(name).try_lock().await?.with_context(|| format!("{name:?}"))?);
    }
    let mut waiter = cx.spawn(theirs.multi(&names).lock());
    assert!(stays_pending(&mut waiter).await);
    names.sort();
    assert_eq!(theirs.list("*").await?.into_iter().map(|it| it.name).collect::<Vec<_>>(), names);
    drop(guards);
    soon("the waiter has them all", waiter).await??.release().await?;
    cx.wait_until_no_keys().await
}

async fn any_name_works_for_every_primitive(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    for name in ["{", "{}", "}{a}", "\0\r\né"].map(|name| cx.unique(name)) {
        for primitive in
            [Primitive::Read, Primitive::Semaphore, Primitive::Redisson, Primitive::Plain]
        {
            let subject = primitive.on(&locks, &name);
            let (hold, waiter) = (subject.acquire().await?, cx.spawn(subject.exclusive()));
            subject.wait_for_waiters(1).await?;
            drop(hold);
            soon("the waiter is served", waiter).await??.release().await?;
        }
        assert!(locks.latch(&name).try_set_count(1).await?);
        assert_eq!(locks.latch(&name).count_down_as(&name).await?, 0);
    }
    Ok(())
}

async fn a_name_is_one_kind_of_primitive_at_a_time(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let use_as = async |kind, name| match kind {
        "mutex" => locks.mutex(name).try_lock().await,
        "rwlock" => locks.rwlock(name).try_read().await,
        "semaphore" => locks.semaphore(name, 2).try_acquire().await,
        _ => locks.latch(name).try_set_count(1).await.map(|_| None),
    };
    let kinds = ["mutex", "rwlock", "semaphore", "latch"];
    let mut previous = None;
    for first in kinds {
        if let Some(guard) = previous.take() {
            dlock::Guard::release(guard).await?;
        }
        previous = use_as(first, "a").await?;
        for second in kinds.into_iter().filter(|second| *second != first) {
            assert_matches!(
                use_as(second, "a").await,
                Err(Error::WrongKind { found, asked, .. })
                    if (found.as_str(), asked.as_str()) == (first, second)
            );
        }
    }
    Ok(())
}

async fn the_plain_and_the_fair_mutex_are_one_lock(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let plain = locks.mutex("a").lock().await?;
    assert_matches!(locks.fair_mutex("a").try_lock().await, Ok(None));
    drop(plain);
    let _fair = locks.fair_mutex("a").lock().await?;
    assert_matches!(locks.mutex("a").try_lock().await, Ok(None));
    Ok(())
}

async fn input_past_a_limit_is_an_immediate_error(cx: Context) -> Result<()> {
    use futures::FutureExt;

    let locks = cx.connect().await?;
    let (too_long, tick) = ("x".repeat(limits::NAME_BYTES.end() + 1), Duration::from_nanos(1));
    let (mutex, seats) = (locks.mutex("a"), locks.semaphore("a", 3));
    let acquires = [
        locks.mutex("").lock(),
        locks.mutex(&too_long).lock(),
        locks.rwlock(&too_long).read(),
        locks.redisson_lock("").lock(),
        locks.multi(["a", ""]).lock(),
        locks.multi([""; 0]).lock(),
        locks.multi((0..=*limits::MULTI_NAMES.end()).map(|it| it.to_string())).lock(),
        mutex.lock().label("x".repeat(limits::LABEL_BYTES.end() + 1)),
        mutex.lock().fixed_lease(*limits::LEASE.start() - tick),
        mutex.lock().fixed_lease(*limits::LEASE.end() + tick),
        mutex.lock().fixed_lease(Duration::MAX),
        seats.acquire_many(0),
        seats.acquire_many(4),
        seats.acquire().owner(&locks.owner()),
        locks.semaphore("a", 0).acquire(),
        locks.semaphore("a", limits::PERMITS.end() + 1).acquire(),
    ];
    let others = [
        locks.status("").now_or_never().map(Result::err),
        locks.latch("").count().now_or_never().map(Result::err),
        locks.latch("a").try_set_count(u32::MAX).now_or_never().map(Result::err),
        locks.latch("a").count_down_as(&too_long).now_or_never().map(Result::err),
        locks.once("a", Duration::ZERO).start().now_or_never().map(Result::err),
    ];
    let acquires = acquires.map(|acquire| acquire.now_or_never().map(Result::err));
    for (index, outcome) in acquires.into_iter().chain(others).enumerate() {
        assert_matches!((index, outcome), (_, Some(Some(Error::BadInput(_)))));
    }
    assert_eq!(cx.keys()?, [""; 0]);
    Ok(())
}

async fn input_at_a_limit_works(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let (label, most) = ("x".repeat(*limits::LABEL_BYTES.end()), *limits::PERMITS.end());
    let longest = locks.mutex("a").lock().label(&label).fixed_lease(*limits::LEASE.end());
    let guard = longest.timeout(Duration::from_secs(u64::MAX)).await?;
    assert_eq!(locks.status("a").await?.holders[0].label, label);

    let count_arguments = dlock::Write::script("return #ARGV");
    let write = (0..*limits::WRITE_ARGUMENTS.end()).fold(count_arguments, dlock::Write::arg);
    assert_matches!(guard.fenced(write.clone().arg(0)).await, Err(Error::BadInput(_)));
    assert_eq!(
        guard.fenced(write).await?.as_int(),
        (*limits::WRITE_ARGUMENTS.end()).try_into().ok()
    );

    let _nearly_all = locks.semaphore("b", most).acquire_many(most - 1).await?;
    assert_eq!(locks.semaphore("b", most).available().await?, 1);
    Ok(())
}

async fn settings_past_a_limit_are_refused(cx: Context) -> Result<()> {
    let builders = [
        cx.builder().lease(Duration::ZERO),
        cx.builder().lease(Duration::MAX),
        cx.builder().connect_timeout(Duration::ZERO),
        cx.builder().response_timeout(Duration::MAX),
        cx.builder().prefix("x".repeat(limits::LABEL_BYTES.end() + 1)),
        cx.builder().prefix("{"),
        cx.builder_for(""),
        cx.builder_for(cx.server().url().replace("redis", "http")),
    ];
    for builder in builders {
        assert_matches!(builder.connect().await, Err(Error::BadInput(_)));
    }
    Ok(())
}
