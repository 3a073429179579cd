//! Events that cannot be dated by the time a client finds them.

use super::*;

/// The reboot corrects a clock that was an hour ahead.
#[test]
fn a_restart_with_the_clock_set_back_pauses_for_no_more_than_the_horizon() {
    let (scene, [server]) = Scene::new(Topology::Plain, 0);
    scene.world().server(server).clock_ahead = Duration::from_secs(3600);
    scene.take(C, "other");
    scene.wait(PAST_DOUBT);
    scene.world().stop(server, State::Crashed);
    scene.world().server(server).clock_ahead = Duration::ZERO;
    scene.world().restart_server(server, Restored::Everything);
    let pause = scene.take(A, STOCK);
    assert!(pause < Duration::from_secs(31), "{pause:?}");
}

/// The replica loses its link and reconnects at once, and `A` takes its lock `absence` seconds
/// later. The primary fails over `then` seconds after that.
fn outlasts_failover(topology: Topology, has_idle_client: bool, absence: u64, then: u64) -> bool {
    let (scene, [primary, replica]) = Scene::new(topology, 1);
    scene.start_idle(C);
    scene.wait(25);
    if !has_idle_client {
        scene.world().stop(C, State::Off);
    }
    scene.world().kill_link(primary, replica);
    scene.wait(absence);
    scene.take(A, STOCK);
    scene.wait(then);
    scene.world().stop(primary, State::Crashed);
    scene.wait(6);
    if topology == Topology::Sentinel {
        let [sentinel, ..] = scene.sentinels();
        scene.world().fail_over_by_sentinel(sentinel);
    } else {
        scene.move_address(replica);
    }
    scene.wait(40);
    scene.valid_for(A) > Duration::ZERO
}

#[test]
fn a_holder_outlasts_a_failover_75_s_after_a_client_has_noticed_that_a_replica_left() {
    let mut lost = vec![
        (Topology::Plain, false, 600, 75),
        (Topology::Sentinel, false, 600, 75),
        (Topology::Plain, true, 66, 12 + 9),
    ];
    lost.retain(|&(topology, idle, absence, then)| {
        !outlasts_failover(topology, idle, absence, then)
    });
    assert!(lost.is_empty(), "{lost:?}");
}
