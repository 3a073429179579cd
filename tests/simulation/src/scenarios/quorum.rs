//! Members of a quorum that are replaced, or come back with stale data.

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
