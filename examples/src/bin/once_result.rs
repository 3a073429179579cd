//! A hundred requests miss the cache together. One renders the page, and all get it.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use dlock_examples::Redis;

static RENDERINGS: AtomicU32 = AtomicU32::new(0);

async fn render() -> anyhow::Result<String> {
    RENDERINGS.fetch_add(1, Relaxed);
    tokio::time::sleep(Duration::from_millis(300)).await;
    Ok("page".into())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let redis = Redis::find()?;
    let locks = redis.builder().connect().await?;
    let page = locks.once(format!("page:{}", std::process::id()), Duration::from_secs(60));
    let page = page.wait(Duration::from_secs(10));

    let pages =
        futures::future::try_join_all((0..100).map(|_| page.get_or_run(|_| render()))).await?;
    let renderings = RENDERINGS.load(Relaxed);
    println!("{} callers got {:?}, which was rendered {renderings} time", pages.len(), pages[99]);
    Ok(())
}
