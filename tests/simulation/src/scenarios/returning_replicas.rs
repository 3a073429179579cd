//! A replica that returns, and is promoted before it has caught up.

use super::resharding::cluster;
use super::*;
use crate::world::{RANGES, range_of};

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
    let (scene, _, [primary, ..]) = cluster(2);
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

#[test]
fn a_replica_behind_nat_is_in_step_though_all_clients_are_brief() {
    let (scene, [primary, heir]) = Scene::new(Topology::Plain, 1);
    scene.world().deployment.is_behind_nat = true;
    for _ in 0..20 {
        scene.start(C, |locks| async move { drop(locks.mutex("job").lock().await) });
        scene.wait_for(Duration::from_millis(300));
        scene.world().stop(C, State::Off);
        scene.wait(5);
        scene.world().start(C);
    }
    scene.world().stop(primary, State::Crashed);
    scene.wait(5);
    scene.move_address(heir);
    assert!(scene.take(B, STOCK) < Duration::from_secs(15));
}

/// `D` was away while the node's first slot changed. A replica that missed that too looks for the
/// record in the old first slot, and must not find it there with a recent stamp.
#[test]
fn a_client_that_returns_does_not_stamp_a_record_that_was_left_behind() {
    for phase_ms in (0..1000).step_by(250) {
        let (scene, _, [primary, ..]) = cluster(2);
        let late = scene.replica_of(primary);
        scene.take(C, "other");
        scene.wait_for(Duration::from_millis(500));
        scene.take(D, "another");
        scene.wait(35);
        scene.cut(&[D], &[primary]);
        scene.unlink(primary, late);

        let first = (0..RANGES).find(|it| scene.world().owner_of(*it) == primary);
        let gained = first.expect("it has slots") - 1;
        let source = scene.world().owner_of(gained);
        scene.move_range(gained, primary);
        scene.world().miss_move(late, gained, source);
        scene.wait(PAST_DOUBT);
        scene.wait_for(Duration::from_millis(phase_ms));

        let is_left_behind = |key: &String| {
            key.starts_with(&format!("{PREFIX}term:"))
                && key.ends_with('}')
                && range_of(key.as_bytes()) == gained + 1
        };
        let key = scene.world().keys().into_iter().find(is_left_behind).expect("a copy stays");
        let stamp = || scene.world().run_in_engine(primary, &[b"HGET", key.as_bytes(), b"stamp"]);
        let (old_stamp, end) = (stamp(), scene.now() + Duration::from_secs(5));
        scene.heal(D);
        while stamp() == old_stamp && scene.now() < end {
            scene.wait_for(Duration::from_micros(200));
        }
        let before_the_grant = scene.world().offset_of(primary);
        scene.take_confirmed(A);

        scene.heal(late);
        scene.world().resume_up_to(late, before_the_grant);
        scene.isolate(&[A, primary]);
        scene.world().ask_for_votes(late);
        scene.assert_is_handed_over(A, B);
    }
}
