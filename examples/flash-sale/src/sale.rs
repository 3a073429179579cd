//! Stages the three rounds of the sale, and checks their counts.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, ensure};
use dlock_testkit::Worker;

use crate::crowd::{BUYERS, ROLE_VARIABLE, Role, TRIES_EACH, Tally};
use crate::setup::{LEASE, Setup};
use crate::shop::Shop;

const PROCESSES: u32 = 4;
/// Half of what the buyers want.
const STOCK: u32 = PROCESSES * BUYERS * TRIES_EACH / 2;
/// Enough for a server that is far away.
const PATIENCE: Duration = Duration::from_secs(600);

pub struct Sale<'a> {
    pub setup: &'a Setup,
    pub shop: &'a Shop,
    pub is_interrupted: &'a AtomicBool,
}

impl Sale<'_> {
    pub async fn run(&self) -> anyhow::Result<()> {
        println!("{STOCK} items, and {PROCESSES} processes of {BUYERS} buyers each.");
        println!(
            "A buyer reads the stock, checks it and writes it back: examples/flash-sale/src/buyer.rs"
        );
        self.without_a_lock().await?;
        self.with_dlock().await?;
        self.with_failing_holders().await
    }

    async fn without_a_lock(&self) -> anyhow::Result<()> {
        println!("\n1. Without a lock");
        let crowds = self.prepare(Role::WithoutLock).await?;
        cue(&crowds)?;
        let sold = self.tally(&crowds)?.sold;
        let (excess, left) = (sold.saturating_sub(STOCK), self.shop.stock().await?);
        println!(
            "   sold {sold} of {STOCK}: OVERSOLD by {excess}, and the stock still says {left}"
        );
        Ok(())
    }

    async fn with_dlock(&self) -> anyhow::Result<()> {
        println!("\n2. With dlock");
        let crowds = self.prepare(Role::WithLock).await?;
        cue(&crowds)?;
        let Tally { sold, worst_wait, last_sale, .. } = self.tally(&crowds)?;
        self.check_count(sold).await?;
        let rate = f64::from(sold) / last_sale.as_secs_f64();
        let build = if cfg!(debug_assertions) { " (debug build; try --release)" } else { "" };
        println!("   {rate:.0} orders a second, worst wait {} ms{build}", worst_wait.as_millis());
        Ok(())
    }

    async fn with_failing_holders(&self) -> anyhow::Result<()> {
        println!("\n3. With dlock, and two holders that fail (the lease is {LEASE:?})");
        let crowds = self.prepare(Role::WithLock).await?;
        let (killed, paused) = (self.spawn(Role::Victim)?, self.spawn(Role::Victim)?);
        self.hear(&killed)?;
        self.hear(&paused)?;

        cue([&killed])?;
        self.hear(&killed)?;
        killed.kill()?;
        println!("   a buyer is killed while it holds the lock");
        cue([&paused])?;
        self.hear(&paused)?;
        paused.pause()?;
        println!("   the next gets the lock, reads a stock of {STOCK}, and is paused");

        cue(&crowds)?;
        let others = self.tally(&crowds)?;
        println!("   the others go on once its lease is over, and buy {}", others.sold);
        paused.resume()?;
        cue([&paused])?;
        let late = self.tally(&[paused])?;
        ensure!(late.too_late == 1, "the paused buyer's late write was not rejected");
        // The guard knows from its own clock. Redis would refuse a write that was already on its way.
        println!("   it wakes to write back {}: its guard rejects the late write", STOCK - 1);
        self.check_count(others.plus(late).sold).await
    }

    async fn check_count(&self, sold: u32) -> anyhow::Result<()> {
        let left = self.shop.stock().await?;
        ensure!((sold, left) == (STOCK, 0), "sold {sold} of {STOCK}, and the stock says {left}");
        println!("   sold {sold} of {STOCK}: EXACT, and the stock says {left}");
        Ok(())
    }

    /// Fills the stock, and returns once the buyers are connected.
    async fn prepare(&self, role: Role) -> anyhow::Result<Vec<Worker>> {
        self.shop.set_stock(STOCK).await?;
        let crowds = (0..PROCESSES).map(|_| self.spawn(role)).collect::<Result<Vec<_>, _>>()?;
        crowds.iter().try_for_each(|crowd| self.hear(crowd).map(drop))?;
        Ok(crowds)
    }

    /// The URL may hold a password, so it travels in the environment.
    fn spawn(&self, role: Role) -> anyhow::Result<Worker> {
        let mut command = Command::new(std::env::current_exe()?);
        Ok(Worker::spawn(command.env(ROLE_VARIABLE, serde_json::to_string(&(self.setup, role))?))?)
    }

    fn tally(&self, crowds: &[Worker]) -> anyhow::Result<Tally> {
        crowds.iter().try_fold(Tally::default(), |total, crowd| {
            Ok(total.plus(serde_json::from_str(&self.hear(crowd)?)?))
        })
    }

    fn hear(&self, crowd: &Worker) -> anyhow::Result<String> {
        let slice = Duration::from_millis(100);
        for _ in 0..PATIENCE.div_duration_f64(slice) as u32 {
            ensure!(!self.is_interrupted.load(Relaxed), "interrupted");
            match crowd.read_line(slice) {
                Err(dlock_testkit::Error::TimedOut { .. }) => {}
                line => return line.context("a process of buyers has failed"),
            }
        }
        anyhow::bail!("the buyers have said nothing for {PATIENCE:?}")
    }
}

fn cue<'a>(crowds: impl IntoIterator<Item = &'a Worker>) -> dlock_testkit::Result<()> {
    crowds.into_iter().try_for_each(|crowd| crowd.write_line("go"))
}
