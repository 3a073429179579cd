//! A failover on a plain URL that is rolled back, while the address still leads some to its heir.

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
