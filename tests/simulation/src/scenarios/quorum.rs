//! Members of a quorum that are replaced, fall silent, or come back with stale data.

use super::*;

impl Scene {
    fn lead_to(&self, member: Host, heir: Host) {
        self.world().address.heirs.extend([A, B, C].map(|client| ((client, member), heir)));
    }
}

#[test]
fn a_deposed_member_of_a_quorum_stops_voting_for_renewals() {
    let (scene, [old, second, _, heir]) = Scene::new(Topology::Quorum, 1);
    scene.take_confirmed(A);
    let loyal = scene.replica_of(second);
    scene.isolate(&[A, old, second, loyal]);
    scene.world().promote(heir);
    scene.lead_to(old, heir);
    scene.assert_is_handed_over(A, B);
}

/// The address leads `A` to the new server 10 s after `C` has begun a term there.
#[test]
fn a_replaced_member_that_still_runs_stops_voting() {
    for phase in [0, 3, 6, 9] {
        let (scene, [old, second, third]) = Scene::new(Topology::Quorum, 0);
        scene.take_confirmed(A);
        scene.wait(phase);
        scene.cut(&[A], &[third]);
        let new = scene.world().add_server(None);
        scene.world().address.heirs.insert((C, old), new);
        scene.start_idle(C);
        scene.wait(10);
        scene.lead_to(old, new);
        scene.wait(12);
        scene.world().run_in_engine(third, &[b"DEL", format!("{PREFIX}lock:{STOCK}").as_bytes()]);
        scene.cut(&[B], &[second]);
        scene.ask(B, STOCK);
        scene.wait(PAST_DOUBT);
        assert!(!scene.holds.lock().contains_key(&B), "two holders");
        assert!(scene.valid_for(A) > Duration::from_secs(15));
    }
}

/// The members restart `gap` seconds apart, from snapshots that show the holder before `A`.
fn keeps_its_lock_through_stale_restarts(lease: u64, restarts: usize, gap: u64) -> bool {
    let (mut scene, members) = Scene::new::<3>(Topology::Quorum, 0);
    scene.lease = Duration::from_secs(lease);
    scene.take(D, "other");
    let executor = scene.executor.clone();
    scene.start(C, move |locks| async move {
        let guard = locks.mutex(STOCK).lock().await.expect("it is free");
        executor.sleep(Duration::from_millis(200)).await;
        guard.release().await.expect("it is held");
    });
    scene.wait_for(Duration::from_millis(150));
    let snapshots = members.map(|member| scene.snapshot(member));
    scene.take_confirmed(A);
    for restart in snapshots.into_iter().take(restarts) {
        restart();
        scene.wait(gap);
    }
    scene.wait(60);
    scene.valid_for(A) > Duration::ZERO
}

#[test]
fn a_holder_displaces_an_earlier_one_that_members_have_restored() {
    let mut lost = vec![(30, 3, 0), (600, 2, PAST_DOUBT)];
    lost.retain(|&(lease, count, gap)| !keeps_its_lock_through_stale_restarts(lease, count, gap));
    assert!(lost.is_empty(), "{lost:?}");
}

/// All members restart from snapshots that show the holder before `A`. A mutex survives that.
#[test]
fn a_plain_locks_holder_displaces_an_earlier_one_that_members_have_restored() {
    let keeps_its_lock = |topology: Topology, is_plain: bool| {
        let (scene, []) = Scene::new(topology, 0);
        let stock = move |locks: Client| match is_plain {
            true => locks.plain_lock(STOCK),
            false => locks.mutex(STOCK),
        };
        scene.take(D, "other");
        let (executor, guard) = (scene.executor.clone(), Arc::new(Mutex::new(None)));
        scene.start(C, move |locks| async move {
            let guard = stock(locks).lock().await.expect("it is free");
            executor.sleep(Duration::from_millis(200)).await;
            guard.release().await.expect("it is held");
        });
        scene.wait_for(Duration::from_millis(150));
        let servers = scene.world().primaries();
        let snapshots: Vec<_> = servers.into_iter().map(|it| scene.snapshot(it)).collect();
        let taken = guard.clone();
        scene.start(A, move |locks| async move {
            let guard = stock(locks).lock().await.expect("it is released");
            *taken.lock() = Some(guard);
        });
        scene.wait(3);
        snapshots.into_iter().for_each(|restart| restart());
        scene.wait(60);
        let guard = guard.lock().take();
        guard.expect("it was granted").is_held()
    };
    let mut lost =
        vec![(Topology::Plain, true), (Topology::Quorum, false), (Topology::Quorum, true)];
    lost.retain(|&(topology, is_plain)| !keeps_its_lock(topology, is_plain));
    assert!(lost.is_empty(), "{lost:?}");
}

