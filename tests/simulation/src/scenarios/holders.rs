//! A holder stops trusting its hold before any other server could grant the lock.

use super::*;

#[test]
fn a_long_lease_is_trusted_only_up_to_the_horizon() {
    for replicas in [0, 1] {
        let (mut scene, [primary]) = Scene::new(Topology::Plain, replicas);
        scene.lease = Duration::from_secs(600);
        scene.take(C, "other");
        scene.take_confirmed(A);
        scene.isolate(&[A]);
        scene.world().flush(primary);
        scene.assert_is_handed_over(A, B);
    }
}

/// This is why holders on a plain URL cannot outlast a failover that takes most of their lease.
#[test]
fn a_hold_does_not_carry_on_while_the_old_primary_could_grant_it_again() {
    let (scene, [old, new]) = Scene::new(Topology::Plain, 1);
    scene.take_confirmed(A);
    scene.isolate(&[B, old]);
    scene.ask(B, STOCK);
    scene.wait(22);
    scene.move_address(new);
    scene.world().address.resolved[B] = old;
    scene.wait(9);
    scene.assert_no_overlap(A, B);
}

#[test]
fn replicas_that_confirm_do_not_make_up_for_an_arbiter_that_is_silent() {
    let (scene, [old, stale, loyal]) = Scene::new(Topology::Plain, 2);
    scene.take(C, "other");
    scene.unlink(old, stale);
    scene.wait(PAST_DOUBT);
    scene.take_confirmed(A);
    scene.isolate(&[A, C, old, loyal]);
    scene.world().promote(stale);
    scene.world().address = MovingAddress::to(stale);
    scene.assert_is_handed_over(A, B);
}

#[test]
fn a_holder_outlasts_sentinels_that_go_one_by_one() {
    let (scene, []) = Scene::new(Topology::Sentinel, 1);
    scene.take_confirmed(A);
    for sentinel in scene.sentinels() {
        scene.world().stop(sentinel, State::Crashed);
        scene.wait(PAST_DOUBT);
        assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
    }
}

#[test]
fn a_thousand_holds_outlast_a_failover_of_20_s() {
    for phase in [0, 3, 6] {
        let (scene, [primary, _]) = Scene::new(Topology::Sentinel, 1);
        let guards = Arc::new(Mutex::new(Vec::new()));
        let taken = guards.clone();
        scene.start(A, move |locks| async move {
            let all = (0..1000).map(|it| locks.mutex(format!("lock {it}")).lock());
            *taken.lock() = futures::future::try_join_all(all).await.expect("they are free");
        });
        scene.wait(8 + phase);
        scene.world().stop(primary, State::Crashed);
        scene.wait(20);
        let [sentinel, ..] = scene.sentinels();
        scene.world().fail_over_by_sentinel(sentinel);
        scene.wait(10);
        assert_eq!(guards.lock().iter().filter(|it| it.is_held()).count(), 1000);
    }
}

#[test]
fn a_revived_ticket_does_not_take_a_semaphore_over_its_limit() {
    let (scene, [server]) = Scene::new(Topology::Plain, 0);
    let (ticket, guards) = (Arc::new(Mutex::new(String::new())), Arc::new(Mutex::new(Vec::new())));
    let made = ticket.clone();
    scene.start(A, move |locks| async move {
        let seat = locks.semaphore(STOCK, 1).acquire().await.expect("it is free");
        *made.lock() = seat.detach_for(Duration::from_secs(600)).await.expect("it is held");
    });
    scene.wait(5);
    let restart = scene.snapshot(server);
    let resume = |client| {
        let (ticket, guards) = (ticket.lock().clone(), guards.clone());
        scene.start(client, move |locks| async move {
            let guard = locks.resume(ticket).await;
            guards.lock().extend(guard.ok());
        });
        scene.wait(2);
    };
    resume(B);
    restart();
    scene.wait(35);
    resume(C);
    assert_eq!(guards.lock().iter().filter(|it| it.is_held()).count(), 1);
}

#[test]
fn a_holder_finds_out_that_the_address_leads_to_a_new_server() {
    let (scene, [_]) = Scene::new(Topology::Plain, 0);
    scene.take_confirmed(A);
    let new = scene.world().add_server(None);
    scene.world().address = MovingAddress::to(new);
    scene.wait(13);
    scene.ask(B, STOCK);
    scene.wait(PAST_DOUBT);
    assert!(!scene.holds.lock().contains_key(&B), "two holders");
}

