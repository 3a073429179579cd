//! A slot takes its pause along when it moves, and gets none from the move itself.

use super::*;
use crate::world::{RANGES, range_of};

/// The range of [`STOCK`], its node, and the other two primaries.
pub(super) fn cluster(replicas: usize) -> (Scene, usize, [Host; 3]) {
    let (scene, mut nodes) = Scene::new(Topology::Cluster, replicas);
    let range = range_of(format!("{PREFIX}lock:{STOCK}").as_bytes());
    let owner = scene.world().owner_of(range);
    nodes.sort_by_key(|node| *node != owner);
    (scene, range, nodes)
}

impl Scene {
    pub(super) fn move_range(&self, range: usize, target: Host) {
        let mut world = self.world();
        let source = world.owner_of(range);
        while world.migrate_keys(range, source, target, 100) {}
        world.finish_resharding(range, source, target);
    }

    pub(super) fn drain(&self, source: Host, target: Host) {
        let is_of_source = |range: &usize| self.world().owner_of(*range) == source;
        (0..RANGES).filter(is_of_source).for_each(|range| self.move_range(range, target));
    }

    /// Has `node` lose the hold of `A`, who is cut off. `C` notices, and is then cut off too.
    fn flush_under_holder(&self, node: Host) {
        self.isolate(&[A]);
        self.world().flush(node);
        self.wait(2);
        self.isolate(&[C]);
    }
}

/// Every term is older than the horizon, `A` holds [`STOCK`], and `C` watches.
pub(super) fn cluster_in_use(replicas: usize) -> (Scene, usize, [Host; 3]) {
    let (scene, range, nodes) = cluster(replicas);
    scene.take(C, "other");
    scene.wait(35);
    scene.take_confirmed(A);
    (scene, range, nodes)
}

