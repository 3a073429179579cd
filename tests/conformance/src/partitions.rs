//! Partitions that follow the workers that are alive.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures::future::RemoteHandle;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![
        QUEUED => [a_join_and_a_leave_move_as_few_as_they_can],
        SINGLE => [
            those_of_a_worker_that_is_cut_off_move_within_a_lease,
            work_that_returns_is_started_again_until_shutdown,
        ],
    ]
}

const COUNT: u32 = 13;
const TIME_TO_MOVE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Board {
    owners: BTreeMap<u32, usize>,
    tokens: BTreeMap<u32, u64>,
    starts: usize,
    faults: Vec<String>,
}

#[derive(Clone, Default)]
struct Fleet(Arc<Mutex<Board>>);

/// The work on one partition, from its start until it is dropped.
struct Working(Fleet, u32);

impl Drop for Working {
    fn drop(&mut self) {
        self.0.0.lock().unwrap().owners.remove(&self.1);
    }
}

impl Fleet {
    fn join(&self, cx: &Context, locks: &Client, worker: usize) -> RemoteHandle<dlock::Result<()>> {
        let (fleet, partitions) = (self.clone(), locks.partitions("orders", COUNT));
        let work = move |partition, held: dlock::Held| {
            let mut board = fleet.0.lock().unwrap();
            let (owner, token) = (
                board.owners.insert(partition, worker),
                board.tokens.insert(partition, held.token()),
            );
            if owner.is_some() || token >= Some(held.token()) {
                board.faults.push(format!("{partition} was {owner:?}'s, with {token:?}"));
            }
            board.starts += 1;
            let working = Working(fleet.clone(), partition);
            async move {
                let _working = working;
                std::future::pending().await
            }
        };
        cx.spawn(async move { partitions.run(work).await })
    }

    /// Returns how many partitions have started since the last call.
    async fn settle(&self, shares: &[usize]) -> Result<usize> {
        let share =
            |worker| self.0.lock().unwrap().owners.values().filter(|it| **it == worker).count();
        let is_so = async || Ok((0..shares.len()).map(share).eq(shares.iter().copied()));
        eventually(&format!("the shares are {shares:?}"), is_so).await?;
        let mut board = self.0.lock().unwrap();
        assert_eq!(board.faults, [""; 0]);
        Ok(std::mem::take(&mut board.starts))
    }
}

async fn a_join_and_a_leave_move_as_few_as_they_can(cx: Context) -> Result<()> {
    let (fleet, (a, b)) = (Fleet::default(), cx.pair().await?);
    let first = fleet.join(&cx, &a, 0);
    assert_eq!(fleet.settle(&[13]).await?, 13);
    let second = fleet.join(&cx, &b, 1);
    assert_eq!(fleet.settle(&[7, 6]).await?, 6);

    let (third, joined) = (fleet.join(&cx, &a, 2), Instant::now());
    assert_eq!(fleet.settle(&[5, 4, 4]).await?, 4);
    assert_within(TIME_TO_MOVE, joined);
    drop(first);
    let left = Instant::now();
    assert_eq!(fleet.settle(&[0, 7, 6]).await?, 5);
    assert_within(TIME_TO_MOVE, left);
    drop((second, third));
    cx.wait_until_no_keys().await
}

async fn those_of_a_worker_that_is_cut_off_move_within_a_lease(cx: Context) -> Result<()> {
    let (cx, fleet) = (cx.with_proxy()?.with_lease(SHORT_LEASE), Fleet::default());
    let _stays = fleet.join(&cx, &cx.direct().connect().await?, 0);
    fleet.settle(&[13]).await?;
    let _is_cut_off = fleet.join(&cx, &cx.connect().await?, 1);
    fleet.settle(&[7, 6]).await?;

    cx.proxy().refuse();
    let cut = Instant::now();
    fleet.settle(&[13, 0]).await?;
    assert_within(SHORT_LEASE, cut);
    cx.proxy().heal();
    fleet.settle(&[7, 6]).await.map(drop)
}

async fn work_that_returns_is_started_again_until_shutdown(cx: Context) -> Result<()> {
    let (locks, mut starts) = (cx.connect().await?, 0);
    assert_matches!(
        locks.partitions("none", 0).run(|_, _| async {}).await,
        Err(Error::BadInput(_))
    );
    let partitions = locks.partitions("orders", 1);
    let running = partitions.run(|_, _| {
        starts += 1;
        let closing = (starts == 3).then(|| locks.shutdown());
        async { _ = futures::future::OptionFuture::from(closing).await }
    });
    soon("it ends", running).await??;
    assert_eq!(starts, 3);
    Ok(())
}