#[test]
fn shared_holders_claim_back_beside_stale_ones() {
    for (topology, replicas) in
        [(Topology::Plain, 0), (Topology::Plain, 1), (Topology::Sentinel, 1)]
    {
        for late in [A, B] {
            let (mut scene, [server]) = Scene::new(topology, replicas);
            scene.lease = Duration::from_secs(600);
            let guards = Arc::new(Mutex::new(Vec::new()));
            let (taken, executor) = (guards.clone(), scene.executor.clone());
            scene.start(A, move |locks| async move {
                let writing = locks.rwlock("prices").write().await.unwrap();
                let mut seats = locks.semaphore("seats", 3).acquire_many(3).await.unwrap();
                executor.sleep(Duration::from_secs(5)).await;
                seats.give_back(2).await.unwrap();
                let reading = writing.downgrade().await.unwrap();
                taken.lock().extend([reading, seats]);
            });
            scene.wait(4);
            let taken = guards.clone();
            scene.start(B, move |locks| async move {
                let (a, b) = futures::join!(
                    locks.rwlock("prices").read(),
                    locks.semaphore("seats", 3).acquire_many(2)
                );
                taken.lock().extend([a.unwrap(), b.unwrap()]);
            });
            scene.wait(1);
            let restart = scene.snapshot(server);
            scene.wait(10);
            for client in [C, D] {
                let taken = guards.clone();
                scene.start(client, move |locks| async move {
                    let guard = if client == C {
                        locks.rwlock("prices").write().await
                    } else {
                        locks.semaphore("seats", 3).acquire().await
                    };
                    taken.lock().extend(guard.ok());
                });
            }
            scene.wait(1);
            scene.isolate(&[late]);
            restart();
            scene.wait(3);
            scene.heal(late);
            scene.wait(PAST_DOUBT);
            assert_eq!(
                guards.lock().iter().map(|it| it.is_held()).collect::<Vec<_>>(),
                [true; 4],
                "{topology:?} {replicas} {late}"
            );
        }
    }
}

/// `A` calls `renew` as a new term begins, and its executor is then busy for a moment. So it reads that
/// the hold is gone only after the watchdog has claimed that back.
#[test]
fn a_renewal_that_a_claim_has_overtaken_does_not_end_the_hold() {
    let mut lost = Vec::new();
    for micros in (0..2000).step_by(250) {
        let (scene, [server]) = Scene::new(Topology::Plain, 0);
        let (go, is_time) = futures::channel::oneshot::channel();
        let (executor, is_held) = (scene.executor.clone(), Arc::new(Mutex::new(None)));
        let outcome = is_held.clone();
        scene.start(A, move |locks| async move {
            let guard = locks.mutex(STOCK).lock().await.expect("it is free");
            is_time.await.expect("the scene goes on");
            let _ = guard.renew().await;
            executor.sleep(Duration::from_secs(1)).await;
            *outcome.lock() = Some(guard.is_held());
        });
        scene.wait(6);
        scene.world().flush(server);
        while scene.record(server).is_empty() {
            scene.wait_for(Duration::from_micros(100));
        }
        scene.wait_for(Duration::from_micros(micros));
        go.send(()).expect("`A` waits");
        scene.wait_for(Duration::from_micros(100));
        scene.world().processes[A].blocks += 1;
        scene.wait_for(Duration::from_millis(20));
        scene.world().processes[A].blocks -= 1;
        scene.wait(3);
        lost.extend((*is_held.lock() != Some(true)).then_some(micros));
    }
    assert!(lost.is_empty(), "{lost:?}");
}

/// `A` leaves a `renew` unpolled while its hold moves to a new term. There the lock is deleted, and `B`
/// gets it. A claim would take the semaphore over its limit.
#[test]
fn a_late_answer_from_an_earlier_term_does_not_hide_a_loss() {
    let (scene, [server]) = Scene::new(Topology::Plain, 0);
    let (go, is_time) = futures::channel::oneshot::channel();
    let guards = Arc::new(Mutex::new(Vec::<dlock::Guard>::new()));
    let are_held = || guards.lock().iter().map(|it| it.is_held()).collect::<Vec<_>>();
    let taken = guards.clone();
    scene.start(A, move |locks| async move {
        let seat = locks.semaphore(STOCK, 1).acquire().await.expect("it is free");
        let held = seat.held();
        taken.lock().push(seat);
        let mut renewal = std::pin::pin!(held.renew());
        assert!(renewal.as_mut().now_or_never().is_none());
        is_time.await.expect("the scene goes on");
        let _ = renewal.await;
    });
    scene.wait(6);
    scene.world().flush(server);
    scene.wait(45);
    let key = format!("{PREFIX}lock:{STOCK}");
    scene.world().run_in_engine(server, &[b"DEL", key.as_bytes()]);
    let taken = guards.clone();
    scene.start(B, move |locks| async move {
        let seat = locks.semaphore(STOCK, 1).acquire().await.expect("it is free");
        taken.lock().push(seat);
    });
    scene.wait_for(Duration::from_millis(200));
    assert_eq!(are_held(), [true, true], "`A` has renewed since");
    go.send(()).expect("`A` waits");
    scene.wait(PAST_DOUBT);
    assert_eq!(are_held(), [false, true]);
}
