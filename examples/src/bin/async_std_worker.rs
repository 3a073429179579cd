//! Workers on async-std drain a queue that delivers every job twice. Each job runs once, and at
//! most two run at a time.
//!
//! Depend on dlock with `default-features = false, features = ["redis-rs", "async-std"]`.

use std::time::Duration;

use async_std::channel::{Receiver, unbounded};
use async_std::task;
use dlock::{Client, OnceOutcome};
use dlock_examples::Redis;

async fn work(locks: Client, jobs: Receiver<String>) -> dlock::Result<usize> {
    let (renderers, mut done) = (locks.semaphore("renderers", 2), 0);
    while let Ok(job) = jobs.recv().await {
        let render = |_| renderers.acquire().run(|_| task::sleep(Duration::from_millis(10)));
        if locks.once(job, Duration::from_secs(60)).run(render).await? == OnceOutcome::Ran(()) {
            done += 1;
        }
    }
    Ok(done)
}

fn main() -> anyhow::Result<()> {
    let redis = Redis::find()?;
    task::block_on(async {
        let locks = redis.builder().connect().await?;
        let (queue, jobs) = unbounded();
        for delivery in 0..20 {
            queue.send(format!("job:{}:{}", std::process::id(), delivery / 2)).await?;
        }
        drop(queue);

        let workers = (0..4).map(|_| task::spawn(work(locks.clone(), jobs.clone())));
        let done: usize = futures::future::try_join_all(workers).await?.into_iter().sum();
        println!("{done} jobs ran for 20 deliveries");
        locks.shutdown().await;
        Ok(())
    })
}
