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

/// It loads receipts with the snapshot, and then replays a later one, whenever those fall.
#[test]
fn a_promoted_replica_that_has_replayed_from_a_copied_snapshot_waits() {
    for (phase, loading) in [0, 2].into_iter().flat_map(|it| [2, 3, 4, 12].map(|time| (it, time))) {
        let (scene, [primary, other]) = Scene::new(Topology::Plain, 1);
        scene.take(C, "other");
        scene.wait(20 + phase);
        let late = scene.world().add_server(Some(primary));
        scene.cut(&[late], &[primary]);
        scene.world().stop(late, State::Crashed);
        scene.world().server(primary).save();
        let copy = scene.world().server(primary).saved.clone();
        scene.world().server(late).saved = copy;
        scene.world().restart_server(late, Restored::OldSnapshot);
        scene.wait(loading);
        let before_the_grant = scene.world().offset_of(primary);
        scene.take_confirmed(A);

        scene.heal(late);
        scene.world().resume_up_to(late, before_the_grant);
        scene.isolate(&[A, C, primary, other]);
        scene.move_address(late);
        scene.assert_is_handed_over(A, B);
    }
}

/// As if no client could write a receipt since it left. Those that it has did arrive in time.
#[test]
fn a_promoted_replica_that_has_replayed_stamps_and_no_receipt_waits() {
    let (scene, [primary, other, late]) = Scene::new(Topology::Plain, 2);
    scene.take(C, "other");
    scene.wait(20);
    scene.unlink(primary, late);
    scene.wait(PAST_DOUBT);
    scene.take_confirmed(A);

    scene.isolate(&[A, C, primary, other]);
    scene.world().promote(late);
    let key = format!("{PREFIX}term");
    for field in [b"state", b"stamp"] {
        let value = scene.world().run_in_engine(primary, &[b"HGET", key.as_bytes(), field]);
        let value = value.as_bytes().expect("the record has it");
        scene.world().run_in_engine(late, &[b"HSET", key.as_bytes(), field, value]);
    }
    scene.world().address = MovingAddress::to(late);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_promoted_replica_behind_nat_is_in_step_by_its_receipts() {
    for is_idle in [false, true] {
        let (scene, [primary, heir, gone]) = Scene::new(Topology::Plain, 2);
        scene.world().deployment.is_behind_nat = true;
        if is_idle {
            scene.start_idle(C)
        } else {
            scene.ask(C, "other")
        };
        scene.world().retire(gone);
        scene.wait(PAST_DOUBT);
        scene.world().stop(primary, State::Crashed);
        scene.wait(if is_idle { 30 } else { 45 });
        scene.move_address(heir);
        assert!(scene.take(B, STOCK) < Duration::from_secs(15));
    }
}
