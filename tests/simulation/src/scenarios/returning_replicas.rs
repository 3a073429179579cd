//! A replica that returns, and is promoted before it has caught up.

use super::*;

/// It replays stamps that were written while it was away, and while nobody waited for it.
#[test]
fn a_promoted_replica_that_has_replayed_part_of_the_backlog_waits() {
    let (scene, [primary, other, late]) = Scene::new(Topology::Plain, 2);
    scene.take(C, "other");
    scene.wait(3);
    scene.unlink(primary, late);
    scene.wait(PAST_DOUBT);
    let before_the_grant = scene.world().offset_of(primary);
    scene.take_confirmed(A);

    scene.heal(late);
    scene.world().resume_up_to(late, before_the_grant);
    scene.isolate(&[A, C, primary, other]);
    scene.move_address(late);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_node_that_has_replayed_part_of_the_backlog_waits() {
    let (scene, _, [primary, ..]) = super::resharding::cluster(2);
    let late = scene.replica_of(primary);
    scene.take(C, "other");
    scene.wait(35);
    scene.unlink(primary, late);
    scene.wait(PAST_DOUBT);
    let before_the_grant = scene.world().offset_of(primary);
    scene.take_confirmed(A);

    scene.heal(late);
    scene.world().resume_up_to(late, before_the_grant);
    scene.isolate(&[A, primary]);
    scene.world().ask_for_votes(late);
    scene.assert_is_handed_over(A, B);
}

/// The pause after a crash, some seconds after the other of two replicas has left for good.
fn pause_after_a_replica_has_left(seconds: u64, is_behind_nat: bool) -> Duration {
    let (scene, [primary, heir, gone]) = Scene::new(Topology::Plain, 2);
    scene.world().server(heir).is_behind_nat = is_behind_nat;
    scene.take(C, "other");
    scene.world().retire(gone);
    scene.wait(seconds);
    scene.world().stop(primary, State::Crashed);
    scene.move_address(heir);
    scene.take(B, STOCK)
}

#[test]
fn a_promoted_replica_that_the_record_lists_is_in_step() {
    assert!(pause_after_a_replica_has_left(PAST_DOUBT, false) < Duration::from_secs(15));
}

#[test]
fn a_promoted_replica_behind_nat_is_in_step_once_no_other_could_resume() {
    assert!(pause_after_a_replica_has_left(PAST_DOUBT, true) > Duration::from_secs(30));
    assert!(pause_after_a_replica_has_left(1200, true) < Duration::from_secs(15));
}
