//! An index is built once three shards have been imported. One shard reports twice.

use std::time::Duration;

use dlock_examples::Redis;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let redis = Redis::find()?;
    let locks = redis.builder().connect().await?;
    let import =
        locks.latch(format!("import:{}", std::process::id())).lifetime(Duration::from_secs(60));
    import.try_set_count(3).await?;
    let all_imported = tokio::spawn(import.wait().timeout(Duration::from_secs(30)));

    for shard in ["a", "b", "b", "c"] {
        println!("shard {shard} is done, {} to go", import.count_down_as(shard).await?);
    }
    all_imported.await??;
    println!("building the index");
    Ok(())
}
