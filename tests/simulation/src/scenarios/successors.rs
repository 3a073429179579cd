//! A new term waits for the horizon unless its server is known to have every confirmed hold.

use super::*;

#[test]
fn a_promoted_replica_with_no_record_waits() {
    let (scene, [primary, replica]) = Scene::new(Topology::Plain, 1);
    scene.unlink(primary, replica);
    scene.take(C, "other");
    scene.wait(PAST_DOUBT);
    scene.take_confirmed(A);
    scene.isolate(&[A, C]);
    scene.move_address(replica);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_promoted_replica_with_an_old_stamp_waits() {
    let (scene, [primary, replica]) = Scene::new(Topology::Plain, 1);
    scene.take(C, "other");
    scene.unlink(primary, replica);
    scene.wait(PAST_DOUBT);
    scene.take_confirmed(A);
    scene.isolate(&[A, C]);
    scene.move_address(replica);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_deposed_primary_does_not_keep_the_stamp_of_its_replica_fresh() {
    let (scene, [old, first_heir, second_heir]) = Scene::new(Topology::Sentinel, 2);
    let [sentinel, ..] = scene.sentinels();
    scene.take(C, "other");
    scene.isolate(&[C, old, second_heir]);
    scene.world().fail_over_by_sentinel(sentinel);
    scene.take(D, "another");
    scene.wait(PAST_DOUBT);
    scene.take_confirmed(A);

    scene.isolate(&[A, D, first_heir]);
    scene.world().network.impairments.retain(|(from, to, _)| {
        let is_cut_off = |host| [A, C, D, old, first_heir].contains(host);
        is_cut_off(from) || is_cut_off(to)
    });
    scene.world().fail_over_by_sentinel(sentinel);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_promoted_replica_that_is_younger_than_its_stamp_waits() {
    let (scene, [primary, replica]) = Scene::new(Topology::Plain, 1);
    scene.take(C, "other");
    let restart = scene.snapshot(replica);
    scene.take_confirmed(A);
    scene.isolate(&[A, C, primary]);
    restart();
    scene.move_address(replica);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_promoted_replica_that_has_copied_an_old_snapshot_waits() {
    let (scene, [primary, replica]) = Scene::new(Topology::Plain, 1);
    scene.take(C, "other");
    let restart = scene.snapshot(primary);
    scene.take_confirmed(A);
    scene.isolate(&[A, C]);
    restart();
    scene.wait(4);
    assert!(scene.world().servers[&replica].is_synced());
    scene.move_address(replica);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_promoted_replica_of_a_replica_waits() {
    let (scene, [primary, middle, last]) = Scene::new(Topology::Sentinel, 2);
    let sentinels = scene.sentinels();
    // They would have it follow the primary again.
    scene.cut(&sentinels, &[last]);
    scene.world().follow(last, middle);
    scene.wait(5);
    scene.take(C, "other");
    scene.wait(PAST_DOUBT);
    scene.unlink(middle, last);
    scene.take_confirmed(A);

    scene.heal(last);
    scene.isolate(&[A, C, primary, middle]);
    scene.world().fail_over_by_sentinel(sentinels[0]);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_server_that_restarts_with_signs_of_recent_use_waits() {
    let (scene, [server]) = Scene::new(Topology::Plain, 0);
    scene.take(C, "other");
    let restart = scene.snapshot(server);
    scene.take_confirmed(A);
    scene.isolate(&[A, C]);
    restart();
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_failover_during_a_pause_inherits_it() {
    let (scene, [primary, _]) = Scene::new(Topology::Sentinel, 1);
    scene.take(C, "other");
    scene.take_confirmed(A);
    scene.isolate(&[A]);
    scene.world().flush(primary);
    scene.wait(3);
    scene.isolate(&[C, primary]);
    let [sentinel, ..] = scene.sentinels();
    scene.world().fail_over_by_sentinel(sentinel);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_member_whose_term_is_younger_than_those_of_its_quorum_waits() {
    let (scene, [flushed, _, unasked]) = Scene::new(Topology::Quorum, 0);
    scene.cut(&[A], &[unasked]);
    scene.take_confirmed(A);
    scene.isolate(&[A]);
    scene.world().flush(flushed);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_pause_does_not_start_on_the_word_of_a_minority() {
    let (scene, [primary, replica]) = Scene::new(Topology::Sentinel, 1);
    let [hasty, others @ ..] = scene.sentinels();
    scene.take(C, "other");
    scene.isolate(&[B, hasty, replica]);
    scene.world().kill_link(primary, replica);
    scene.world().fail_over_by_sentinel(hasty);
    scene.ask(B, STOCK);
    scene.wait(PAST_DOUBT);
    scene.take_confirmed(A);

    others.into_iter().for_each(|sentinel| scene.heal(sentinel));
    scene.isolate(&[A, C, primary]);
    scene.await_grant(B);
    scene.assert_no_overlap(A, B);
}

#[test]
fn a_primary_that_stepped_down_once_is_waited_for_the_next_time() {
    let (scene, [first, second]) = Scene::new(Topology::Plain, 1);
    scene.take(C, "other");
    scene.wait(3);
    scene.switch_over(first, second);
    scene.wait(PAST_DOUBT);
    // So the last that `C` has seen to step down is the first.
    scene.cut(&[C], &[second]);
    scene.switch_over(second, first);
    scene.wait(PAST_DOUBT);

    // As many replicas follow the new primary as did the old.
    scene.world().add_server(Some(second));
    scene.heal(C);
    scene.isolate(&[A, first]);
    scene.move_address(second);
    scene.world().address.resolved[A] = first;
    scene.ask(B, STOCK);
    scene.wait(7);
    scene.take(A, STOCK);
    scene.cut(&[A], &[first]);
    scene.await_grant(B);
    scene.assert_no_overlap(A, B);
}

#[test]
fn a_failover_keeps_a_first_pause_that_was_lengthened() {
    let (scene, [primary, replica]) = Scene::new(Topology::Sentinel, 1);
    scene.take(C, "other");
    scene.take_confirmed(A);
    scene.isolate(&[A]);
    // So a client that has just started is the first to find the server empty.
    scene.world().processes[C].pauses += 1;
    scene.world().flush(primary);
    scene.ask(B, STOCK);
    scene.wait_for(Duration::from_millis(500));
    assert!(scene.record(replica).contains("first_use"));
    scene.unlink(primary, replica);
    scene.world().processes[C].pauses -= 1;
    scene.wait(2);
    assert!(scene.record(primary).contains("data_loss"), "`C` has come within the first pause");

    scene.isolate(&[primary]);
    let [sentinel, ..] = scene.sentinels();
    scene.world().fail_over_by_sentinel(sentinel);
    scene.await_grant(B);
    scene.assert_no_overlap(A, B);
}

#[test]
fn a_snapshot_from_before_the_first_replica_does_not_make_a_server_lone() {
    let (scene, [primary]) = Scene::new(Topology::Plain, 0);
    scene.take(C, "other");
    let restart = scene.snapshot(primary);
    let replica = scene.world().add_server(Some(primary));
    scene.wait(5);
    scene.unlink(primary, replica);
    restart();
    assert!(scene.take(A, STOCK) > Duration::from_secs(29), "the server does not look unused");
    scene.wait(3);
    scene.isolate(&[A, C, primary]);
    scene.move_address(replica);
    scene.assert_is_handed_over(A, B);
}

/// Sentinel lists a deposed primary as a replica, and may choose it before it has made it one.
#[test]
fn a_deposed_primary_that_the_sentinels_choose_again_waits() {
    let (scene, [first, second]) = Scene::new(Topology::Sentinel, 1);
    let [sentinel, ..] = scene.sentinels();
    scene.take(C, "other");
    scene.wait(2);
    scene.isolate(&[first]);
    scene.world().fail_over_by_sentinel(sentinel);
    scene.wait(PAST_DOUBT);
    scene.take_confirmed(A);

    scene.heal(first);
    scene.isolate(&[A, C, second]);
    scene.wait(6);
    scene.world().fail_over_by_sentinel(sentinel);
    scene.assert_is_handed_over(A, B);
}

/// One Sentinel misses a failover there and back, so it names the first primary throughout. It then
/// hears of the first failover only, from one that has missed the second.
#[test]
fn a_term_does_not_begin_on_the_word_of_a_sentinel_that_has_missed_two_failovers() {
    let (scene, [first, second]) = Scene::new(Topology::Sentinel, 1);
    let [stale, leader, behind] = scene.sentinels();
    scene.take(A, "other");
    scene.cut(&[stale], &[first, second, leader, behind]);
    scene.world().fail_over_by_sentinel(leader);
    scene.wait(PAST_DOUBT);

    scene.cut(&[B, leader, first], &[C, behind, second]);
    scene.world().fail_over_by_sentinel(leader);
    scene.ask(B, STOCK);
    scene.ask(C, STOCK);
    scene.wait(PAST_DOUBT);

    scene
        .world()
        .network
        .impairments
        .retain(|(from, to, _)| ![from, to].iter().all(|it| [stale, behind, second].contains(it)));
    scene.await_grant(C);
    if scene.holds.lock().contains_key(&B) {
        scene.assert_no_overlap(B, C);
    }
}

/// Each has missed the other's failover.
#[test]
fn a_node_that_has_become_a_replica_does_not_vouch_for_a_deposed_primary() {
    let (scene, _, [old, voter, _]) = super::resharding::cluster_in_use(1);
    let [heir, voters_heir] = [old, voter].map(|it| scene.replica_of(it));
    let servers: Vec<_> = scene.world().servers.keys().copied().collect();
    scene.cut(&[old], &servers);
    scene.world().ask_for_votes(voters_heir);
    scene.wait(5);
    scene.isolate(&[A, old, voter]);
    scene.world().ask_for_votes(heir);
    scene.assert_is_handed_over(A, B);
}

/// A host with a primary and another shard's replica is cut off, and the primary is replaced. The replica
/// later reaches all but the successor and takes over its own shard, so the two agree on an old layout.
#[test]
fn a_promoted_replica_that_has_missed_a_failover_does_not_vouch_for_a_deposed_primary() {
    let (scene, primaries) = Scene::new::<3>(Topology::Cluster, 1);
    let range = crate::world::range_of(format!("{PREFIX}lock:{STOCK}").as_bytes());
    let old = scene.world().owner_of(range);
    let other = primaries.into_iter().find(|it| *it != old).expect("there are three");
    let (heir, unaware) = (scene.replica_of(old), scene.replica_of(other));
    scene.take(C, "other");
    scene.isolate(&[B, old, unaware]);
    scene.world().ask_for_votes(heir);
    scene.wait(PAST_DOUBT);
    scene.take_confirmed(A);

    scene.heal(unaware);
    scene.cut(&[unaware], &[heir]);
    scene.wait(5);
    scene.world().ask_for_votes(unaware);
    assert!(scene.world().primaries().contains(&unaware), "it was not elected");
    scene.ask(B, STOCK);
    scene.wait(PAST_DOUBT);
    if scene.holds.lock().contains_key(&B) {
        scene.assert_no_overlap(A, B);
    }
}
