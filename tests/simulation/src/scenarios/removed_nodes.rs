//! Cluster nodes that leave, and slots that outlive them.

use super::resharding::{cluster, cluster_in_use};
use super::*;
use crate::world::RANGES;

fn ranges_of(scene: &Scene, node: Host) -> Vec<usize> {
    (0..RANGES).filter(|it| scene.world().owner_of(*it) == node).collect()
}

/// `C` knew the node and stays connected. `B` never saw it alive.
#[test]
fn a_client_that_never_knew_a_dead_node_does_not_adopt_its_slots_early() {
    let (scene, _, [dead, target, _]) = cluster_in_use(0);
    let ranges = ranges_of(&scene, dead);
    scene.isolate(&[A]);
    scene.world().retire(dead);
    scene.wait(1);
    scene.ask(B, STOCK);
    scene.wait(10);
    ranges.into_iter().for_each(|range| scene.world().finish_resharding(range, dead, target));
    scene.await_grant(B);
    scene.assert_no_overlap(A, B);
}

#[test]
fn the_slots_of_a_dead_node_wait_on_the_node_that_is_given_them() {
    let (scene, _, [source, target, _]) = cluster_in_use(0);
    scene.isolate(&[A]);
    let ranges = ranges_of(&scene, source);
    scene.world().retire(source);
    ranges.into_iter().for_each(|range| scene.world().finish_resharding(range, source, target));
    scene.wait(8);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_node_that_is_drained_and_removed_causes_no_pause() {
    let (scene, _, [source, target, _]) = cluster(0);
    scene.start_idle(C);
    scene.wait(40);
    // So another node is the first to say that this one has no slots left.
    scene.world().network.impairments.push((source, C, Impairment::Delay(LOOK_EVERY)));
    scene.drain(source, target);
    scene.wait(15);
    scene.world().retire(source);
    assert!(scene.take(B, STOCK) < Duration::from_secs(1));
}

#[test]
fn a_new_node_is_not_paused_by_the_slots_of_one_that_leaves() {
    let (scene, _, [source, ..]) = cluster(0);
    scene.take(C, "other");
    scene.wait(35);
    let newcomer = scene.world().add_node();
    let first = (0..RANGES).find(|it| scene.world().owner_of(*it) == source);
    scene.move_range(first.expect("it has slots") + 1, newcomer);
    scene.wait(5);
    scene.drain(source, newcomer);
    scene.wait(8);
    assert!(scene.take(B, STOCK) < Duration::from_secs(1));
}

#[test]
fn replacing_a_node_causes_no_pause() {
    for (has_busy_client, phase) in
        [false, true].into_iter().flat_map(|it| [0, 4, 8].map(|phase| (it, phase)))
    {
        let (scene, _, [source, ..]) = cluster(0);
        scene.start_idle(D);
        if has_busy_client {
            scene.take(C, "other");
        }
        scene.wait(40 + phase);
        let newcomer = scene.world().add_node();
        for range in (0..RANGES).filter(|it| scene.world().owner_of(*it) == source) {
            scene.move_range(range, newcomer);
            scene.wait(1);
        }
        scene.wait(8);
        let waited = scene.take(B, STOCK);
        assert!(waited < Duration::from_secs(4), "{waited:?}: {has_busy_client}, {phase}");
    }
}

#[test]
fn a_client_that_starts_just_after_a_node_was_replaced_causes_no_pause() {
    let (scene, _, [source, ..]) = cluster(0);
    let newcomer = scene.world().add_node();
    scene.take(C, "other");
    scene.wait(35);
    scene.world().stop(C, State::Crashed);
    scene.drain(source, newcomer);
    scene.wait(1);
    assert!(scene.take(B, STOCK) < Duration::from_secs(4));
}
