//! Tokens, and writes that take effect only while a hold stands.

use dlock::error::Reason;
use dlock::{Value, Write};
use futures::FutureExt;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        QUEUED => [
            a_fenced_write_gives_its_reply,
            a_paused_holders_late_write_is_rejected,
            a_write_is_rejected_before_the_holder_knows_of_its_loss,
            a_scripts_error_is_refused_alone,
        ],
        SINGLE => [
            a_repeated_write_runs_once,
            a_write_whose_reply_is_lost_is_not_sent_again,
            a_delayed_write_does_not_land_in_the_next_tasks_hold,
            tokens_rise_across_a_restart_with_no_data,
            tokens_rise_while_the_servers_clock_is_behind_them,
            a_writers_delayed_write_does_not_land_under_a_read_lock,
        ],
    ]
}

/// A lock's name, and a key in the same Cluster slot.
const NAME: &str = "{item}";

fn stock_key(cx: &Context) -> String {
    format!("{NAME}:{}stock", cx.prefix)
}

fn increment(cx: &Context) -> Write {
    Write::command("INCR").key(stock_key(cx))
}

async fn read_stock(cx: &Context, held: &dlock::Held) -> Result<Value> {
    Ok(held.fenced(Write::command("GET").key(stock_key(cx))).await?)
}

async fn a_fenced_write_gives_its_reply(cx: Context) -> Result<()> {
    let guard = cx.connect().await?.mutex(NAME).lock().await?;
    assert_eq!(read_stock(&cx, &guard).await?, Value::Nil);
    assert_eq!(guard.fenced(increment(&cx)).await?, Value::Int(1));
    let script = Write::script("return { redis.call('INCRBY', KEYS[1], ARGV[1]), ARGV[2], #ARGV }");
    let reply = guard.fenced(script.key(stock_key(&cx)).arg(4).bytes([0, 255])).await?;
    let expected = [Value::Int(5), Value::Bytes([0, 255].into()), Value::Int(2)];
    assert_eq!(reply.as_array(), Some(&expected[..]));

    let wrong_type = guard.fenced(Write::command("HLEN").key(stock_key(&cx))).await;
    assert_matches!(wrong_type, Err(Error::Refused(cause)) if cause.contains("WRONGTYPE"));
    guard.release().await?;
    cx.wait_until_no_keys().await
}

async fn a_paused_holders_late_write_is_rejected(cx: Context) -> Result<()> {
    let (locks, holder) = (cx.connect().await?, cx.with_lease(SHORT_LEASE).worker()?);
    holder.acquire(Primitive::Mutex, NAME)?;
    assert_eq!(holder.ask(Order::Set(stock_key(&cx), "1".into()))?, Reply::Done);
    holder.pause()?;
    holder.tell(Order::Set(stock_key(&cx), "late".into()))?;
    let guard = soon("the lease ends", locks.mutex(NAME).lock()).await??;
    guard.fenced(increment(&cx)).await?;

    holder.resume()?;
    assert_eq!(holder.reply()?, Reply::Lost);
    assert_eq!(read_stock(&cx, &guard).await?.as_str(), Some("2"));
    Ok(())
}

async fn a_write_is_rejected_before_the_holder_knows_of_its_loss(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    let stale = ours.multi([NAME, "{item} too"]).lock().await?;
    for server in cx.deployment().primaries()? {
        // The other nodes of a Cluster refuse.
        let _ = server.query::<()>(&["DEL", &cx.lock_key("{item} too")]);
    }
    let next = theirs.mutex("{item} too").lock().await?;
    assert_matches!(stale.fenced(increment(&cx)).await, Err(Error::Lost(_)));
    assert!(!stale.is_held());
    assert_eq!(read_stock(&cx, &next).await?, Value::Nil);
    Ok(())
}

async fn a_repeated_write_runs_once(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let locks = cx.connect().await?;
    let guard = locks.semaphore(NAME, 2).acquire().await?;
    cx.proxy().repeat_scripts(true);
    for expected in 1..=3 {
        assert_eq!(guard.fenced(increment(&cx)).await?, Value::Int(expected));
    }
    Ok(())
}

