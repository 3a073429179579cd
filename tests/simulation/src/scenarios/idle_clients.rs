//! Events that only an idle client is there to see.

use super::*;
use crate::world::range_of;

/// An idle client begins a restarted member's term, and so its pause, only at its next heartbeat.
#[test]
fn members_that_restart_45_s_apart_cause_no_pause_with_an_idle_client() {
    let pause_at = |phase: u64| {
        let (scene, [first, second, _]) = Scene::new(Topology::Quorum, 0);
        scene.start_idle(C);
        scene.wait(60 + phase);
        for (member, then) in [(first, 45), (second, 0)] {
            scene.world().stop(member, State::Crashed);
            scene.world().restart_server(member, Restored::Nothing);
            scene.wait(then);
        }
        scene.take(A, STOCK)
    };
    let pauses = [1, 4, 7, 10].map(pause_at);
    assert!(pauses.iter().all(|it| *it < Duration::from_secs(1)), "{pauses:?}");
}

/// How long a new client waits, 20 s after a failover that only an idle client was there for.
fn pause_after_idle_failover(topology: Topology, phase: u64, outage: u64) -> Duration {
    let (scene, [first]) = Scene::new(topology, 1);
    let old = match topology {
        Topology::Cluster => {
            scene.world().owner_of(range_of(format!("{PREFIX}lock:{STOCK}").as_bytes()))
        }
        _ => first,
    };
    let heir = scene.replica_of(old);
    scene.start_idle(C);
    scene.wait(96 + phase);
    scene.world().stop(old, State::Crashed);
    scene.wait(outage);
    match topology {
        Topology::Sentinel => {
            let [sentinel, ..] = scene.sentinels();
            scene.world().fail_over_by_sentinel(sentinel);
        }
        Topology::Cluster => scene.world().ask_for_votes(heir),
        _ => scene.move_address(heir),
    }
    scene.wait(20);
    scene.take(A, STOCK)
}

#[test]
fn a_failover_under_an_idle_client_causes_no_long_pause() {
    let mut long = Vec::new();
    for topology in [Topology::Plain, Topology::Sentinel, Topology::Cluster] {
        for outage in [28, 34] {
            for phase in [0, 3, 6, 9, 11] {
                let pause = pause_after_idle_failover(topology, phase, outage);
                long.extend((pause.as_secs() > 8).then_some((topology, outage, phase, pause)));
            }
        }
    }
    assert!(long.is_empty(), "{long:?}");
}

/// `C` misses one primary for `outage` seconds, which shifts its heartbeats there. Much later another
/// is flushed. Returns how long the first lock of `C` takes, two minutes after that.
fn pause_long_after_a_flush(outage: u64) -> Duration {
    let (scene, _, [node, other, _]) = super::resharding::cluster(0);
    let (executor, holds) = (scene.executor.clone(), scene.holds.clone());
    let idle_for = 40 + outage + PAST_DOUBT + 120;
    scene.start(C, move |locks| async move {
        executor.sleep(Duration::from_secs(idle_for)).await;
        let _guard = locks.mutex(STOCK).lock().await.expect("the Cluster is up");
        holds.lock().insert(C, executor.now()..executor.now());
    });
    scene.wait(40);
    scene.cut(&[C], &[other]);
    scene.wait(outage);
    scene.heal(C);
    scene.wait(PAST_DOUBT);
    scene.world().flush(node);
    scene.wait(120);
    scene.await_grant(C)
}

#[test]
fn an_idle_client_does_not_put_off_the_pause_of_a_flushed_node() {
    let pauses = [14, 26].map(pause_long_after_a_flush);
    assert!(pauses.iter().all(|it| *it < Duration::from_secs(1)), "{pauses:?}");
}
