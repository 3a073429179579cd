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
    let guard = locks.mutex("stock").lock().await?;

    let stock = shop.stock().await?;
    if stock == 0 {
        return Ok(Purchase::SoldOut);
    }
    // No lock can stop a paused process from carrying on later, so the write is fenced: it only
    // takes effect while the lock is still ours.
    match guard.fenced(Write::command("SET").key(&shop.stock_key).arg(stock - 1)).await {
        Ok(_) => Ok(Purchase::Bought),
        Err(Error::Lost(_)) => Ok(Purchase::TooLate),
        Err(error) => Err(error.into()),
    }
}
