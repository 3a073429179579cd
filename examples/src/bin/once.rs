//! A message is delivered three times. The first attempt fails, and the card is charged once.

use std::time::Duration;

use dlock_examples::Redis;

async fn charge(delivery: u32) -> anyhow::Result<&'static str> {
    anyhow::ensure!(delivery > 1, "the payment service is down");
    Ok("charged")
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let redis = Redis::find()?;
    let locks = redis.builder().connect().await?;
    let order = locks.once(format!("order:{}", std::process::id()), Duration::from_secs(60));
    for delivery in 1..=3 {
        match order.run(|_| charge(delivery)).await {
            Ok(outcome) => println!("delivery {delivery}: {outcome:?}"),
            Err(error) => println!("delivery {delivery}: {error}"),
        }
    }
    Ok(())
}
