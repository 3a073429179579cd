//! A process full of buyers. It says when it is ready, starts on a line of input, and reports.

use std::time::{Duration, Instant};

use dlock::Client;
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

use crate::buyer::{Purchase, buy, buy_without_a_lock};
use crate::setup::Setup;
use crate::shop::Shop;

/// Tells a process of this program to be a crowd, and holds its [`Setup`] and [`Role`] as JSON.
pub const ROLE_VARIABLE: &str = "DLOCK_DEMO_CROWD";
pub const BUYERS: u32 = 50;
pub const TRIES_EACH: u32 = 20;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Role {
    WithoutLock,
    WithLock,
    /// One buyer, who stops between its read and its write until a line of input comes.
    Victim,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Tally {
    pub sold: u32,
    pub too_late: u32,
    /// The longest that one purchase took.
    pub worst_wait: Duration,
    /// How long after the start the last item was sold.
    pub last_sale: Duration,
}

impl Tally {
    pub fn plus(self, other: Self) -> Self {
        Self {
            sold: self.sold + other.sold,
            too_late: self.too_late + other.too_late,
            worst_wait: self.worst_wait.max(other.worst_wait),
            last_sale: self.last_sale.max(other.last_sale),
        }
    }
}

pub async fn run(setup: &Setup, role: Role) -> anyhow::Result<()> {
    let (locks, mut shop) = setup.connect().await?;
    let (buyers, tries) = if role == Role::Victim { (1, 1) } else { (BUYERS, TRIES_EACH) };
    if role == Role::Victim {
        shop.after_read = await_cue;
    }
    await_cue();
    let start = Instant::now();
    let tallies = try_join_all((0..buyers).map(|_| shop_for(tries, role, &locks, &shop, start)));
    let total = tallies.await?.into_iter().fold(Tally::default(), Tally::plus);
    locks.shutdown().await;
    println!("{}", serde_json::to_string(&total)?);
    Ok(())
}

fn await_cue() {
    println!("ready");
    std::io::stdin().lines().next();
}

async fn shop_for(
    tries: u32,
    role: Role,
    locks: &Client,
    shop: &Shop,
    start: Instant,
) -> anyhow::Result<Tally> {
    let mut tally = Tally::default();
    for _ in 0..tries {
        let asked = Instant::now();
        let purchase = match role {
            Role::WithoutLock => buy_without_a_lock(shop).await?,
            Role::WithLock | Role::Victim => buy(locks, shop).await?,
        };
        tally.worst_wait = tally.worst_wait.max(asked.elapsed());
        match purchase {
            Purchase::Bought => (tally.sold, tally.last_sale) = (tally.sold + 1, start.elapsed()),
            Purchase::TooLate => tally.too_late += 1,
            Purchase::SoldOut => break,
        }
    }
    Ok(tally)
}
