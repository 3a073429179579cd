//! At most ten units of export work run at a time, and a big export takes four.

use dlock_examples::Redis;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let redis = Redis::find()?;
    let exports = redis.builder().connect().await?.semaphore("exports", 10);

    let first = exports.acquire_many(4).await?;
    let _second = exports.acquire_many(4).await?;
    println!("{} permits are left", exports.available().await?);
    println!("a third big export may start: {}", exports.try_acquire_many(4).await?.is_some());

    first.release().await?;
    println!("once the first is done: {}", exports.try_acquire_many(4).await?.is_some());
    Ok(())
}
