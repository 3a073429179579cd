//! A hold is detached as its term changes.

use futures::channel::oneshot;

use super::*;

impl Scene {
    /// Gives a new client [`STOCK`]. The result detaches that, and returns the ticket a little later.
    fn take_to_detach(&self, client: Host, reads: bool) -> impl FnOnce() -> dlock::Result<String> {
        let ((go, is_time), (done, mut ticket)) = (oneshot::channel(), oneshot::channel());
        self.start(client, move |locks| async move {
            let guard = match reads {
                true => locks.rwlock(STOCK).read().await,
                false => locks.mutex(STOCK).lock().await,
            };
            let guard = guard.expect("it is free");
            is_time.await.expect("the scene goes on");
            assert!(guard.is_held());
            let _ = done.send(guard.detach_for(Duration::from_secs(600)).await);
        });
        self.wait(7);
        move || {
            go.send(()).expect("it waits");
            self.wait(5);
            ticket.try_recv().ok().flatten().expect("it has had an answer")
        }
    }
}

#[test]
fn a_short_lease_lasts_while_its_detach_is_held_back() {
    for lease in [1, 2] {
        let (mut scene, [server]) = Scene::new(Topology::Plain, 0);
        scene.lease = Duration::from_secs(lease);
        let detach = scene.take_to_detach(A, false);
        scene.world().flush(server);
        while scene.record(server).is_empty() {
            scene.wait_for(LOOK_EVERY);
        }
        scene.wait_for(LOOK_EVERY);
        detach().expect("the hold was claimed back");
    }
}

/// The hold runs out on the old primary, which grants the lock to `B`. Whoever resumed a ticket from the
/// new one would follow `B` with a lower token.
#[test]
fn a_hold_is_not_detached_while_the_old_primary_could_grant_it_again() {
    let (scene, [old, new]) = Scene::new(Topology::Plain, 1);
    let detach = scene.take_to_detach(A, false);
    scene.isolate(&[B, old]);
    scene.ask(B, STOCK);
    scene.wait(22);
    scene.move_address(new);
    scene.world().address.resolved[B] = old;
    scene.wait(3);
    let ticket = detach();
    scene.wait(1);
    scene.world().address.resolved[B] = new;
    assert!(scene.holds.lock().contains_key(&B), "the old primary has not granted");
    assert!(ticket.is_err(), "`B` has had the lock while a ticket stood for it");
}

/// A reader's ticket gets an entry of its own.
#[test]
fn a_reader_is_detached_only_if_its_hold_carries_on() {
    for (failover, carries_on) in [(5, true), (22, false)] {
        let (scene, [old, new]) = Scene::new(Topology::Plain, 1);
        let detach = scene.take_to_detach(A, true);
        scene.isolate(&[old]);
        scene.wait(failover);
        scene.move_address(new);
        scene.wait(3);
        assert_eq!(detach().is_ok(), carries_on, "{failover}");
    }
}

/// The network repeats some requests, so a copy of `A`'s claim may follow its record.
#[test]
fn a_run_that_ends_just_after_its_claim_is_recorded_for_good() {
    let hour = Duration::from_secs(3600);
    for phase in 0..100 {
        let (scene, [server]) = Scene::new(Topology::Plain, 0);
        let ((go, is_time), (done, mut is_remembered)) = (oneshot::channel(), oneshot::channel());
        let executor = scene.executor.clone();
        scene.start(A, move |locks| async move {
            let once = locks.once(STOCK, hour).lease(Duration::from_secs(1));
            let Ok(dlock::OnceStart::Yours(run)) = once.start().await else { panic!("it is due") };
            is_time.await.expect("the scene goes on");
            run.finish().await.expect("the hold was claimed back");
            executor.sleep(Duration::from_secs(35)).await;
            let _ = done.send(matches!(once.start().await, Ok(dlock::OnceStart::DoneBefore)));
        });
        scene.wait_for(Duration::from_millis(5000 + 47 * phase));
        scene.world().network.impairments.push((A, server, Impairment::Repeats));
        scene.world().flush(server);
        while scene.record(server).is_empty() {
            scene.wait_for(LOOK_EVERY);
        }
        scene.wait_for(LOOK_EVERY);
        go.send(()).expect("it waits");
        scene.wait(40);
        assert_eq!(is_remembered.try_recv(), Ok(Some(true)), "{phase}");
    }
}

/// With its weight for a limit, the second claim would look like an overdraft.
#[test]
fn a_resumed_permit_that_was_claimed_back_makes_a_good_ticket() {
    let (scene, [server]) = Scene::new(Topology::Plain, 0);
    let (executor, (done, mut resumed)) = (scene.executor.clone(), oneshot::channel());
    scene.start(A, move |locks| async move {
        let mut seats = Vec::new();
        for _ in 0..2 {
            let seat = locks.semaphore(STOCK, 50).acquire().await.expect("there is room");
            let ticket = seat.detach().await.expect("it is held");
            seats.push(locks.resume(ticket).await.expect("the ticket is good"));
        }
        executor.sleep(Duration::from_secs(50)).await;
        let ticket = seats.remove(0).detach().await.expect("it was claimed back");
        let _ = done.send(locks.resume(ticket).await.map(drop));
    });
    scene.wait(10);
    scene.world().flush(server);
    scene.wait(50);
    assert_eq!(resumed.try_recv(), Ok(Some(Ok(()))));
}
