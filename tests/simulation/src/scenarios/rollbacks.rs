//! A failover on a plain URL that is rolled back or redone, while the address still leads some to its heir.

use super::*;

/// The old primary is told to follow `heir`, and is promoted again before it has loaded a copy. So it
/// still has its own record, and its second replica.
fn assert_rollback_waits_for_the_address(scene: &Scene, old: Host, heir: Host) {
    scene.world().promote(heir);
    scene.wait(3);
    scene.world().server(old).sync_times.0 = Duration::from_secs(60);
    scene.world().follow(old, heir);
    scene.wait(2);
    // So the last that `C` has seen is the old primary as a replica.
    scene.cut(&[C], &[heir]);
    scene.world().address = MovingAddress::to(heir);
    scene.take(D, "another");

    assert!(scene.world().is_direct_replica(old));
    scene.world().promote(old);
    scene.world().address = MovingAddress::to(old);
    scene.world().address.resolved[A] = heir;
    scene.ask(B, STOCK);
    scene.ask(A, STOCK);
    scene.wait(9);
    scene.world().address.resolved[A] = old;
    scene.await_grant(B);
    scene.assert_no_overlap(A, B);
}

#[test]
fn a_primary_that_is_promoted_back_waits_for_the_address() {
    let (scene, [old, heir, _]) = Scene::new(Topology::Plain, 2);
    scene.take(C, "other");
    scene.wait(3);
    assert_rollback_waits_for_the_address(&scene, old, heir);
}

#[test]
fn a_primary_that_is_promoted_back_waits_for_the_address_of_a_stale_heir() {
    let (scene, [old, heir, _]) = Scene::new(Topology::Plain, 2);
    scene.take(C, "other");
    scene.unlink(old, heir);
    scene.wait(PAST_DOUBT);
    assert_rollback_waits_for_the_address(&scene, old, heir);
}

/// The address leads to `rival` first. Then `heir` is promoted instead, and the old primary follows it.
fn assert_second_heir_waits_for_the_address(scene: &Scene, [old, rival, heir]: [Host; 3]) {
    scene.cut(&[heir], &[rival]);
    scene.move_address(rival);
    scene.take(D, "another");
    scene.wait(2);

    scene.heal(heir);
    scene.cut(&[heir], &[rival]);
    scene.world().promote(heir);
    scene.world().follow(old, heir);
    scene.world().add_server(Some(heir));
    scene.wait(1);
    scene.world().address = MovingAddress::to(heir);
    scene.world().address.resolved[A] = rival;
    scene.ask(B, STOCK);
    scene.ask(A, STOCK);
    scene.wait(9);
    scene.world().address.resolved[A] = heir;
    scene.await_grant(B);
    scene.assert_no_overlap(A, B);
}

#[test]
fn a_second_heir_that_has_missed_the_first_joining_waits_for_the_address() {
    let (scene, [old, heir]) = Scene::new(Topology::Plain, 1);
    scene.take(C, "other");
    scene.wait(3);
    scene.unlink(old, heir);
    let rival = scene.world().add_server(Some(old));
    scene.wait(5);
    assert_second_heir_waits_for_the_address(&scene, [old, rival, heir]);
}

#[test]
fn a_second_heir_whose_copy_lists_the_first_waits_for_the_address() {
    let (scene, [old, rival, heir]) = Scene::new(Topology::Plain, 2);
    scene.take(C, "other");
    scene.wait(3);
    scene.unlink(old, heir);
    assert_second_heir_waits_for_the_address(&scene, [old, rival, heir]);
}

#[test]
fn a_second_heir_that_has_seen_the_first_leave_waits_for_the_address() {
    let (scene, [old, rival, heir]) = Scene::new(Topology::Plain, 2);
    scene.take(C, "other");
    scene.wait(3);
    scene.world().promote(rival);
    scene.wait(3);
    assert_second_heir_waits_for_the_address(&scene, [old, rival, heir]);
}