/// After a backup, a member restarts from its snapshot looking promoted.
#[test]
fn members_that_were_backed_up_and_restart_65_s_apart_cause_no_pause() {
    let (scene, members @ [first, second, _]) = Scene::new(Topology::Quorum, 0);
    scene.take(C, "other");
    members.into_iter().for_each(|it| scene.world().back_up(it, Duration::from_secs(3)));
    scene.wait(PAST_DOUBT);
    for (member, then) in [(first, 65), (second, 0)] {
        scene.world().stop(member, State::Crashed);
        scene.world().restart_server(member, Restored::Everything);
        scene.wait(then);
    }
    let pause = scene.take(A, STOCK);
    assert!(pause < Duration::from_secs(1), "{pause:?}");
}

/// The member is down at the release, and comes back with the hold.
#[test]
fn a_release_reaches_a_member_that_was_away_for_a_while() {
    let (mut scene, [away, second, _]) = Scene::new(Topology::Quorum, 0);
    scene.lease = Duration::from_secs(120);
    let executor = scene.executor.clone();
    scene.start(A, move |locks| async move {
        let guard = locks.mutex(STOCK).lock().await.expect("it is free");
        executor.sleep(Duration::from_secs(10)).await;
        guard.release().await.expect("it is held");
    });
    scene.wait(6);
    scene.world().stop(away, State::Crashed);
    scene.wait(20);
    scene.world().restart_server(away, Restored::Everything);
    scene.wait(45);
    scene.isolate(&[second]);
    let pause = scene.take(B, STOCK);
    assert!(pause < Duration::from_secs(1), "{pause:?}");
}

/// Its first attempt comes before any member's first heartbeat.
#[test]
fn a_new_client_does_not_wait_for_a_silent_member() {
    let (scene, [silent]) = Scene::new(Topology::Quorum, 0);
    scene.take(A, "other");
    scene.isolate(&[silent]);
    let pause = scene.take(B, STOCK);
    assert!(pause < Duration::from_millis(500), "{pause:?}");
}

/// The client attempts as soon as it knows one member's term, and the other's is a moment behind.
#[test]
fn a_member_that_is_not_ready_yet_does_not_leave_the_vote_to_a_silent_one() {
    let pause_with = |delay_ms: u64| {
        let (scene, [silent, further]) = Scene::new(Topology::Quorum, 0);
        scene.take(A, "other");
        scene.isolate(&[silent]);
        let delay = Impairment::Delay(Duration::from_millis(delay_ms));
        scene.world().network.impairments.push((further, B, delay));
        scene.take(B, STOCK)
    };
    let pauses = [1, 5, 20, 80].map(pause_with);
    assert!(pauses.iter().all(|it| *it < Duration::from_millis(1500)), "{pauses:?}");
}

/// While `A` is suspended, a lone member gains a replica, which takes over. `A` then renews on its old
/// connection, before a heartbeat has shown that the member had a replica.
#[test]
fn a_member_that_was_lone_at_the_last_heartbeat_does_not_vote_long_after_it() {
    for asleep in 24..28 {
        let (scene, [old, _, third]) = Scene::new(Topology::Quorum, 0);
        scene.take_confirmed(A);
        while scene.valid_for(A) < Duration::from_millis(29_500) {
            scene.wait_for(LOOK_EVERY);
        }
        scene.world().processes[A].pauses += 1;
        let heir = scene.world().add_server(Some(old));
        scene.wait(2);
        scene.cut(&[A], &[heir, third]);
        scene.world().promote(heir);
        scene.lead_to(old, heir);
        scene.ask(B, STOCK);
        scene.wait(asleep - 2);
        scene.world().processes[A].pauses -= 1;
        scene.await_grant(B);
        scene.assert_no_overlap(A, B);
    }
}

