//! One of the two nodes of a migration loses data, and the migration is finished afterwards.

use super::resharding::{cluster, cluster_in_use};
use super::*;
use crate::world::range_of;

/// In the slot of [`STOCK`], whose key has no hash tag.
const BESIDE_STOCK: &str = "{test:lock:stock}";

impl Scene {
    /// As [`Scene::ask`], for the only permit of a semaphore.
    fn ask_for_permit(&self, client: Host) {
        let (executor, holds) = (self.executor.clone(), self.holds.clone());
        self.start(client, move |locks| async move {
            let guard = locks.semaphore(STOCK, 1).acquire().await.expect("it waits");
            watch_hold(&executor, &holds, client, &guard).await;
        });
    }
}

/// `D` holds a lock in the same slot, so its renewals keep it connected to the target.
fn target_restarts_empty(is_a_new_node: bool, phase: Duration) {
    let (scene, range, [source, other, _]) = cluster_in_use(0);
    assert_eq!(range_of(format!("{PREFIX}lock:{BESIDE_STOCK}").as_bytes()), range);
    scene.take(D, BESIDE_STOCK);
    let target = if is_a_new_node { scene.world().add_node() } else { other };
    scene.wait(5);
    scene.world().start_resharding(range, source, target);
    scene.wait(19);
    scene.isolate(&[A]);
    scene.world().stop(target, State::Crashed);
    scene.world().restart_server(target, Restored::Nothing);
    // So that only `D` knows of the restart.
    scene.world().meet(target);
    scene.wait_for(Duration::from_secs(5) + phase);
    scene.world().finish_resharding(range, source, target);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_node_with_slots_that_restarts_empty_as_it_imports_another_waits() {
    target_restarts_empty(false, Duration::ZERO);
}

#[test]
fn a_new_node_that_restarts_empty_as_it_imports_its_first_slot_waits() {
    target_restarts_empty(true, Duration::ZERO);
}

/// `B` knows of no restart, and lists the slot in the node's first record between two heartbeats of `D`.
#[test]
fn a_new_node_that_restarts_empty_waits_though_a_new_client_lists_its_slot_first() {
    for phase_ms in [250, 500, 750] {
        target_restarts_empty(true, Duration::from_millis(phase_ms));
    }
}

/// As a pod does. Its `nodes.conf` says that it is importing, and its operator has it meet the others.
#[test]
fn a_new_node_that_restarts_at_a_new_address_as_it_imports_its_first_slot_waits() {
    let (scene, range, [source, ..]) = cluster_in_use(0);
    scene.take(D, BESIDE_STOCK);
    let before = scene.world().add_node();
    scene.wait(5);
    scene.world().start_resharding(range, source, before);
    scene.wait(19);
    scene.isolate(&[A]);
    scene.world().retire(before);
    let after = scene.world().add_node();
    scene.world().start_resharding(range, source, after);
    scene.wait(5);
    scene.world().finish_resharding(range, source, after);
    scene.assert_is_handed_over(A, B);
}

/// `D` has seen the node with its slot, and has not heard the other primaries name it yet.
#[test]
fn a_new_node_that_restarts_empty_before_its_first_term_waits() {
    for after_ms in [100, 400, 800] {
        let (scene, range, [source, ..]) = cluster_in_use(0);
        scene.take(D, BESIDE_STOCK);
        let target = scene.world().add_node();
        scene.wait(5);
        scene.world().start_resharding(range, source, target);
        scene.wait(3);
        scene.world().finish_resharding(range, source, target);
        scene.wait_for(Duration::from_millis(after_ms));
        scene.isolate(&[A]);
        scene.world().stop(target, State::Crashed);
        scene.world().restart_server(target, Restored::Nothing);
        scene.world().meet(target);
        scene.wait(3);
        scene.assert_is_handed_over(A, B);
    }
}

/// `A` is cut off before its key moves, so no client is ever sent on to the new node.
#[test]
fn a_new_node_that_restarts_empty_waits_though_no_client_saw_that() {
    for moved_for in [0, 10, 20] {
        let (scene, range, [source, ..]) = cluster_in_use(0);
        let target = scene.world().add_node();
        scene.wait(5);
        scene.isolate(&[A]);
        scene.world().start_resharding(range, source, target);
        while scene.world().migrate_keys(range, source, target, 100) {}
        scene.world().stop(target, State::Crashed);
        scene.world().restart_server(target, Restored::Nothing);
        scene.wait(moved_for);
        scene.world().finish_resharding(range, source, target);
        scene.assert_is_handed_over(A, B);
    }
}

/// A node that has only just joined has lost nothing, and nor has one whose restart is long past.
#[test]
fn a_new_node_that_can_have_lost_no_hold_has_only_a_first_pause() {
    for restarted_before in [None, Some(35)] {
        let (scene, range, _) = cluster(0);
        scene.take(C, "other");
        scene.wait(35);
        let target = scene.world().add_node();
        if let Some(seconds) = restarted_before {
            scene.world().stop(target, State::Crashed);
            scene.world().restart_server(target, Restored::Nothing);
            scene.wait(seconds);
        }
        scene.wait(3);
        scene.move_range(range, target);
        let waited = scene.take(B, STOCK);
        assert!(waited < Duration::from_secs(6), "{restarted_before:?}: {waited:?}");
    }
}

/// `A` holds and `B` waits. Their node goes back 8 s, so `A`'s entry runs out while `A` still trusts it.
/// `A` is out of reach until just after that. If `moves`, the slot is half moved at that moment.
fn entry_runs_out_in_a_pause(ask: impl Fn(&Scene, Host), moves: bool) -> Scene {
    let (scene, range, [source, target, _]) = cluster(0);
    scene.take(C, "other");
    scene.wait(35);
    ask(&scene, A);
    scene.wait(3);
    ask(&scene, B);
    scene.wait(2);
    let restart = scene.snapshot(source);
    scene.wait(8);
    scene.isolate(&[A]);
    restart();
    scene.wait(19);
    if moves {
        scene.world().start_resharding(range, source, target);
    }
    scene.wait(4);
    if moves {
        scene.world().finish_resharding(range, source, target);
    }
    scene.heal(A);
    scene.wait(30);
    scene
}

#[test]
fn a_waiter_is_not_let_in_to_a_semaphore_while_its_slot_moves_out_of_a_pause() {
    for moves in [false, true] {
        let scene = entry_runs_out_in_a_pause(Scene::ask_for_permit, moves);
        let holds = scene.holds.lock().clone();
        assert!(scene.valid_for(A) > Duration::ZERO, "{moves}: `A` has lost its permit");
        assert!(!holds.contains_key(&B), "{moves}: two holders: {holds:?}");
    }
}

#[test]
fn a_holder_claims_its_mutex_back_after_its_slot_has_moved_out_of_a_pause() {
    for moves in [false, true] {
        let scene = entry_runs_out_in_a_pause(|scene, client| scene.ask(client, STOCK), moves);
        let holds = scene.holds.lock().clone();
        assert!(scene.valid_for(A) > Duration::ZERO, "{moves}: `A` has lost its lock: {holds:?}");
    }
}

/// `D` is busy throughout, and is sent on to the new node once, `sent_on_before` seconds before that
/// restarts. The node is given a new `MEET`, and its slot 7 s later.
fn target_restarts_after_one_visit(sent_on_before: u64, moves: bool) {
    let (scene, range, [source, ..]) = cluster_in_use(0);
    let executor = scene.executor.clone();
    scene.start(D, move |locks| async move {
        let _busy = locks.mutex("another").lock().await.expect("it is free");
        executor.sleep(Duration::from_secs(31 - sent_on_before)).await;
        drop(locks.mutex(STOCK).lock().timeout(Duration::from_millis(300)).await);
        std::future::pending::<()>().await;
    });
    assert_ne!(range_of(format!("{PREFIX}lock:another").as_bytes()), range);
    let mut target = scene.world().add_node();
    scene.wait(4);
    scene.world().start_resharding(range, source, target);
    scene.wait(27);
    scene.isolate(&[A]);
    if moves {
        scene.world().retire(target);
        target = scene.world().add_node();
        scene.world().start_resharding(range, source, target);
    } else {
        scene.world().stop(target, State::Crashed);
        scene.world().restart_server(target, Restored::Nothing);
        scene.world().meet(target);
    }
    scene.wait(7);
    scene.world().finish_resharding(range, source, target);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_new_node_that_restarts_at_a_new_address_waits_though_its_slot_comes_later() {
    for (sent_on_before, moves) in [(25, false), (10, true), (25, true)] {
        target_restarts_after_one_visit(sent_on_before, moves);
    }
}

/// Both run at once, so the silent one has not come back as the other.
#[test]
fn a_new_node_is_not_paused_because_another_falls_silent_as_it_imports() {
    let (scene, range, [source, ..]) = cluster_in_use(0);
    let [silent, healthy] = [(); 2].map(|()| scene.world().add_node());
    scene.wait(5);
    scene.world().start_resharding(range, source, silent);
    scene.wait(5);
    scene.cut(&[A], &[silent]);
    let name = "another";
    let its_range = range_of(format!("{PREFIX}lock:{name}").as_bytes());
    assert_ne!(its_range, range);
    scene.wait(5);
    scene.move_range(its_range, healthy);
    let waited = scene.take(B, name);
    assert!(waited < Duration::from_secs(6), "{waited:?}");
}