async fn a_write_whose_reply_is_lost_is_not_sent_again(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let guard = cx.connect().await?.mutex(NAME).lock().await?;
    guard.fenced(increment(&cx)).await?;
    cx.proxy().on_next_script(Fault::DropReply(Then::Close));
    assert_matches!(guard.fenced(increment(&cx)).await, Err(Error::Unreachable(_)));
    assert_eq!(read_stock(&cx, &guard).await?.as_str(), Some("2"));
    Ok(())
}

async fn a_delayed_write_does_not_land_in_the_next_tasks_hold(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let mutex = cx.connect().await?.mutex(NAME);
    read_stock(&cx, &*mutex.lock().await?).await?;
    let is_write = |request: &dlock_testkit::Request| request.contains("INCR");
    let delayed = cx.proxy().on_next(is_write, Fault::DropRequest(Then::Close));

    // The second and third task of a line can share a turn, and so an entry on the server.
    let impatient = async {
        let guard = mutex.lock().await?;
        // The connection may close within that one poll. The write is in doubt either way.
        let write = guard.fenced(increment(&cx)).now_or_never();
        assert_matches!(write, None | Some(Err(Error::Unreachable(_))));
        Ok(())
    };
    let opener = async { mutex.lock().await.map(drop) };
    let ((), (), next) = futures::try_join!(opener, impatient, mutex.lock())?;
    wait_until_fired(&delayed).await?;
    delayed.deliver()?;
    assert_eq!(read_stock(&cx, &next).await?, Value::Nil);
    Ok(())
}

/// The tokens of many tasks that hand the lock to each other, in the order of their holds.
async fn tokens_of_a_crowd(locks: &Client) -> Result<Vec<u64>> {
    let hold = |_| async { locks.mutex("a").lock().await.map(|guard| guard.token()) };
    Ok(futures::future::try_join_all((0..30).map(hold)).await?)
}

async fn tokens_rise_across_a_restart_with_no_data(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let locks = cx.connect().await?;
    let mut tokens = tokens_of_a_crowd(&locks).await?;
    cx.server().restart()?;
    tokens.extend(tokens_of_a_crowd(&locks).await?);
    assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
    Ok(())
}

async fn tokens_rise_while_the_servers_clock_is_behind_them(cx: Context) -> Result<()> {
    let (ours, theirs) = cx.pair().await?;
    // What a server finds once its clock has been set back by a day.
    let mark = Primitive::Mutex.on(&ours, "a").warm_up().await? + 86_400_000_000;
    cx.server().query::<()>(&["SET", &cx.unique("token"), &mark.to_string()])?;
    let mut tokens = vec![mark];
    for locks in [&ours, &theirs] {
        tokens.extend(tokens_of_a_crowd(locks).await?);
    }
    assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
    Ok(())
}

async fn a_writers_delayed_write_does_not_land_under_a_read_lock(cx: Context) -> Result<()> {
    let cx = cx.with_proxy()?;
    let (ours, theirs) = cx.pair().await?;
    let writing = ours.rwlock(NAME).write().await?;
    read_stock(&cx, &writing).await?;
    let is_write = |request: &dlock_testkit::Request| request.contains("INCR");
    let delayed = cx.proxy().on_next(is_write, Fault::DropRequest(Then::Close));
    assert_matches!(writing.fenced(increment(&cx)).await, Err(Error::Unreachable(_)));

    let _reading = writing.downgrade().await?;
    let reader = theirs.rwlock(NAME).read().await?;
    delayed.deliver()?;
    assert_eq!(read_stock(&cx, &reader).await?, Value::Nil);
    Ok(())
}

async fn a_scripts_error_is_refused_alone(cx: Context) -> Result<()> {
    let locks = cx.connect().await?;
    let (failing, neighbour) =
        (locks.mutex(NAME).lock().await?, locks.mutex("{item} too").lock().await?);
    let scripts = [
        "return redis.error_reply('out of stock')",
        "return { 1, { redis.error_reply('out of stock') } }",
        "error({ err = 'BUSY or out of stock' })",
        "error('out of stock')",
    ];
    for (script, count) in scripts.into_iter().zip(1..) {
        let (failed, beside) =
            futures::join!(failing.fenced(Write::script(script)), neighbour.fenced(increment(&cx)));
        assert_matches!(failed, Err(Error::Refused(cause)) if cause.reason() == Reason::Script && cause.contains("out of stock"));
        assert_eq!(beside, Ok(Value::Int(count)));
    }
    Ok(())
}