#[test]
fn a_promoted_replica_that_missed_the_arrival_of_a_slot_waits() {
    let (scene, range, [_, target, _]) = cluster_in_use(1);
    let replica = scene.replica_of(target);
    scene.isolate(&[A, C]);
    scene.unlink(target, replica);
    scene.move_range(range, target);
    scene.world().take_over(replica);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_slot_does_not_move_out_of_a_pause() {
    let (scene, range, [source, target, _]) = cluster_in_use(0);
    scene.flush_under_holder(source);
    scene.move_range(range, target);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_slot_is_not_adopted_while_its_old_node_cannot_be_seen() {
    let (scene, range, [source, target, _]) = cluster_in_use(0);
    scene.isolate(&[A, C]);
    scene.world().flush(source);
    scene.move_range(range, target);
    scene.cut(&[B], &[source]);
    scene.ask(B, STOCK);
    scene.wait(30);
    scene.heal(B);
    scene.await_grant(B);
    scene.assert_no_overlap(A, B);
}

#[test]
fn a_pause_outlasts_the_draining_of_its_node() {
    let (scene, _, [source, target, _]) = cluster_in_use(0);
    scene.flush_under_holder(source);
    scene.drain(source, target);
    scene.wait(1);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_pause_follows_its_slot_to_a_node_that_has_joined_since() {
    let (scene, range, [source, middle, _]) = cluster_in_use(0);
    scene.flush_under_holder(source);
    scene.drain(source, middle);
    let newcomer = scene.world().add_node();
    scene.wait(1);
    scene.move_range(range, newcomer);
    scene.wait(1);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_node_in_a_pause_does_not_cut_short_that_of_a_slot_it_gains() {
    let (scene, range, [source, target, _]) = cluster_in_use(0);
    scene.world().flush(target);
    scene.wait(20);
    scene.isolate(&[A]);
    scene.world().flush(source);
    scene.wait(2);
    scene.move_range(range, target);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_pause_that_is_over_does_not_return_when_a_slot_moves() {
    let (scene, range, [source, ..]) = cluster(0);
    scene.take(C, "other");
    scene.world().flush(source);
    scene.wait(40);
    let newcomer = scene.world().add_node();
    scene.move_range(range, newcomer);
    scene.wait(8);
    assert!(scene.take(B, STOCK) < Duration::from_secs(1));
}

#[test]
fn a_pushed_grant_does_not_count_in_a_slot_that_has_moved_out_of_a_pause() {
    let (scene, range, [source, target, _]) = cluster_in_use(0);
    scene.ask(B, STOCK);
    scene.wait(2);
    let restart = scene.snapshot(source);
    scene.wait(6);
    scene.isolate(&[A]);
    restart();
    scene.wait(8);
    scene.move_range(range, target);
    scene.await_grant(B);
    scene.assert_no_overlap(A, B);
}

#[test]
fn a_node_does_not_vouch_for_a_long_lease_whose_key_has_left_it() {
    let (mut scene, range, [source, target, _]) = cluster(0);
    scene.take(C, "other");
    scene.wait(35);
    scene.lease = Duration::from_secs(600);
    scene.take_confirmed(A);
    scene.cut(&[A], &[target]);
    assert!(scene.world().reshard(range, target));
    while scene.world().migrate_keys(range, source, target, 100) {}
    // The migration is interrupted, and is finished 20 s later.
    scene.cut(&[source], &[target]);
    scene.world().stop(target, State::Crashed);
    scene.world().restart_server(target, Restored::Nothing);
    scene.wait(20);
    scene.heal(source);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_hold_does_not_carry_on_by_a_move_while_the_old_primary_could_grant_it_again() {
    let (scene, range, [old, target, _]) = cluster_in_use(1);
    let heir = scene.replica_of(old);
    scene.ask(B, STOCK);
    scene.cut(&[A], &[old]);
    scene.wait_for(scene.valid_for(A) - Duration::from_millis(1300));
    scene.isolate(&[B, old]);
    scene.world().take_over(heir);
    scene.wait_for(Duration::from_millis(200));
    scene.move_range(range, target);
    scene.wait(8);
    scene.assert_no_overlap(A, B);
}

/// A node is replaced between two heartbeats of an idle client, whenever those fall.
#[test]
fn a_pause_comes_along_to_a_new_node_that_no_client_has_seen() {
    let (scene, _, [source, one, other]) = cluster_in_use(0);
    let newcomer = scene.world().add_node();
    scene.wait(5);
    scene.isolate(&[A]);
    scene.world().flush(source);
    // So the other nodes' records do not note the pause.
    scene.world().network.impairments.extend([one, other].map(|it| (C, it, Impairment::Cut)));
    scene.wait(2);
    scene.isolate(&[C]);
    scene.drain(source, newcomer);
    scene.wait(1);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_slot_does_not_move_out_of_a_first_pause() {
    let (scene, range, [source, target, _]) = cluster_in_use(0);
    scene.isolate(&[A]);
    // So a client that has just started is the first to find the node empty.
    scene.world().processes[C].pauses += 1;
    scene.world().flush(source);
    scene.move_range(range, target);
    scene.ask(B, STOCK);
    scene.wait_for(Duration::from_millis(700));
    scene.world().processes[C].pauses -= 1;
    scene.await_grant(B);
    scene.assert_no_overlap(A, B);
}

/// A replica gets the deletions of a migration, and is not told of the migration.
#[test]
fn a_failover_of_a_node_whose_slot_is_half_moved_waits() {
    let (scene, range, [source, target, _]) = cluster_in_use(1);
    let heir = scene.replica_of(source);
    scene.world().start_resharding(range, source, target);
    scene.wait_for(LOOK_EVERY);
    scene.isolate(&[A]);
    scene.world().take_over(heir);
    scene.ask(B, STOCK);
    scene.wait(10);
    scene.move_range(range, target);
    scene.await_grant(B);
    scene.assert_no_overlap(A, B);
}

#[test]
fn a_promoted_replica_that_missed_a_slot_leaving_and_returning_waits() {
    let (scene, range, [home, away, _]) = cluster_in_use(1);
    let heir = scene.replica_of(home);
    scene.world().stop(A, State::Crashed);
    scene.wait(35);
    scene.unlink(home, heir);
    scene.move_range(range, away);
    scene.take(D, STOCK);
    scene.wait(3);
    scene.isolate(&[D]);
    scene.move_range(range, home);
    scene.wait(2);
    scene.world().stop(home, State::Crashed);
    scene.world().take_over(heir);
    scene.assert_is_handed_over(D, B);
}

fn holder_outlasts_a_slow_move(is_to_a_new_node: bool) -> bool {
    let (scene, range, [source, other, _]) = cluster_in_use(0);
    let target = if is_to_a_new_node { scene.world().add_node() } else { other };
    scene.wait(5);
    scene.world().start_resharding(range, source, target);
    scene.wait(35);
    scene.world().finish_resharding(range, source, target);
    scene.wait(5);
    scene.valid_for(A) > Duration::ZERO
}

#[test]
fn a_holder_renews_while_its_slot_moves_to_a_node_that_has_none_yet() {
    assert!(holder_outlasts_a_slow_move(false), "lost in a move to a node with slots");
    assert!(holder_outlasts_a_slow_move(true), "lost in a move to a new node");
}

#[test]
fn a_failover_of_a_node_whose_slot_is_half_moved_to_a_new_node_waits() {
    let (scene, range, [source, ..]) = cluster_in_use(1);
    let (heir, target) = (scene.replica_of(source), scene.world().add_node());
    scene.wait(5);
    scene.isolate(&[A]);
    scene.world().start_resharding(range, source, target);
    scene.wait_for(LOOK_EVERY);
    scene.world().take_over(heir);
    scene.ask(B, STOCK);
    scene.wait(10);
    scene.move_range(range, target);
    scene.await_grant(B);
    scene.assert_no_overlap(A, B);
}
