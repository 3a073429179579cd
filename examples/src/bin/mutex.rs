//! Two tasks want the same stock. One holds it, re-enters, and then lets the other in.

use dlock_examples::Redis;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let redis = Redis::find()?;
    let locks = redis.builder().connect().await?;
    let (stock, me) = (locks.mutex("stock:42"), locks.owner());

    let outer = stock.lock().owner(&me).label("order 17").await?;
    let inner = stock.lock().owner(&me).await?;
    println!("held {} times, as {:?}", inner.hold_count(), stock.status().await?.holders[0].label);

    let first_token = outer.token();
    let next = tokio::spawn(stock.lock().run(|held| async move { held.token() }));
    drop((inner, outer));
    println!("the next holder's token is higher: {}", next.await?? > first_token);
    Ok(())
}
