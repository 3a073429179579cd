//! A pause is no longer than what is known of the old primary requires.

use super::*;

/// What a new client needs to connect and to begin a term.
const START: Duration = Duration::from_millis(500);

#[test]
fn the_address_is_not_waited_for_once_the_old_primary_follows_the_new() {
    let (scene, [old, new]) = Scene::new(Topology::Plain, 1);
    scene.take(C, "other");
    scene.wait(2);
    scene.isolate(&[C]);
    scene.switch_over(old, new);
    assert!(scene.take(B, STOCK) < Duration::from_secs(4) + START);
}

#[test]
fn an_idle_client_begins_the_term_after_a_failover() {
    // The failover falls at several points between two of its heartbeats.
    for seconds in (20..33).step_by(3) {
        let (scene, [old, new]) = Scene::new(Topology::Plain, 1);
        scene.start_idle(A);
        scene.wait(seconds);
        scene.switch_over(old, new);
        scene.wait(PAST_DOUBT);
        assert!(scene.take(B, STOCK) < START, "after {seconds} s");
    }
}

#[test]
fn a_backup_leaves_a_server_lone() {
    let (scene, [server]) = Scene::new(Topology::Plain, 0);
    scene.take_confirmed(A);
    scene.world().back_up(server, Duration::from_secs(3));
    scene.wait(2);
    assert!(scene.valid_for(A) > Duration::from_secs(15));
    scene.wait(3);
    scene.world().stop(server, State::Crashed);
    scene.wait(15);
    scene.world().restart_server(server, Restored::Nothing);
    assert!(scene.take(B, "other") < Duration::from_secs(31) + START);
    assert!(scene.valid_for(A) > Duration::ZERO);
}

#[test]
fn a_promotion_that_the_sentinels_made_long_ago_causes_no_long_pause() {
    let (scene, []) = Scene::new(Topology::Sentinel, 1);
    let [sentinel, ..] = scene.sentinels();
    scene.world().fail_over_by_sentinel(sentinel);
    scene.wait(40);
    assert!(scene.take(A, STOCK) < Duration::from_secs(3) + START);
}

/// How long a lock stays taken after a planned failover, if it was released on the old primary.
fn wait_for_a_released_lock(replicas: usize) -> Duration {
    let (scene, [_, heir]) = Scene::new(Topology::Plain, replicas);
    let guard = Arc::new(Mutex::new(None));
    let taken = guard.clone();
    scene.start(A, move |locks| async move {
        let guard = locks.mutex(STOCK).lock().await;
        *taken.lock() = guard.ok();
    });
    scene.wait(10);
    scene.world().promote(heir);
    scene.wait_for(LOOK_EVERY);
    drop(guard.lock().take().expect("`A` has the lock"));
    scene.wait(2);
    scene.move_address(heir);
    scene.take(B, STOCK)
}

#[test]
fn a_release_is_repeated_though_another_replica_has_confirmed_it() {
    for replicas in [1, 2] {
        let waited = wait_for_a_released_lock(replicas);
        assert!(waited < Duration::from_secs(15), "{waited:?} with {replicas} replicas");
    }
}

#[test]
fn the_release_in_a_commit_is_repeated_after_a_failover() {
    let (scene, [_, heir]) = Scene::new(Topology::Plain, 1);
    let executor = scene.executor.clone();
    scene.start(A, move |locks| async move {
        let guard = locks.mutex(STOCK).lock().await.expect("it is free");
        executor.sleep(Duration::from_secs(5)).await;
        executor.world.lock().promote(heir);
        guard.commit(dlock::Write::command("SET").key("sold").arg(1)).await.expect("it is held");
    });
    scene.wait(10);
    scene.move_address(heir);
    assert!(scene.take(B, STOCK) < Duration::from_secs(15));
}

#[test]
fn the_first_lock_on_a_cluster_waits_for_no_more_than_the_first_pause() {
    let (scene, []) = Scene::new(Topology::Cluster, 1);
    scene.take(A, STOCK);
    assert!(scene.holds.lock()[&A].start - Time(0) < Duration::from_secs(15 + 3) + START);
    scene.wait(3);
    assert!(scene.valid_for(A) > Duration::from_secs(25), "the node is in doubt");
}

