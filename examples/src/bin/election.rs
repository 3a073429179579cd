//! Two nodes campaign. An observer sees the first lead, and the second take over.

use dlock_examples::Redis;
use futures::TryStreamExt;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let redis = Redis::find()?;
    let election = redis.builder().connect().await?.election("scheduler");

    let mut leadership = Some(election.campaign("node a").await?);
    let successor = tokio::spawn(election.campaign("node b"));
    let mut changes = election.observe();
    while let Some(leader) = changes.try_next().await? {
        let Some(leader) = leader else { continue };
        println!("{} leads", leader.label);
        match leadership.take() {
            Some(leadership) => leadership.resign().await?,
            None => break,
        }
    }
    Ok(successor.await??.resign().await?)
}
