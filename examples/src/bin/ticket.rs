//! One request reserves a seat, and a later one, on another client, gives it back.

use dlock_examples::Redis;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let redis = Redis::find()?;
    let (web_1, web_2) = (redis.builder().connect().await?, redis.builder().connect().await?);
    let seats = web_1.semaphore("seats", 50);

    let ticket = seats.acquire().await?.detach().await?;
    println!("{} seats are free while the ticket is out", seats.available().await?);

    web_2.resume(&ticket).await?.release().await?;
    println!("{} seats are free after it is returned", seats.available().await?);
    println!("the ticket works a second time: {}", web_2.resume(&ticket).await.is_ok());
    Ok(())
}
