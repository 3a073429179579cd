//! A client that answers each line of its input with one line. It is compiled against both
//! releases, so it may use only what both offer, and no other crate.

use std::io;
use std::time::Duration;

use dlock::blocking::Block;
use dlock::{Client, Error, Guard, OnceStart, Result};

/// Outlasts any check, so nothing is free because it has expired.
const LONG: Duration = Duration::from_secs(600);

/// `arguments` are the number of replicas to wait for, or `any`, and then the URLs.
pub fn serve(arguments: &[String]) -> Result<()> {
    let builder = match &arguments[1..] {
        [url] => dlock::builder(url),
        urls => dlock::quorum(urls),
    };
    let builder = arguments[0].parse().into_iter().fold(builder, dlock::Builder::replicas);
    let (locks, mut guard) = (builder.lease(LONG).connect_blocking()?, None);
    for line in io::stdin().lines().map_while(io::Result::ok) {
        let words: Vec<_> = line.split(' ').collect();
        match answer(&locks, &mut guard, &words) {
            Ok(answer) => println!("{answer}"),
            Err(Error::TimedOut(_)) => println!("busy"),
            Err(Error::Lost(_)) => println!("lost"),
            Err(error) => println!("error: {error}"),
        }
    }
    Ok(())
}

fn answer(locks: &Client, guard: &mut Option<Guard>, words: &[&str]) -> Result<String> {
    let bad = || Error::BadInput(format!("{words:?}").into());
    Ok(match *words {
        [verb @ ("try" | "take"), kind, name] => {
            let acquire = match kind {
                "mutex" => locks.mutex(name).lock(),
                "brief" => locks.mutex(name).lock().fixed_lease(Duration::from_secs(2)),
                "fair" => locks.fair_mutex(name).lock(),
                "read" => locks.rwlock(name).read(),
                "write" => locks.rwlock(name).write(),
                "permits" => locks.semaphore(name, 3).acquire_many(2),
                _ => return Err(bad()),
            };
            let timeout = if verb == "try" { Duration::ZERO } else { LONG };
            guard.insert(acquire.timeout(timeout).block()?).token().to_string()
        }
        ["renew"] => guard.as_ref().ok_or_else(bad)?.renew().block().map(|()| "done")?.into(),
        ["release"] => guard.take().ok_or_else(bad)?.release().block().map(|()| "done")?.into(),
        ["detach"] => guard.take().ok_or_else(bad)?.detach().block()?,
        ["resume", ticket] => guard.insert(locks.resume(ticket).block()?).token().to_string(),
        ["unlock", name] => locks.force_unlock(name).block()?.to_string(),
        ["set", name] => locks.latch(name).try_set_count(2).block()?.to_string(),
        ["count", name, who] => locks.latch(name).count_down_as(who).block()?.to_string(),
        ["await", name] => locks.latch(name).wait().block().map(|()| "open")?.into(),
        ["once", key] => match locks.once(key, LONG).start().block()? {
            OnceStart::Yours(run) => run.finish().block().map(|()| "ran")?.into(),
            OnceStart::DoneBefore => "done before".into(),
            OnceStart::RunningElsewhere => "running".into(),
        },
        _ => return Err(bad()),
    })
}
