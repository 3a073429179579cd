//! A holder outlasts an outage that starts when it has the least time in hand.

use super::*;

impl Scene {
    fn wait_until_least_is_left(&self, client: Host) {
        let look = || {
            self.wait_for(LOOK_EVERY);
            self.valid_for(client)
        };
        let least = (0..400).map(|_| look()).min().expect("it has looked");
        assert!((0..1200).any(|_| look() < least + 2 * LOOK_EVERY));
    }
}

/// The backup leaves a replication id in the snapshot, so the server comes back looking promoted.
#[test]
fn a_holder_outlasts_the_restart_of_a_lone_server_that_was_backed_up() {
    let is_lost = |away: &u64| {
        let (scene, [server]) = Scene::new(Topology::Plain, 0);
        scene.take_confirmed(A);
        scene.world().back_up(server, Duration::from_secs(3));
        scene.wait(PAST_DOUBT);
        scene.wait_until_least_is_left(A);
        scene.world().stop(server, State::Crashed);
        scene.wait(*away);
        scene.world().restart_server(server, Restored::Everything);
        scene.wait(45);
        scene.valid_for(A).is_zero()
    };
    let lost: Vec<_> = [1, 6].into_iter().filter(is_lost).collect();
    assert!(lost.is_empty(), "{lost:?}");
}

#[test]
fn a_holder_outlasts_a_failover_from_a_silent_host_for_as_long_as_the_manual_says() {
    let limit = Duration::from_secs(11);
    let (scene, [primary, heir]) = Scene::new(Topology::Plain, 1);
    scene.take_confirmed(A);
    // Once a replica has come and gone, heartbeats no longer stand in for a plain URL's arbiter.
    scene.world().kill_link(primary, heir);
    scene.wait(PAST_DOUBT);
    scene.wait_until_least_is_left(A);
    scene.world().stop(primary, State::Off);
    scene.wait_for(limit - 2 * LOOK_EVERY);
    scene.move_address(heir);
    scene.wait(40);
    assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
}

#[test]
fn a_holder_outlasts_a_restart_for_as_long_as_the_manual_says() {
    let limits = [(Topology::Plain, 0, 19), (Topology::Sentinel, 1, 17), (Topology::Plain, 1, 6)];
    let mut lost = Vec::new();
    for (topology, replicas, away) in limits {
        let (scene, [primary]) = Scene::new(topology, replicas);
        scene.take_confirmed(A);
        // Once a replica has come and gone, heartbeats no longer stand in for a plain URL's arbiter.
        if replicas > 0 {
            let replica = scene.replica_of(primary);
            scene.world().kill_link(primary, replica);
            scene.wait(PAST_DOUBT);
        }
        scene.wait_until_least_is_left(A);
        scene.world().stop(primary, State::Crashed);
        scene.wait(away);
        scene.world().restart_server(primary, Restored::Nothing);
        scene.wait(40);
        lost.extend(scene.valid_for(A).is_zero().then_some((topology, replicas)));
    }
    assert!(lost.is_empty(), "{lost:?}");
}

/// The holder first renews on the new primary while the pause still has the address lag in it.
#[test]
fn a_short_lease_carries_on_once_the_address_lag_is_skipped() {
    let (mut scene, [old, new]) = Scene::new(Topology::Plain, 1);
    scene.lease = Duration::from_secs(14);
    scene.take(A, STOCK);
    scene.wait(3);
    scene.isolate(&[old]);
    scene.world().promote(new);
    scene.world().address = MovingAddress::to(new);
    scene.wait(5);
    scene.heal(old);
    scene.world().follow(old, new);
    scene.wait(20);
    assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
}
