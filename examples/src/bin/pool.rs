//! Six jobs share two GPUs. Each takes whichever comes free first.

use std::collections::BTreeSet;
use std::time::Duration;

use dlock_examples::Redis;

async fn train(gpus: &dlock::Pool) -> dlock::Result<String> {
    let gpu = gpus.acquire().await?;
    tokio::time::sleep(Duration::from_millis(200)).await;
    Ok(gpu.name().into())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let redis = Redis::find()?;
    let gpus = redis.builder().connect().await?.pool("gpus", ["a", "b"]);
    let used = futures::future::try_join_all((0..6).map(|_| train(&gpus))).await?;
    println!("{} jobs ran, on the GPUs {:?}", used.len(), BTreeSet::from_iter(&used));
    Ok(())
}
