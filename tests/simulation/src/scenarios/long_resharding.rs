//! Resharding as `redis-cli` does it: slot after slot, faster than a heartbeat returns.

use super::*;
use crate::world::range_of;

/// One of the names whose lock is in `range`.
fn name_in(range: usize, skip: usize) -> &'static str {
    let is_in_range = |it: &String| range_of(format!("{PREFIX}lock:{it}").as_bytes()) == range;
    let mut names = (0..).map(|it| format!("lock {it}")).filter(is_in_range);
    names.nth(skip).expect("there is no end to them").leak()
}

/// Starts to move 5,000 slots off the first node, one every `gap_ms`. `A` holds a lock that stays
/// there. `A` and `B` are `delay_ms` further from the nodes than those are from each other.
fn reshard_slot_by_slot(gap_ms: u64, delay_ms: u64) -> Scene {
    let (scene, nodes @ [_, target, _]) = Scene::new(Topology::Cluster, 1);
    let delay = Impairment::Delay(Duration::from_millis(delay_ms));
    let links = nodes.into_iter().flat_map(|node| [A, B].map(|client| (client, node, delay)));
    scene.world().network.impairments.extend(links);
    scene.take(A, name_in(5, 0));
    scene.wait(40);
    for slot in 0..5000 {
        let delay = Duration::from_millis(slot * gap_ms);
        scene.world().after(delay, move |world| world.move_next_slot(target));
    }
    scene
}

#[test]
fn a_holder_outlasts_a_long_resharding_of_its_node() {
    let scene = reshard_slot_by_slot(8, 5);
    // Their changes to the record must not keep those of `A` out.
    scene.ask(C, name_in(5, 2));
    // This one's slot moves.
    scene.ask(D, name_in(0, 3));
    scene.wait(45);
    for client in [A, C, D] {
        assert!(scene.valid_for(client) > Duration::ZERO, "{client} has lost its lock");
    }
}

fn longest_wait_during_a_resharding(range: usize) -> Duration {
    let wait = |(gap_ms, delay_ms)| {
        let scene = reshard_slot_by_slot(gap_ms, delay_ms);
        scene.wait_for(Duration::from_millis(1100 * gap_ms));
        scene.take(B, name_in(range, 1))
    };
    [(2, 0), (8, 0), (8, 5), (20, 20)].into_iter().map(wait).max().unwrap_or_default()
}

#[test]
fn a_node_grants_in_its_other_slots_during_a_long_resharding() {
    let waited = longest_wait_during_a_resharding(5);
    assert!(waited < Duration::from_secs(2), "{waited:?}");
}

#[test]
fn a_slot_that_has_moved_does_not_wait_for_the_rest_of_a_resharding() {
    let waited = longest_wait_during_a_resharding(0);
    assert!(waited < Duration::from_secs(3), "{waited:?}");
}

/// Moves 5,000 slots off the first node in 40 s.
fn start_long_resharding(scene: &Scene, target: Host) {
    for slot in 0..5000 {
        let delay = Duration::from_millis(slot * 8);
        scene.world().after(delay, move |world| world.move_next_slot(target));
    }
}

/// `A` holds a lock in one of the first slots to move. A slot moves during each heartbeat of `A` and `B`.
fn scale_out() -> Scene {
    let (scene, []) = Scene::new(Topology::Cluster, 1);
    scene.take(A, name_in(0, 0));
    let newcomer = scene.world().add_node();
    let delay = Impairment::Delay(Duration::from_millis(10));
    scene.world().network.impairments.extend([A, B].map(|client| (client, newcomer, delay)));
    scene.wait(40);
    start_long_resharding(&scene, newcomer);
    scene
}

#[test]
fn a_holder_outlasts_a_long_resharding_to_a_new_node() {
    let scene = scale_out();
    scene.wait(45);
    assert!(scene.valid_for(A) > Duration::ZERO, "the lock is lost");
}

#[test]
fn a_new_node_grants_before_its_resharding_has_ended() {
    let scene = scale_out();
    scene.wait(9);
    let waited = scene.take(B, name_in(0, 1));
    assert!(waited < Duration::from_secs(3), "{waited:?}");
}

#[test]
fn a_holder_outlasts_a_flush_of_a_node_that_is_losing_slots() {
    let (scene, [source, target]) = Scene::new(Topology::Cluster, 1);
    scene.take(A, name_in(5, 0));
    scene.wait(40);
    start_long_resharding(&scene, target);
    scene.wait(2);
    scene.world().flush(source);
    scene.wait(43);
    assert!(scene.valid_for(A) > Duration::ZERO, "the lock is lost");
}
