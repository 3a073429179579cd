//! Customers at one counter are served in the order in which they came.

use dlock_examples::Redis;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let redis = Redis::find()?;
    let counter = redis.builder().connect().await?.fair_mutex("counter");
    let closed = counter.lock().await?;

    let mut customers = Vec::new();
    for number in 1..=3 {
        let served =
            counter.lock().run(move |_| async move { println!("serving customer {number}") });
        customers.push(tokio::spawn(served));
        while counter.status().await?.waiters.len() < number {}
    }
    closed.release().await?;
    for customer in customers {
        customer.await??;
    }
    Ok(())
}
