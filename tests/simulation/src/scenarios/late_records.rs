//! A Cluster node's record, as a client that was held up writes it.

use super::resharding::cluster;
use super::*;
use crate::world::RANGES;

/// The node got a new first slot long ago, while no client ran. `C` finds no copy there, and the one
/// that it sends is held up until after a flush.
#[test]
fn a_copy_that_is_written_late_does_not_undo_a_flush() {
    for micros in (3000..8000).step_by(600) {
        let (scene, _, [node, ..]) = cluster(0);
        scene.take(D, "other");
        scene.wait(35);
        scene.world().stop(D, State::Off);
        let first = (0..RANGES).find(|it| scene.world().owner_of(*it) == node);
        scene.move_range(first.expect("it has slots") - 1, node);
        scene.wait(PAST_DOUBT);

        scene.start_idle(C);
        scene.wait_for(Duration::from_micros(micros));
        scene.world().network.impairments.push((C, node, Impairment::Cut));
        scene.take(A, STOCK);
        scene.wait_for(Duration::from_millis(200));
        scene.isolate(&[A]);
        scene.world().flush(node);
        scene.heal(C);
        scene.isolate(&[A]);
        scene.world().processes[C].pauses += 1;
        scene.wait_for(Duration::from_millis(450));
        scene.ask(B, STOCK);
        // Well within a first pause.
        scene.wait_for(Duration::from_millis(700));
        scene.heal(A);
        scene.wait(10);
        if scene.holds.lock().contains_key(&B) {
            scene.assert_no_overlap(A, B);
        }
    }
}
