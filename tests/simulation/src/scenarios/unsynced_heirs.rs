//! A replica takes over before its first sync. Another server then syncs from it, which
//! clears its `master_replid2`, so it shows no promotion.

use super::resharding::{cluster, cluster_in_use};
use super::*;

/// `CLUSTER FAILOVER FORCE` on a replica that has just restarted. `C` is the first to reach it.
fn assert_unsynced_heir_waits(restored: Restored) {
    let (scene, _, [old, ..]) = cluster_in_use(1);
    let heir = scene.replica_of(old);
    scene.world().stop(heir, State::Crashed);
    scene.world().restart_server(heir, restored);
    // An append-only file does not have its place in the stream.
    scene.world().break_uplink(heir, true);
    scene.world().server(heir).sync_times.0 = Duration::from_secs(20);
    scene.wait(5);
    scene.isolate(&[A]);
    // A real node asks for its sync within 100 ms, well before most heartbeats. One here takes a second.
    scene.world().processes[C].pauses += 1;
    scene.world().ask_for_votes(heir);
    scene.wait_for(Duration::from_millis(1200));
    scene.world().processes[C].pauses -= 1;
    scene.wait(1);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn an_empty_replica_that_takes_over_before_its_first_sync_waits() {
    assert_unsynced_heir_waits(Restored::Nothing);
}

#[test]
fn a_replica_with_old_data_that_takes_over_before_its_first_sync_waits() {
    assert_unsynced_heir_waits(Restored::OldSnapshot);
}

/// To an idle client, such a node has gained all the slots at once too.
#[test]
fn a_new_node_with_a_replica_is_not_taken_for_a_successor() {
    for phase in [0, 4, 8] {
        let (scene, _, [source, ..]) = cluster(1);
        scene.start_idle(C);
        let newcomer = scene.world().add_node();
        scene.world().add_server(Some(newcomer));
        scene.wait(60 + phase);
        scene.drain(source, newcomer);
        scene.ask(D, "other");
        scene.wait(14);
        let waited = scene.take(B, STOCK);
        assert!(waited < Duration::from_secs(1), "{waited:?}: {phase}");
    }
}

/// A new replica is promoted during its first sync, and serves one itself before any client comes.
#[test]
fn an_unsynced_heir_behind_a_plain_url_waits() {
    let (scene, [primary]) = Scene::new(Topology::Plain, 0);
    scene.take_confirmed(A);
    let heir = scene.world().add_server(Some(primary));
    scene.world().server(heir).sync_times.0 = Duration::from_secs(20);
    scene.wait(3);
    scene.isolate(&[A, primary]);
    scene.move_address(heir);
    scene.world().add_server(Some(heir));
    scene.wait(2);
    scene.assert_is_handed_over(A, B);
}
