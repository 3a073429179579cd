//! Contenders that split the vote of a quorum, or cannot ask all its members.

use super::*;

/// The winner of a split vote has two members of three, and then one of those falls silent.
#[test]
fn the_winner_of_a_split_vote_keeps_its_lock_when_a_member_falls_silent() {
    let key = format!("{PREFIX}lock:{STOCK}");
    let mut lost = Vec::new();
    for phase in 0..4 {
        let (scene, members) = Scene::new::<3>(Topology::Quorum, 0);
        let executor = scene.executor.clone();
        scene.start(D, move |locks| async move {
            let guard = locks.mutex(STOCK).lock().await.expect("it is free");
            executor.sleep(Duration::from_millis(2000 + 70 * phase)).await;
            guard.release().await.expect("it is held");
        });
        scene.wait(1);
        [A, B, C].into_iter().cycle().take(12).for_each(|it| scene.ask(it, STOCK));
        scene.wait(6);
        let (winner, hold) = scene.holds.lock().clone().pop_first().expect("one has it");
        let has_it = |member: &Host| {
            matches!(
                scene.world().run_in_engine(*member, &[b"PTTL", key.as_bytes()]),
                Value::Int(0..)
            )
        };
        let silent = members.into_iter().find(has_it).expect("most have it");
        scene.isolate(&[silent]);
        scene.wait(28);
        let holds = scene.holds.lock().clone();
        let is_kept = holds[&winner].start == hold.start && holds[&winner].end > scene.now();
        lost.extend((!is_kept).then_some(phase));
    }
    assert!(lost.is_empty(), "{lost:?}");
}

/// A new client wins before it knows the furthest member's term, and then a nearer one falls silent.
#[test]
fn a_winner_that_could_not_ask_a_member_keeps_its_lock_when_another_falls_silent() {
    let keeps_its_lock = |delay_ms: u64| {
        let (scene, [silent, _, further]) = Scene::new(Topology::Quorum, 0);
        scene.take(D, "other");
        let delay = Impairment::Delay(Duration::from_millis(delay_ms));
        scene.world().network.impairments.push((further, A, delay));
        scene.take(A, STOCK);
        [B, C, B, C].into_iter().for_each(|it| scene.ask(it, STOCK));
        scene.wait(5);
        scene.isolate(&[silent]);
        scene.wait(27);
        scene.valid_for(A) > Duration::ZERO
    };
    let mut lost = vec![5, 200];
    lost.retain(|it| !keeps_its_lock(*it));
    assert!(lost.is_empty(), "{lost:?}");
}

#[test]
fn contenders_go_on_taking_turns_while_a_member_is_silent() {
    let (scene, [silent]) = Scene::new(Topology::Quorum, 0);
    scene.take(A, "other");
    let grants = Arc::new(Mutex::new(Vec::new()));
    for client in [B, C, D].into_iter().cycle().take(16) {
        let (executor, grants) = (scene.executor.clone(), grants.clone());
        scene.start(client, move |locks| async move {
            loop {
                if let Ok(guard) = locks.mutex(STOCK).lock().await {
                    grants.lock().push(executor.now());
                    executor.sleep(Duration::from_millis(300)).await;
                    let _ = guard.release().await;
                }
                executor.sleep(LOOK_EVERY).await;
            }
        });
        scene.wait_for(Duration::from_millis(13));
    }
    scene.wait(2);
    scene.isolate(&[silent]);
    // Split votes wait for the member until its heartbeat is overdue.
    let noticed = scene.now() + Duration::from_secs(2);
    scene.wait(25);
    let mut grants = grants.lock().clone();
    grants.push(scene.now());
    for pair in grants.windows(2) {
        let (pause, most) = (pair[1] - pair[0], if pair[0] < noticed { 2 } else { 1 });
        assert!(pause < Duration::from_secs(most), "{pause:?}, and {} grants", grants.len());
    }
}

