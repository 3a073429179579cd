//! Transfers in opposite directions lock both accounts, and never deadlock.

use dlock::Client;
use dlock_examples::Redis;

async fn transfer(locks: &Client, from: &str, to: &str) -> dlock::Result<usize> {
    let mut done = 0;
    for _ in 0..100 {
        let _both = locks.multi([from, to]).lock().await?;
        done += 1;
    }
    Ok(done)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let redis = Redis::find()?;
    let locks = redis.builder().connect().await?;
    let (there, back) = tokio::try_join!(
        transfer(&locks, "account:3", "account:7"),
        transfer(&locks, "account:7", "account:3"),
    )?;
    println!("{there} transfers one way and {back} the other");
    Ok(())
}
