//! A holder stops trusting its hold before any other server could grant the lock.

use super::*;

#[test]
fn a_long_lease_is_trusted_only_up_to_the_horizon() {
    for replicas in [0, 1] {
        let (mut scene, [primary]) = Scene::new(Topology::Plain, replicas);
        scene.lease = Duration::from_secs(600);
        scene.take(C, "other");
        scene.take_confirmed(A);
        scene.isolate(&[A]);
        scene.world().flush(primary);
        scene.assert_is_handed_over(A, B);
    }
}

/// This is why holders on a plain URL cannot outlast a failover that takes most of their lease.
#[test]
fn a_hold_does_not_carry_on_while_the_old_primary_could_grant_it_again() {
    let (scene, [old, new]) = Scene::new(Topology::Plain, 1);
    scene.take_confirmed(A);
    scene.isolate(&[B, old]);
    scene.ask(B, STOCK);
    scene.wait(22);
    scene.move_address(new);
    scene.world().address.resolved[B] = old;
    scene.wait(9);
    scene.assert_no_overlap(A, B);
}

#[test]
fn replicas_that_confirm_do_not_make_up_for_an_arbiter_that_is_silent() {
    let (scene, [old, stale, loyal]) = Scene::new(Topology::Plain, 2);
    scene.take(C, "other");
    scene.unlink(old, stale);
    scene.wait(PAST_DOUBT);
    scene.take_confirmed(A);
    scene.isolate(&[A, C, old, loyal]);
    scene.world().promote(stale);
    scene.world().address = MovingAddress::to(stale);
    scene.assert_is_handed_over(A, B);
}
