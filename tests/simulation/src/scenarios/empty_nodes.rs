//! A Cluster node comes back empty with the slots of a term that its clients have not seen end.

use super::resharding::{cluster, cluster_in_use};
use super::*;
use crate::world::RANGES;

fn ranges_of(scene: &Scene, node: Host) -> Vec<usize> {
    (0..RANGES).filter(|it| scene.world().owner_of(*it) == node).collect()
}

/// As a pod does that keeps only its `nodes.conf`. One of four primaries goes on listing the old
/// address for 10 s. `C` reaches every node throughout.
#[test]
fn a_node_that_restarts_empty_at_a_new_address_waits_while_the_old_is_still_listed() {
    let (scene, _, [old, unaware, _]) = cluster(0);
    let fourth = scene.world().add_node();
    scene.move_range(ranges_of(&scene, unaware)[1], fourth);
    scene.take(C, "other");
    scene.wait(PAST_DOUBT);
    scene.take_confirmed(A);
    scene.isolate(&[A]);

    let ranges = ranges_of(&scene, old);
    scene.world().retire(old);
    scene.wait(2);
    let new = scene.world().add_node();
    scene.world().restart_server(new, Restored::Nothing);
    scene.cut(&[new], &[unaware]);
    ranges.into_iter().for_each(|range| scene.world().finish_resharding(range, old, new));
    scene.wait(3);
    scene.ask(B, STOCK);
    scene.wait(7);
    scene.heal(unaware);
    scene.await_grant(B);
    scene.assert_no_overlap(A, B);
}

/// The new process shows no promotion, and runs beside the old primary, which `C` still reaches.
#[test]
fn a_successor_that_restarts_empty_before_its_term_has_begun_waits() {
    let (scene, _, [old, ..]) = cluster_in_use(1);
    let heir = scene.replica_of(old);
    let servers: Vec<_> = scene.world().servers.keys().copied().collect();
    scene.isolate(&[A]);
    scene.cut(&[old], &servers);
    scene.cut(&[old], &[B]);
    scene.world().ask_for_votes(heir);
    scene.wait_for(Duration::from_millis(110));
    scene.world().stop(heir, State::Crashed);
    scene.wait(1);
    scene.world().restart_server(heir, Restored::Nothing);
    scene.wait(3);
    scene.assert_is_handed_over(A, B);
}

/// `C` reaches the successor throughout, but begins no term there while it misses another primary. The
/// old primary hears that it was replaced only after the restart, and cannot sync.
#[test]
fn a_successor_that_restarts_empty_and_serves_no_sync_waits() {
    let (scene, _, [old, one, other]) = cluster_in_use(1);
    let heir = scene.replica_of(old);
    let servers: Vec<_> = scene.world().servers.keys().copied().collect();
    scene.isolate(&[A]);
    scene.cut(&[old], &servers);
    scene.cut(&[C], &[one]);
    scene.world().ask_for_votes(heir);
    scene.wait(6);
    scene.world().stop(heir, State::Crashed);
    scene.world().restart_server(heir, Restored::Nothing);
    [old, one, other].into_iter().for_each(|node| scene.heal(node));
    scene.isolate(&[A]);
    scene.cut(&[old], &[heir]);
    scene.assert_is_handed_over(A, B);
}

/// No client sees every primary, so the new node's record lists no slot. `A` renews there all the
/// same. `C` is a client of that term, and reaches the node throughout.
#[test]
fn a_new_node_that_loses_a_slot_which_it_has_yet_to_list_waits() {
    let (scene, range, [_, unseen, _]) = cluster(0);
    scene.take(C, "other");
    scene.wait(35);
    // The watchdog's own renewals come just before heartbeats, and so are trusted for under 3 s.
    let (executor, holds) = (scene.executor.clone(), scene.holds.clone());
    scene.start(A, move |locks| async move {
        let guard = locks.mutex(STOCK).lock().await.expect("it is free");
        let since = executor.now();
        while guard.is_held() {
            let _ = guard.renew().await;
            if guard.is_held() {
                holds.lock().insert(A, since..executor.now() + guard.valid_for());
            }
            executor.sleep(Duration::from_millis(300)).await;
        }
    });
    scene.wait(5);
    let newcomer = scene.world().add_node();
    scene.cut(&[A, C], &[unseen]);
    scene.wait(5);
    scene.move_range(range, newcomer);
    scene.wait(PAST_DOUBT);
    for _ in (0..100).take_while(|_| scene.valid_for(A) < Duration::from_millis(3400)) {
        scene.wait_for(LOOK_EVERY);
    }
    scene.isolate(&[A]);
    scene.world().flush(newcomer);
    scene.assert_is_handed_over(A, B);
}
