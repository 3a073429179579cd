//! A replica that the primary has lost, or has forgotten, and that still has a recent copy.

use super::*;

/// A job takes a lock, releases it and exits. So no client is left, and no hold.
fn run_job(scene: &Scene, client: Host) {
    scene.start(client, |locks| async move {
        let guard = locks.mutex("job").lock().await.expect("it is free");
        guard.release().await.expect("it is held");
    });
    scene.wait(6);
    scene.world().stop(client, State::Off);
}

fn restart_empty(scene: &Scene, server: Host) {
    scene.world().stop(server, State::Crashed);
    scene.world().restart_server(server, Restored::Nothing);
}

#[test]
fn a_first_term_doubts_a_replica_that_only_the_sentinels_list() {
    let (scene, [primary, replica]) = Scene::new(Topology::Sentinel, 1);
    run_job(&scene, C);
    scene.unlink(primary, replica);
    restart_empty(&scene, primary);
    scene.take(A, STOCK);
    scene.wait(3);
    scene.isolate(&[A, primary]);
    let [sentinel, ..] = scene.sentinels();
    scene.world().fail_over_by_sentinel(sentinel);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_first_term_doubts_a_replica_that_left_before_a_flush() {
    let (scene, [primary, replica]) = Scene::new(Topology::Plain, 1);
    run_job(&scene, C);
    scene.unlink(primary, replica);
    scene.world().flush(primary);
    scene.take(A, STOCK);
    scene.wait(3);
    scene.isolate(&[A, primary]);
    scene.move_address(replica);
    scene.assert_is_handed_over(A, B);
}

/// It all falls between two heartbeats, so the counts are as they were.
#[test]
fn a_replica_that_is_replaced_as_the_statistics_are_reset_is_doubted() {
    let (scene, [primary, old]) = Scene::new(Topology::Plain, 1);
    run_job(&scene, C);
    scene.unlink(primary, old);
    scene.world().server(primary).reset_statistics();
    scene.world().add_server(Some(primary));
    scene.wait(3);
    scene.take(A, STOCK);
    scene.wait(3);
    scene.isolate(&[A, primary]);
    scene.move_address(old);
    scene.assert_is_handed_over(A, B);
}

/// It all falls between two jobs, so the counts are 0 at both looks.
#[test]
fn a_first_replica_that_leaves_before_the_statistics_are_reset_is_not_overlooked() {
    let (scene, [primary]) = Scene::new(Topology::Plain, 0);
    run_job(&scene, C);
    let replica = scene.world().add_server(Some(primary));
    scene.wait(5);
    scene.unlink(primary, replica);
    scene.world().server(primary).reset_statistics();
    scene.take(A, STOCK);
    scene.wait(3);
    scene.isolate(&[A, primary]);
    scene.move_address(replica);
    scene.assert_is_handed_over(A, B);
}

/// `B` sees a link with no address and no sync to its name, which is still no backup.
#[test]
fn a_replica_behind_a_tunnel_is_counted_once_the_statistics_are_reset() {
    let (scene, [primary, _]) = Scene::new(Topology::Plain, 1);
    scene.world().server(primary).has_tunnel = true;
    scene.take_confirmed(A);
    scene.world().server(primary).reset_statistics();
    scene.wait(3);
    scene.take(B, "other");
    scene.wait(PAST_DOUBT);
    let left = [A, B].map(|it| scene.valid_for(it));
    assert!(left.iter().all(|it| *it > Duration::from_secs(25)), "the doubt goes on: {left:?}");
}

/// `C` holds a lock, and is out of touch while the first replica joins and leaves.
fn restart_after_a_replica_that_a_holder_has_missed(scene: &Scene, primary: Host) -> Host {
    scene.take(C, "other");
    scene.take(D, "another");
    scene.isolate(&[C]);
    let replica = scene.world().add_server(Some(primary));
    scene.wait(14);
    scene.world().stop(D, State::Off);
    scene.unlink(primary, replica);
    scene.world().network.impairments.retain(|(from, to, _)| ![*from, *to].contains(&C));
    restart_empty(scene, primary);
    scene.wait(3);
    assert!(scene.record(primary).contains("data_loss"), "`C` has come within the first pause");
    scene.take(A, STOCK);
    scene.wait(3);
    replica
}

#[test]
fn a_holder_that_has_missed_the_first_replica_does_not_rule_it_out() {
    let (scene, [primary]) = Scene::new(Topology::Sentinel, 0);
    restart_after_a_replica_that_a_holder_has_missed(&scene, primary);
    scene.isolate(&[A, C, primary]);
    let [sentinel, ..] = scene.sentinels();
    scene.world().fail_over_by_sentinel(sentinel);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_holder_outlasts_a_failover_80_s_after_a_hung_replica_was_dropped() {
    let (scene, [primary, _, hung]) = Scene::new(Topology::Sentinel, 2);
    scene.take_confirmed(A);
    scene.isolate(&[hung]);
    // The primary keeps the link for its `repl-timeout`.
    scene.wait(60 + PAST_DOUBT);
    assert!(scene.valid_for(A) > Duration::ZERO);
    scene.world().stop(primary, State::Crashed);
    scene.wait(6);
    let [sentinel, ..] = scene.sentinels();
    scene.world().fail_over_by_sentinel(sentinel);
    scene.wait(10);
    assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
}