#[test]
fn callers_that_wait_for_a_result_are_woken_with_it() {
    let (scene, []) = Scene::new(Topology::Plain, 0);
    scene.take(C, "other");
    let (started, ends) = (scene.now(), Arc::new(Mutex::new(Vec::new())));
    for client in [A, B, D] {
        let (executor, ends) = (scene.executor.clone(), ends.clone());
        scene.start(client, move |locks| async move {
            let hour = Duration::from_secs(3600);
            let work = |_| executor.sleep(Duration::from_millis(300)).map(Ok::<_, dlock::Error>);
            locks.once(STOCK, hour).wait(hour).get_or_run(work).await.expect("it succeeds");
            ends.lock().push(executor.now() - started);
        });
    }
    scene.wait(3);
    let ends = ends.lock();
    assert!(ends.len() == 3 && ends.iter().all(|it| it.as_millis() < 400), "{ends:?}");
}

/// The stamp is the time of the arbiter's last word, which is up to 4 s older than the crash.
#[test]
fn the_pause_is_short_after_as_long_a_failover_as_the_manual_says() {
    let away = 55;
    let mut long = Vec::new();
    for (topology, most) in [(Topology::Plain, 15), (Topology::Sentinel, 5)] {
        for phase in [0, 1450, 2900] {
            let (scene, [primary, heir]) = Scene::new(topology, 1);
            scene.take_confirmed(A);
            scene.world().kill_link(primary, heir);
            scene.wait(PAST_DOUBT);
            scene.wait_for(Duration::from_millis(phase));
            scene.world().stop(primary, State::Crashed);
            scene.wait(away);
            if topology == Topology::Sentinel {
                let [sentinel, ..] = scene.sentinels();
                scene.world().fail_over_by_sentinel(sentinel);
            } else {
                scene.move_address(heir);
            }
            let pause = scene.take(B, "other");
            long.extend((pause > Duration::from_secs(most)).then_some((topology, phase, pause)));
        }
    }
    assert!(long.is_empty(), "{long:?}");
}

/// `C` finds no record, and its new one is held up until the server has none again.
#[test]
fn a_term_that_is_written_late_does_not_open_early() {
    for micros in (3000..6000).step_by(500) {
        let (scene, [server]) = Scene::new(Topology::Plain, 0);
        scene.take(D, "other");
        scene.take_confirmed(A);
        scene.cut(&[A, D], &[server]);
        scene.world().flush(server);
        scene.start_idle(C);
        scene.wait_for(Duration::from_micros(micros));
        scene.cut(&[C], &[server]);
        scene.wait_for(Duration::from_millis(800));
        [A, D].into_iter().for_each(|it| scene.heal(it));
        scene.wait_for(Duration::from_millis(600));

        scene.world().flush(server);
        scene.heal(C);
        scene.isolate(&[A]);
        scene.cut(&[D], &[server]);
        scene.wait_for(Duration::from_millis(450));
        scene.heal(D);
        scene.isolate(&[A]);
        scene.assert_is_handed_over(A, B);
    }
}

/// Each job writes its node's record before the other primaries have answered, and exits once released.
#[test]
fn a_node_is_in_step_though_all_clients_are_brief_and_its_peers_are_further_away() {
    let pause_with = |delay_ms: u64| {
        let (scene, primaries) = Scene::new::<3>(Topology::Cluster, 1);
        let range = crate::world::range_of(format!("{PREFIX}lock:{STOCK}").as_bytes());
        let primary = scene.world().owner_of(range);
        for peer in primaries.into_iter().filter(|it| *it != primary) {
            let delay = Impairment::Delay(Duration::from_millis(delay_ms));
            scene.world().network.impairments.push((peer, A, delay));
        }
        for _ in 0..20 {
            let (done, mut is_done) = futures::channel::oneshot::channel();
            scene.start(A, |locks| async move {
                let guard = locks.mutex(STOCK).lock().await.expect("it is free");
                guard.release().await.expect("it is held");
                let _ = done.send(());
            });
            while is_done.try_recv() == Ok(None) {
                scene.wait_for(Duration::from_millis(1));
            }
            scene.world().stop(A, State::Off);
            scene.wait(5);
            scene.world().start(A);
        }
        let heir = scene.replica_of(primary);
        scene.world().ask_for_votes(heir);
        // Until all nodes have heard, the time is the servers' own.
        scene.wait(1);
        scene.take(B, STOCK)
    };
    let pauses = [0, 1, 2, 3, 5, 8, 20].map(pause_with);
    assert!(pauses.iter().all(|it| *it < Duration::from_secs(5)), "{pauses:?}");
}
