//! Locks that are asked for while their slot moves, with no fault.

use super::resharding::cluster;
use super::*;

const BRIEFLY: Duration = Duration::from_millis(200);

impl Scene {
    /// Has `B` take and release [`STOCK`] over and over, and returns its errors.
    fn keep_taking(&self, is_semaphore: bool) -> Arc<Mutex<Vec<dlock::Error>>> {
        let errors = Arc::new(Mutex::new(Vec::new()));
        let (executor, noted) = (self.executor.clone(), errors.clone());
        self.start(B, move |locks| async move {
            loop {
                let error = match is_semaphore {
                    true => locks.semaphore(STOCK, 2).acquire().await.err(),
                    false => locks.mutex(STOCK).lock().await.err(),
                };
                noted.lock().extend(error);
                executor.sleep(LOOK_EVERY).await;
            }
        });
        errors
    }

    fn move_slowly(&self, range: usize, target: Host, takes: Duration) {
        let source = self.world().owner_of(range);
        self.world().start_resharding(range, source, target);
        self.wait_for(takes);
        self.world().finish_resharding(range, source, target);
    }
}

#[test]
fn a_lock_is_waited_for_while_its_slot_moves() {
    for is_semaphore in [false, true] {
        let (scene, range, [_, target, _]) = cluster(0);
        let errors = scene.keep_taking(is_semaphore);
        scene.wait(8);
        scene.move_slowly(range, target, BRIEFLY);
        scene.wait(5);
        let errors = errors.lock();
        assert!(errors.is_empty(), "{errors:?}");
    }
}

#[test]
fn a_lock_is_waited_for_just_after_its_slot_has_moved() {
    for phase in 0..4 {
        let (scene, range, [_, target, _]) = cluster(0);
        let errors = scene.keep_taking(false);
        scene.wait_for(Duration::from_millis(8000 + 270 * phase));
        scene.move_range(range, target);
        scene.wait(3);
        let errors = errors.lock();
        assert!(errors.is_empty(), "{phase}: {errors:?}");
    }
}

/// `A`'s release travels with its next acquire.
#[test]
fn a_lock_that_is_released_and_asked_for_again_in_a_move_is_free_afterwards() {
    let (scene, range, [_, target, _]) = cluster(0);
    let (go, is_time) = futures::channel::oneshot::channel();
    scene.start(A, move |locks| async move {
        let guard = locks.mutex(STOCK).lock().await.expect("it is free");
        is_time.await.expect("the scene goes on");
        drop(guard);
        drop(locks.mutex(STOCK).lock().await.expect("it waits"));
    });
    scene.wait(8);
    go.send(()).expect("`A` waits");
    scene.move_slowly(range, target, BRIEFLY);
    let waited = scene.take(B, STOCK);
    assert!(waited < Duration::from_secs(5), "{waited:?}");
}

#[test]
fn a_ticket_outlasts_an_attempt_to_resume_it_while_its_slot_moves() {
    for takes in [1, 3, 12] {
        let (scene, range, [_, target, _]) = cluster(0);
        let (go, is_time) = futures::channel::oneshot::channel();
        let (executor, result) = (scene.executor.clone(), Arc::new(Mutex::new(None)));
        let noted = result.clone();
        scene.start(A, move |locks| async move {
            let guard = locks.mutex(STOCK).lock().await.expect("it is free");
            let ticket = guard.detach_for(Duration::from_secs(600)).await.expect("it is held");
            is_time.await.expect("the scene goes on");
            let result = loop {
                match locks.resume(&ticket).await.map(drop) {
                    Err(error) if error.is_transient() => executor.sleep(LOOK_EVERY).await,
                    result => break result,
                }
            };
            *noted.lock() = Some(result);
        });
        scene.wait(8);
        go.send(()).expect("`A` waits");
        scene.move_slowly(range, target, Duration::from_secs(takes));
        scene.wait(5);
        let result = result.lock();
        assert!(matches!(*result, Some(Ok(()))), "{takes}: {result:?}");
    }
}
