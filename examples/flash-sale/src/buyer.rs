//! What a buyer does. This is the part to copy; the other files stage the sale.

use dlock::{Client, Error, Write};

use crate::shop::Shop;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purchase {
    Bought,
    SoldOut,
    /// The buyer stalled past its lease, and its write was rejected.
    TooLate,
}

/// Oversells: many buyers read the same stock, and each writes back one less.
pub async fn buy_without_a_lock(shop: &Shop) -> anyhow::Result<Purchase> {
    let stock = shop.stock().await?;
    if stock == 0 {
        return Ok(Purchase::SoldOut);
    }
    shop.set_stock(stock - 1).await?;
    Ok(Purchase::Bought)
}

/// The same steps, one buyer at a time across all processes.
pub async fn buy(locks: &Client, shop: &Shop) -> anyhow::Result<Purchase> {
    // Released when `guard` is dropped, or within a lease if this process dies.
    // The read travels with the request for the lock, and the write with its release.
    let read = Write::command("GET").key(&shop.stock_key);
    let (guard, stock) = locks.mutex("stock").lock().reading(read).await?;
    (shop.after_read)();

    let stock = stock.as_int().unwrap_or(0);
    if stock == 0 {
        return Ok(Purchase::SoldOut);
    }
    // No lock can stop a paused process from carrying on later, so the write is fenced: it only
    // takes effect while the lock is still ours.
    match guard.commit(Write::command("SET").key(&shop.stock_key).arg(stock - 1)).await {
        Ok(_) => Ok(Purchase::Bought),
        Err(Error::Lost(_)) => Ok(Purchase::TooLate),
        Err(error) => Err(error.into()),
    }
}