/// Three regions have a member and a waiter each. Every waiter wins its own member and finds the other
/// two busy, so none sees a split vote, and all try again together.
#[test]
fn a_free_lock_is_granted_to_one_of_three_waiters_in_three_regions() {
    let is_granted = |each_way_ms: u64| {
        let (scene, members) = Scene::new::<3>(Topology::Quorum, 0);
        let delay = Impairment::Delay(Duration::from_millis(each_way_ms));
        for (client, near) in [A, B, C].into_iter().zip(members) {
            for far in members.into_iter().filter(|it| *it != near) {
                let both_ways = [(client, far, delay), (far, client, delay)];
                scene.world().network.impairments.extend(both_ways);
            }
        }
        let executor = scene.executor.clone();
        scene.start(D, move |locks| async move {
            let guard = locks.mutex(STOCK).lock().await.expect("it is free");
            executor.sleep(Duration::from_secs(3)).await;
            guard.release().await.expect("it is held");
        });
        scene.wait(4);
        for client in [A, B, C] {
            scene.ask(client, STOCK);
            scene.wait_for(Duration::from_millis(130));
        }
        scene.wait(60);
        !scene.holds.lock().is_empty()
    };
    let mut stuck = vec![0, 20, 40];
    stuck.retain(|it| !is_granted(*it));
    assert!(stuck.is_empty(), "{stuck:?}");
}

impl Scene {
    /// `A`, `B` and `C` are each beside one member. The delays are each way: A-B, B-C and A-C.
    fn spread(&self, members: [Host; 3], delays_ms: [u64; 3]) {
        for ((one, other), delay_ms) in [(0, 1), (1, 2), (0, 2)].into_iter().zip(delays_ms) {
            let delay = Impairment::Delay(Duration::from_millis(delay_ms));
            for (client, far) in [(one, members[other]), (other, members[one])] {
                self.world()
                    .network
                    .impairments
                    .extend([(client, far, delay), (far, client, delay)]);
            }
        }
    }

    fn await_any_grant(&self) -> (Host, Range<Time>) {
        for _ in 0..2400 {
            if let Some(first) = self.holds.lock().clone().pop_first() {
                return first;
            }
            self.wait_for(LOOK_EVERY);
        }
        panic!("nobody gets the lock");
    }
}

/// The waiters all ask while `D` has the lock, and `D` releases it as this returns.
fn released_to(waiters: usize, before: impl FnOnce(&Scene, [Host; 3])) -> (Scene, [Host; 3]) {
    let (scene, members) = Scene::new::<3>(Topology::Quorum, 0);
    scene.spread(members, [40, 75, 110]);
    scene.start_idle(D);
    scene.wait(5);
    let executor = scene.executor.clone();
    scene.start(D, move |locks| async move {
        let guard = locks.mutex(STOCK).lock().await.expect("it is free");
        executor.sleep(Duration::from_secs(5)).await;
        guard.release().await.expect("it is held");
    });
    let released = scene.now() + Duration::from_secs(5);
    scene.wait(1);
    for client in [A, B, C].into_iter().cycle().take(waiters) {
        scene.ask(client, STOCK);
        scene.wait_for(Duration::from_millis(13));
    }
    before(&scene, members);
    scene.wait_for(released - scene.now());
    (scene, members)
}

/// The other two members must go to the same waiter.
#[test]
fn a_member_that_restarts_causes_no_pause_among_many_waiters() {
    let pause_among = |waiters: usize| {
        let (scene, _) = released_to(waiters, |scene, [_, member, _]| {
            scene.world().stop(member, State::Crashed);
            scene.world().restart_server(member, Restored::Nothing);
        });
        let released = scene.now();
        scene.await_any_grant();
        scene.now() - released
    };
    let pauses = [3, 30].map(pause_among);
    assert!(pauses.iter().all(|it| *it < Duration::from_secs(1)), "{pauses:?}");
}

/// The winner has two members. If waiters took the third in turn, no install would find it free.
#[test]
fn a_holder_with_many_waiters_keeps_its_lock_when_a_member_falls_silent() {
    for silent in 0..3 {
        let (scene, members) = released_to(30, |_, _| {});
        let (winner, hold) = scene.await_any_grant();
        // Each waiter may have the third member once, for a round trip of up to 220 ms.
        scene.wait(10);
        scene.isolate(&[members[silent]]);
        scene.wait(31);
        let last = scene.holds.lock()[&winner].clone();
        assert!(last.start == hold.start && last.end > scene.now(), "member {silent}");
    }
}
