//! The target of a migration restarts empty, and the migration is finished afterwards.

use super::resharding::{cluster, cluster_in_use};
use super::*;
use crate::world::{ip_of, range_of};

/// In the slot of [`STOCK`], whose key has no hash tag.
const BESIDE_STOCK: &str = "{test:lock:stock}";
/// In the first slot of the range of [`STOCK`].
const AT_RANGES_START: &str = "{41342}";

fn range_of_lock(name: &str) -> usize {
    range_of(format!("{PREFIX}lock:{name}").as_bytes())
}

#[derive(Clone, Copy, Debug)]
enum Place {
    SameAddress,
    NewAddress,
}

impl Scene {
    fn restart_empty(&self, node: Host) {
        self.world().stop(node, State::Crashed);
        self.world().restart_server(node, Restored::Nothing);
    }

    /// Cuts `A` off and restarts the node, which meets the others again. So only a witness knows of it.
    fn restart_and_meet(&self, node: Host, place: Place) -> Host {
        self.isolate(&[A]);
        if let Place::NewAddress = place {
            return self.world().restart_at_new_address(node);
        }
        self.restart_empty(node);
        self.world().meet(node);
        node
    }
}

/// `A`'s key has migrated to a new node, and so has that of `D`, who is the witness.
fn half_moved() -> (Scene, usize, [Host; 2]) {
    let (scene, range, [source, ..]) = cluster_in_use(0);
    assert_eq!(range_of_lock(BESIDE_STOCK), range);
    scene.take(D, BESIDE_STOCK);
    let target = scene.world().add_node();
    scene.wait(5);
    scene.world().start_resharding(range, source, target);
    scene.wait(3);
    (scene, range, [source, target])
}

#[test]
fn a_node_with_slots_waits() {
    let (scene, range, [source, target, _]) = cluster_in_use(0);
    scene.take(D, BESIDE_STOCK);
    scene.world().start_resharding(range, source, target);
    scene.wait(19);
    scene.restart_and_meet(target, Place::SameAddress);
    scene.wait(5);
    scene.world().finish_resharding(range, source, target);
    scene.assert_is_handed_over(A, B);
}

/// `A` is cut off before its key moves, so no client is ever sent on to the new node.
#[test]
fn a_new_node_that_has_met_nobody_waits_with_no_witness() {
    for finished_after in [0, 10, 20] {
        let (scene, range, [source, ..]) = cluster_in_use(0);
        let target = scene.world().add_node();
        scene.wait(5);
        scene.isolate(&[A]);
        scene.world().start_resharding(range, source, target);
        scene.restart_empty(target);
        scene.wait(finished_after);
        scene.world().finish_resharding(range, source, target);
        scene.assert_is_handed_over(A, B);
    }
}

/// `B` may list the slot in the node's first record between two heartbeats of `D`.
#[test]
fn a_new_node_waits_for_what_a_witness_has_seen() {
    for place in [Place::SameAddress, Place::NewAddress] {
        for phase_ms in [0, 250, 500, 750] {
            let (scene, range, [source, before]) = half_moved();
            let after = scene.restart_and_meet(before, place);
            scene.world().start_resharding(range, source, after);
            scene.wait_for(Duration::from_millis(5000 + phase_ms));
            scene.world().finish_resharding(range, source, after);
            scene.assert_is_handed_over(A, B);
        }
    }
}

/// `D` has seen the node with its slot, and has not heard the other primaries name it yet.
#[test]
fn a_new_node_that_has_a_slot_and_no_term_yet_waits() {
    for place in [Place::SameAddress, Place::NewAddress] {
        for after_ms in [100, 800] {
            let (scene, range, [source, before]) = half_moved();
            scene.world().finish_resharding(range, source, before);
            scene.wait_for(Duration::from_millis(after_ms));
            let after = scene.restart_and_meet(before, place);
            scene.world().finish_resharding(range, source, after);
            scene.wait(3);
            scene.assert_is_handed_over(A, B);
        }
    }
}

/// `D` is busy in another slot, and has long since closed its connection to the new node.
#[test]
fn a_witness_that_was_sent_on_once_remembers() {
    for place in [Place::SameAddress, Place::NewAddress] {
        let (scene, range, [source, ..]) = cluster_in_use(0);
        assert_ne!(range_of_lock("another"), range);
        let executor = scene.executor.clone();
        scene.start(D, move |locks| async move {
            let _busy = locks.mutex("another").lock().await.expect("it is free");
            executor.sleep(Duration::from_secs(6)).await;
            drop(locks.mutex(STOCK).lock().timeout(Duration::from_millis(300)).await);
            std::future::pending::<()>().await;
        });
        let before = scene.world().add_node();
        scene.wait(4);
        scene.world().start_resharding(range, source, before);
        scene.wait(27);
        let after = scene.restart_and_meet(before, place);
        scene.world().start_resharding(range, source, after);
        scene.wait(7);
        scene.world().finish_resharding(range, source, after);
        scene.assert_is_handed_over(A, B);
    }
}

