//! Sentinels that all lose their configuration, so that their epochs start over.

use super::*;

/// The first server has a record of epoch 2, and `holder` has a lock there.
fn after_two_failovers(holder: Host) -> (Scene, [Host; 2]) {
    let (scene, servers) = Scene::new(Topology::Sentinel, 1);
    let [sentinel, ..] = scene.sentinels();
    for _ in 0..2 {
        scene.world().fail_over_by_sentinel(sentinel);
        scene.wait(40);
    }
    scene.take(holder, "held");
    scene.wait(PAST_DOUBT);
    (scene, servers)
}

#[test]
fn a_deposed_primary_that_is_chosen_again_waits_though_epochs_have_started_over() {
    let (scene, [first, second]) = after_two_failovers(C);
    scene.world().restart_sentinels_afresh(first);
    let [sentinel, ..] = scene.sentinels();
    scene.wait(14);
    assert!(scene.take(D, "another") < Duration::from_secs(1), "new locks pause");
    scene.wait(PAST_DOUBT);
    assert!(scene.valid_for(C) > Duration::ZERO, "the holder has lost its lock");

    scene.isolate(&[first]);
    scene.world().fail_over_by_sentinel(sentinel);
    scene.wait(PAST_DOUBT);
    scene.take_confirmed(A);

    scene.heal(first);
    scene.isolate(&[A, C, D, second]);
    scene.wait(6);
    scene.world().fail_over_by_sentinel(sentinel);
    scene.assert_is_handed_over(A, B);
}

/// `C` hears the old epoch just before the restart, and `B` the new one just after.
#[test]
fn a_client_that_has_just_heard_the_old_epoch_causes_no_pause() {
    let (scene, [primary, _]) = after_two_failovers(A);
    scene.take(C, "other");
    scene.world().restart_sentinels_afresh(primary);
    scene.wait(1);
    scene.start_idle(B);
    scene.wait(5);
    let pause = scene.take(D, "another");
    assert!(pause < Duration::from_secs(1), "{pause:?}");
}

/// `C` still has the old epoch from the Sentinel that stays away.
#[test]
fn the_old_epoch_of_a_sentinel_that_stays_away_causes_no_pause() {
    let pause_at = |phase: u64| {
        let (scene, [primary, _]) = after_two_failovers(A);
        let [late, ..] = scene.sentinels();
        let (executor, longest) = (scene.executor.clone(), Arc::new(Mutex::new(Duration::ZERO)));
        let noted = longest.clone();
        scene.start(C, move |locks| async move {
            loop {
                let asked = executor.now();
                while locks.mutex("other").lock().await.is_err() {
                    executor.sleep(LOOK_EVERY).await;
                }
                let waited = (executor.now() - asked).max(*noted.lock());
                *noted.lock() = waited;
                executor.sleep(Duration::from_millis(500)).await;
            }
        });
        scene.wait(phase);
        scene.world().restart_sentinels_afresh(primary);
        scene.world().stop(late, State::Crashed);
        scene.wait(1);
        scene.start_idle(B);
        scene.wait(60);
        (*longest.lock(), scene.valid_for(A).is_zero())
    };
    let results = [5, 8, 11, 13].map(pause_at);
    let is_fine = |(pause, is_lost): &(Duration, bool)| pause.as_secs() < 2 && !is_lost;
    assert!(results.iter().all(is_fine), "{results:?}");
}

/// The others still list it under its old id, as they do when their configuration is generated.
#[test]
fn a_holder_outlasts_the_old_epoch_of_a_dead_sentinel_that_is_still_listed() {
    let (scene, [primary, _]) = after_two_failovers(A);
    let [dead, sentinel, _] = scene.sentinels();
    scene.cut(&[A], &[dead]);
    scene.world().restart_sentinels_afresh(primary);
    scene.wait(5);
    scene.world().stop(dead, State::Crashed);
    scene.take(B, "other");
    scene.wait(PAST_DOUBT);
    assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");

    scene.world().fail_over_by_sentinel(sentinel);
    scene.wait(PAST_DOUBT);
    assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock in the failover");
}

/// The old primary runs on and its replica confirms, so only the Sentinels can show the move.
#[test]
fn a_holder_follows_sentinels_that_are_pointed_at_an_empty_server() {
    for (has_failed_over, phase) in [(false, 0), (false, 5), (true, 0), (true, 5)] {
        let (scene, _) = match has_failed_over {
            true => after_two_failovers(C),
            false => Scene::new(Topology::Sentinel, 1),
        };
        scene.take_confirmed(A);
        scene.wait(phase);
        let empty = scene.world().add_server(None);
        scene.world().point_sentinels_at(empty);
        scene.ask(B, STOCK);
        scene.wait(PAST_DOUBT);
        assert!(!scene.holds.lock().contains_key(&B), "two holders: {has_failed_over}, {phase}");
        assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
    }
}

/// The others have been given the present primary meanwhile. Their jump to its epoch looks like a
/// failover there and back, so new locks pause.
#[test]
fn a_holder_outlasts_a_sentinel_that_returns_with_the_old_epoch() {
    let (scene, [primary, _]) = after_two_failovers(A);
    let [away, ..] = scene.sentinels();
    scene.world().stop(away, State::Crashed);
    scene.wait(PAST_DOUBT);
    let kept = scene.world().sentinels.remove(&away).expect("it is a Sentinel");
    scene.world().restart_sentinels_afresh(primary);
    scene.world().sentinels.insert(away, kept);
    scene.wait(PAST_DOUBT);
    scene.world().restart_sentinel(away);
    scene.wait(5);
    let pause = scene.take(B, "other");
    assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
    assert!(pause < Duration::from_secs(30), "{pause:?}");
}
