//! A Rust service waits for a lock that a Python one has taken with redis-py.

use std::time::Duration;

use dlock_examples::Redis;

const NAME: &str = "dlock-example:stock:42";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let server = Redis::find()?;
    let stock = server.builder().connect().await?.plain_lock(NAME);

    // What `redis.lock(name, timeout=0.3).acquire(blocking=False)` sends.
    let mut python = redis::Client::open(&*server.url)?.get_connection()?;
    let mut acquire = redis::cmd("SET");
    acquire.arg(NAME).arg("python").arg("NX").arg("PX").arg(300);
    println!("Python has the lock: {}", acquire.query::<bool>(&mut python)?);

    let guard = stock.lock().timeout(Duration::from_secs(60)).await?;
    println!("Rust has it after Python, with token {}", guard.token());
    println!("Python has the lock: {}", acquire.query::<bool>(&mut python)?);
    Ok(guard.release().await?)
}
