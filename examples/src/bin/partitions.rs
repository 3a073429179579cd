//! Twelve partitions follow a fleet that grows to three workers and shrinks to two.

use std::sync::Arc;
use std::time::Duration;

use dlock::Client;
use dlock_examples::Redis;
use tokio::task::JoinHandle;

/// A worker would be a process of its own. Each of its consumers has a clone of `consumers`.
struct Worker {
    task: JoinHandle<dlock::Result<()>>,
    consumers: Arc<()>,
}

fn start(locks: &Client) -> Worker {
    let (orders, consumers) = (locks.partitions("orders", 12), Arc::new(()));
    let counted = Arc::downgrade(&consumers);
    let consume = move |_partition, _held| {
        let consumer = counted.upgrade();
        async move {
            let _consumer = consumer;
            std::future::pending().await
        }
    };
    Worker { task: tokio::spawn(async move { orders.run(consume).await }), consumers }
}

async fn even_shares(fleet: &[Worker]) -> Vec<usize> {
    loop {
        let shares: Vec<_> = fleet.iter().map(|it| Arc::strong_count(&it.consumers) - 1).collect();
        if shares.iter().all(|share| *share == 12 / fleet.len()) {
            return shares;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let redis = Redis::find()?;
    let locks = redis.builder().connect().await?;
    let mut fleet = vec![start(&locks)];
    println!("one worker has {:?}", even_shares(&fleet).await);
    fleet.extend([start(&locks), start(&locks)]);
    println!("three have {:?}", even_shares(&fleet).await);
    fleet.remove(0).task.abort();
    println!("two have {:?}", even_shares(&fleet).await);
    Ok(())
}
