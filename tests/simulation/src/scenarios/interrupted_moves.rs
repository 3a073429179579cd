//! The source of a migration loses data, and the migration is finished afterwards.

use super::resharding::cluster;
use super::*;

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
