//! A price list is rebuilt by one writer, which then reads it along with others.

use dlock_examples::Redis;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let redis = Redis::find()?;
    let prices = redis.builder().connect().await?.rwlock("prices");

    let writing = prices.write().await?;
    println!("a reader gets in beside the writer: {}", prices.try_read().await?.is_some());

    let _reading = writing.downgrade().await?;
    println!("a reader gets in after the downgrade: {}", prices.try_read().await?.is_some());
    println!("a writer gets in after the downgrade: {}", prices.try_write().await?.is_some());
    Ok(())
}
