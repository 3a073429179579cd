//! An import extends its hold after each step. When it hangs, the lock passes on.

use std::time::Duration;

use dlock_examples::Redis;

const PER_STEP: Duration = Duration::from_secs(2);

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let redis = Redis::find()?;
    let imports = redis.builder().connect().await?.mutex("import");

    let guard = imports.lock().max_hold(PER_STEP).await?;
    for step in 1..=3 {
        println!("step {step} is done");
        guard.extend(PER_STEP).await?;
    }
    println!("the import hangs");

    let next = imports.lock().await?;
    if let Some(loss) = guard.loss() {
        println!("its hold ended: {:?}", loss.reason());
    }
    println!("the next import starts");
    Ok(next.release().await?)
}
