//! Leader election.

use futures::StreamExt;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![ALL => [an_observer_sees_each_leader, a_deposed_leader_learns_of_it]]
}

async fn an_observer_sees_each_leader(cx: Context) -> Result<()> {
    let (a, b) = cx.pair().await?;
    let mut changes = b.election("a").observe();
    let mut next_leader = async || -> Result<_> {
        let leader = soon("the leader changes", changes.next()).await?.context("it goes on")??;
        Ok(leader.map(|leader| (leader.label, leader.token)))
    };
    assert_eq!(next_leader().await?, None);

    let first = a.election("a").campaign("ann").await?;
    assert_eq!(next_leader().await?, Some(("ann".into(), Some(first.token()))));
    let mut second = cx.spawn(b.election("a").campaign("bob"));
    assert!(stays_pending(&mut second).await);
    first.resign().await?;
    let second = soon("the other candidate leads", second).await??;
    assert_eq!(next_leader().await?, Some(("bob".into(), Some(second.token()))));

    second.resign().await?;
    assert_eq!(next_leader().await?, None);
    Ok(())
}

async fn a_deposed_leader_learns_of_it(cx: Context) -> Result<()> {
    let locks = cx.with_lease(2 * SHORT_LEASE).connect().await?;
    let term = locks.election("a").campaign("ann").await?;
    assert!(locks.force_unlock("a").await?);
    soon("the leader is told", term.lost()).await?;
    assert_matches!(term.resign().await, Err(Error::Lost(_)));
    assert_eq!(locks.election("a").leader().await?, None);
    Ok(())
}