/// `A` wins on its watchdog's connections, and extends the hold on its own. That overtakes the install
/// on a slow member, which is then one of the two that have the extension.
#[test]
fn a_late_install_does_not_undo_an_extension() {
    let (scene, [_, second, slow]) = Scene::new(Topology::Quorum, 0);
    scene.take(C, "other");
    scene.start(D, |locks| async move {
        let guard = locks.mutex(STOCK).lock().fixed_lease(Duration::from_millis(2500)).await;
        std::mem::forget(guard.expect("it is free"));
    });
    scene.wait(1);
    scene.isolate(&[D]);
    let (executor, holds) = (scene.executor.clone(), scene.holds.clone());
    scene.start(A, move |locks| async move {
        let guard = locks.mutex(STOCK).lock().fixed_lease(Duration::from_secs(5)).await;
        let (guard, since) = (guard.expect("it runs out"), executor.now());
        executor.world.lock().network.impairments = Default::default();
        executor.world.lock().network.impairments.push((A, second, Impairment::Cut));
        guard.extend(Duration::from_secs(60)).await.expect("most members answer");
        while guard.is_held() {
            holds.lock().insert(A, since..executor.now() + guard.valid_for());
            executor.sleep(LOOK_EVERY).await;
        }
    });
    scene.wait_for(Duration::from_millis(1300));
    let delay = Impairment::Delay(Duration::from_millis(500));
    scene.world().network.impairments.push((A, slow, delay));
    scene.await_grant(A);
    scene.wait(1);
    scene.isolate(&[A]);
    scene.assert_is_handed_over(A, B);
}

/// `A` is back in reach with 1.5 s left. A renewal is answered before its member's heartbeat, and so
/// is no vote yet.
#[test]
fn a_holder_that_is_back_in_reach_does_not_leave_its_renewal_to_a_silent_member() {
    let keeps_its_lock = |phase: u64| {
        let (scene, [silent]) = Scene::new(Topology::Quorum, 0);
        scene.take_confirmed(A);
        scene.world().stop(silent, State::Off);
        scene.wait_for(Duration::from_millis(10_000 + 1370 * phase));
        scene.isolate(&[A]);
        scene.wait_for(scene.valid_for(A) - Duration::from_millis(1500));
        scene.heal(A);
        scene.wait(8);
        scene.valid_for(A) > Duration::ZERO
    };
    let lost: Vec<_> = (0..10).filter(|it| !keeps_its_lock(*it)).collect();
    assert!(lost.is_empty(), "{lost:?}");
}

/// Every request is answered within its timeout, but a heartbeat is then nearly 4 s old before the next is.
#[test]
fn a_holder_keeps_its_lock_while_all_members_answer_slowly() {
    let keeps_its_lock = |delay_ms: u64| {
        let (scene, members) = Scene::new::<3>(Topology::Quorum, 0);
        scene.take_confirmed(A);
        let delay = Impairment::Delay(Duration::from_millis(delay_ms));
        scene.world().network.impairments.extend(members.map(|member| (member, A, delay)));
        scene.wait(600);
        scene.valid_for(A) > Duration::ZERO
    };
    let mut lost = vec![1880, 1920, 1970, 1990, 1993, 1996];
    lost.retain(|it| !keeps_its_lock(*it));
    assert!(lost.is_empty(), "{lost:?}");
}

/// The lock is deleted on two members, and one of them answers `A` after the others have.
#[test]
fn a_deletion_is_noticed_though_one_member_that_shows_it_is_far_away() {
    let is_noticed = |delay_ms: u64, next_keeps_it: bool| {
        let (scene, [_, near, far]) = Scene::new(Topology::Quorum, 0);
        let delay = Impairment::Delay(Duration::from_millis(delay_ms));
        scene.world().network.impairments.push((far, A, delay));
        let guards = Arc::new(Mutex::new(Vec::new()));
        let taken = guards.clone();
        scene.start(A, move |locks| async move {
            let guard = locks.mutex(STOCK).lock().await.expect("it is free");
            taken.lock().push(guard);
        });
        scene.wait(20);
        while guards.lock()[0].valid_for() < Duration::from_secs(29) {
            scene.wait_for(LOOK_EVERY);
        }
        let key = format!("{PREFIX}lock:{STOCK}");
        for member in [near, far] {
            scene.world().run_in_engine(member, &[b"DEL", key.as_bytes()]);
        }
        let taken = guards.clone();
        scene.start(B, move |locks| async move {
            let guard = locks.mutex(STOCK).lock().await.expect("most members are free");
            taken.lock().push(guard);
        });
        scene.wait(2);
        let next = guards.lock().remove(1);
        let _kept = next_keeps_it.then_some(next);
        scene.wait(12);
        !guards.lock()[0].is_held()
    };
    let mut missed = vec![(1, true), (1, false), (80, true), (80, false)];
    missed.retain(|&(delay_ms, next_keeps_it)| !is_noticed(delay_ms, next_keeps_it));
    assert!(missed.is_empty(), "{missed:?}");
}