#[test]
fn a_new_node_that_has_lost_its_id_too_waits() {
    let (scene, range, [source, target]) = half_moved();
    scene.isolate(&[A]);
    scene.world().replace_node(target);
    scene.wait(5);
    scene.world().finish_resharding(range, source, target);
    scene.assert_is_handed_over(A, B);
}

/// As a pod gets an IP that another has just had.
#[test]
fn a_new_node_whose_old_address_goes_to_a_stranger_waits() {
    let (mut scene, range, [source, before]) = half_moved();
    scene.url = Some(format!("redis-cluster://{}", ip_of(source)));
    let after = scene.restart_and_meet(before, Place::NewAddress);
    let servers: Vec<_> = scene.world().servers.keys().copied().collect();
    let strangers = [(); 3].map(|()| scene.world().add_server(None));
    scene.world().form_cluster(&strangers);
    scene.cut(&strangers, &servers);
    scene.world().start_resharding(range, source, after);
    scene.world().address.heirs.extend([B, C, D].map(|client| ((client, before), strangers[0])));
    scene.wait(5);
    scene.world().finish_resharding(range, source, after);
    scene.assert_is_handed_over(A, B);
}

/// The slot was once the first of its node, and still has the idle record of an earlier process. That
/// arrives after the restart, and looks like the new node's own.
#[test]
fn a_new_node_waits_though_its_slot_brings_an_old_record() {
    let (scene, range, [source, other, _]) = cluster(0);
    assert_eq!(range_of_lock(AT_RANGES_START), range);
    scene.take(C, "other");
    scene.wait(35);
    scene.move_range(range - 1, other);
    scene.wait(20);
    scene.move_range(range - 1, source);
    scene.wait(75);
    scene.world().stop(source, State::Crashed);
    scene.world().restart_server(source, Restored::Everything);
    scene.wait(120);
    scene.world().stop(C, State::Crashed);
    scene.take(A, AT_RANGES_START);
    scene.start_idle(D);
    let target = scene.world().add_node();
    scene.wait(5);
    scene.isolate(&[A]);
    // It has migrated, and so is gone with the restart.
    let key = format!("{PREFIX}lock:{AT_RANGES_START}");
    scene.world().server(source).engine.export(key.as_bytes());
    scene.restart_empty(target);
    scene.wait(3);
    scene.move_range(range, target);
    scene.take(B, AT_RANGES_START);
    scene.assert_no_overlap(A, B);
}

/// A node that has only just joined has lost nothing, and nor has one whose restart is long past.
#[test]
fn a_new_node_that_can_have_lost_no_hold_has_only_a_first_pause() {
    for has_restarted in [false, true] {
        let (scene, range, _) = cluster(0);
        scene.take(C, "other");
        scene.wait(35);
        let target = scene.world().add_node();
        if has_restarted {
            scene.restart_empty(target);
            scene.wait(35);
        }
        scene.wait(3);
        scene.move_range(range, target);
        let waited = scene.take(B, STOCK);
        assert!(waited < Duration::from_secs(6), "{has_restarted}: {waited:?}");
    }
}

#[test]
fn a_new_node_is_not_paused_because_another_falls_silent_as_it_imports() {
    let (scene, _, [_, silent]) = half_moved();
    scene.cut(&[A, D], &[silent]);
    let healthy = scene.world().add_node();
    scene.wait(5);
    scene.move_range(range_of_lock("another"), healthy);
    let waited = scene.take(B, "another");
    assert!(waited < Duration::from_secs(6), "{waited:?}");
}

#[test]
fn a_new_node_at_the_address_of_one_that_was_removed_long_ago_has_only_a_first_pause() {
    let (scene, range, [node, other, _]) = cluster(0);
    scene.take(C, "other");
    scene.wait(35);
    scene.drain(node, other);
    scene.wait(120);
    scene.world().replace_node(node);
    scene.wait(3);
    scene.move_range(range, node);
    let waited = scene.take(B, STOCK);
    assert!(waited < Duration::from_secs(6), "{waited:?}");
}