/// The members restart one by one, and get the hold back. Then its holder dies.
#[test]
fn a_fixed_lease_does_not_start_again_on_members_that_get_it_back() {
    let (scene, [first, second, _]) = Scene::new(Topology::Quorum, 0);
    scene.take(C, "other");
    let (lease, started) = (Duration::from_secs(300), scene.now());
    scene.start(A, move |locks| async move {
        let _guard = locks.mutex(STOCK).lock().fixed_lease(lease).await.expect("it is free");
        std::future::pending::<()>().await;
    });
    for member in [first, second] {
        scene.wait(100);
        scene.world().stop(member, State::Crashed);
        scene.world().restart_server(member, Restored::Nothing);
    }
    scene.wait(PAST_DOUBT);
    scene.world().stop(A, State::Crashed);
    scene.wait(15);
    scene.take(B, STOCK);
    let took = scene.now() - started;
    assert!(lease <= took && took < lease + Duration::from_secs(3), "{took:?}");
}

/// `B` cannot reach one member, and `A` another. If `A` listens for forced unlocks on either, only its
/// renewal meets the revoked entry.
#[test]
fn a_renewal_does_not_undo_a_forced_unlock_that_its_holder_has_not_heard_of() {
    let is_unlocked = |order: usize, is_plain: bool| {
        let (scene, mut members) = Scene::new::<3>(Topology::Quorum, 0);
        members.rotate_left(order);
        let [unrevoked, away, _] = members;
        let stock = move |locks: Client| match is_plain {
            true => locks.plain_lock(STOCK),
            false => locks.mutex(STOCK),
        };
        let guard = Arc::new(Mutex::new(None));
        let taken = guard.clone();
        scene.start(A, move |locks| async move {
            let guard = stock(locks).lock().await.expect("it is free");
            *taken.lock() = Some(guard);
        });
        scene.wait(7);
        scene.cut(&[A], &[away]);
        scene.cut(&[B], &[unrevoked]);
        scene.start(B, move |locks| async move {
            let _ = stock(locks).force_unlock().await;
        });
        scene.wait(35);
        let guard = guard.lock().take();
        !guard.expect("it was granted").is_held()
    };
    let cases = (0..3).flat_map(|order| [(order, false), (order, true)]);
    let kept: Vec<_> = cases.filter(|&(order, is_plain)| !is_unlocked(order, is_plain)).collect();
    assert!(kept.is_empty(), "{kept:?}");
}

/// The hold has run out on a member, which is back in reach with 1.5 s left. The install is answered
/// before that member's heartbeat.
#[test]
fn an_install_that_is_no_vote_yet_does_not_leave_the_renewal_to_a_silent_member() {
    let keeps_its_lock = |phase: u64| {
        let (scene, [silent, away, _]) = Scene::new(Topology::Quorum, 0);
        scene.take_confirmed(A);
        scene.cut(&[A], &[away]);
        scene.wait_for(Duration::from_millis(80_000 + 1370 * phase));
        scene.world().stop(silent, State::Off);
        scene.wait(1);
        scene.wait_for(scene.valid_for(A) - Duration::from_millis(1500 + 150 * phase));
        scene.heal(A);
        scene.wait(8);
        scene.valid_for(A) > Duration::ZERO
    };
    let lost: Vec<_> = (0..8).filter(|it| !keeps_its_lock(*it)).collect();
    assert!(lost.is_empty(), "{lost:?}");
}

/// One member lacks the hold, and another stalls. The first gets it back just in time. It then runs out
/// on the second, which says so to that same renewal.
#[test]
fn a_hold_that_runs_out_on_a_stalled_member_after_its_renewal_is_not_lost() {
    let keeps_its_lock = |phase: u64| {
        let (scene, [stalled, away, _]) = Scene::new(Topology::Quorum, 0);
        scene.take_confirmed(A);
        scene.cut(&[A], &[away]);
        scene.wait_for(Duration::from_millis(40_000 + 1370 * phase));
        scene.world().processes[stalled].pauses += 1;
        scene.wait(1);
        scene.wait_for(scene.valid_for(A) - Duration::from_millis(700 + 150 * phase));
        scene.heal(A);
        scene.wait_for(scene.valid_for(A) + Duration::from_millis(400));
        assert!(scene.valid_for(A) > Duration::ZERO, "it is renewed in time");
        scene.world().processes[stalled].pauses -= 1;
        scene.wait(35);
        scene.valid_for(A) > Duration::ZERO
    };
    let lost: Vec<_> = (0..6).filter(|it| !keeps_its_lock(*it)).collect();
    assert!(lost.is_empty(), "{lost:?}");
}
