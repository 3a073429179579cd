//! What a status or an observer shows while the members of a quorum disagree.

use futures::StreamExt;

use super::*;

/// Each member draws a token of its own, and gets the leader's only with the second round trip.
#[test]
fn an_observer_sees_a_leader_once_and_with_its_token() {
    let sees_only_that = |order: usize, delays_ms: [u64; 3]| {
        let (scene, mut members) = Scene::new::<3>(Topology::Quorum, 0);
        members.rotate_left(order);
        for (member, delay_ms) in members.into_iter().zip(delays_ms) {
            let delay = Impairment::Delay(Duration::from_millis(delay_ms));
            scene.world().network.impairments.push((A, member, delay));
        }
        // The observer hears the member that is furthest from the leader among the first two.
        for (member, delay_ms) in [(members[0], 20), (members[2], 10)] {
            let delay = Impairment::Delay(Duration::from_millis(delay_ms));
            scene.world().network.impairments.push((member, B, delay));
        }
        let (token, seen) = (Arc::new(Mutex::new(None)), Arc::new(Mutex::new(Vec::new())));
        let (won, noted) = (token.clone(), seen.clone());
        scene.start(B, move |locks| async move {
            let mut leaders = locks.election(STOCK).observe();
            while let Some(leader) = leaders.next().await {
                noted.lock().push(leader.expect("all members answer").map(|it| it.token));
            }
        });
        let executor = scene.executor.clone();
        scene.start(A, move |locks| async move {
            // Every member can vote by the time of the campaign.
            let _other = locks.mutex("other").lock().await.expect("it is free");
            executor.sleep(Duration::from_secs(5)).await;
            let leadership = locks.election(STOCK).campaign("a").await.expect("it is alone");
            *won.lock() = Some(leadership.token());
            std::future::pending::<()>().await;
        });
        scene.wait(20);
        *seen.lock() == [None, Some(*token.lock())]
    };
    let delays = [[1, 300, 600], [300, 350, 400]];
    let cases = (0..3).flat_map(|order| delays.map(|it| (order, it)));
    let misled: Vec<_> = cases.filter(|&(order, delays)| !sees_only_that(order, delays)).collect();
    assert!(misled.is_empty(), "{misled:?}");
}

/// With one member down, a token that one other has counts as a majority's.
#[test]
fn an_observer_sees_a_leader_once_while_a_member_is_down() {
    let sees_only_that = |order: usize| {
        let (scene, mut members) = Scene::new::<3>(Topology::Quorum, 0);
        members.rotate_left(order);
        scene.take(D, "other");
        scene.world().stop(members[2], State::Crashed);
        for (member, delay_ms) in members.into_iter().zip([1, 300]) {
            let delay = Impairment::Delay(Duration::from_millis(delay_ms));
            scene.world().network.impairments.push((A, member, delay));
        }
        let (token, seen) = (Arc::new(Mutex::new(None)), Arc::new(Mutex::new(Vec::new())));
        let (won, noted) = (token.clone(), seen.clone());
        scene.start(B, move |locks| async move {
            let mut leaders = locks.election(STOCK).observe();
            while let Some(leader) = leaders.next().await {
                noted.lock().push(leader.expect("most members answer").map(|it| it.token));
            }
        });
        let executor = scene.executor.clone();
        scene.start(A, move |locks| async move {
            executor.sleep(Duration::from_secs(5)).await;
            let leadership = locks.election(STOCK).campaign("a").await.expect("it is alone");
            *won.lock() = Some(leadership.token());
            std::future::pending::<()>().await;
        });
        scene.wait(20);
        let (seen, token) = (seen.lock().clone(), *token.lock());
        (seen != [None, Some(token)]).then_some((token, seen))
    };
    let misled: Vec<_> = (0..3).filter_map(sees_only_that).collect();
    assert!(misled.is_empty(), "{misled:?}");
}

/// Two tasks of `A` wait, so its turn reserves tokens. Two members then restart, one at a time.
#[test]
fn a_status_shows_the_holders_token_after_members_have_got_the_hold_back() {
    let (scene, [first, second, _]) = Scene::new(Topology::Quorum, 0);
    let executor = scene.executor.clone();
    scene.start(D, move |locks| async move {
        let guard = locks.mutex(STOCK).lock().await.expect("it is free");
        executor.sleep(Duration::from_secs(3)).await;
        guard.release().await.expect("it is held");
    });
    scene.wait(4);
    let (executor, tokens) = (scene.executor.clone(), Arc::new(Mutex::new(None)));
    let noted = tokens.clone();
    scene.start(A, move |locks| async move {
        let task = async || {
            let guard = locks.mutex(STOCK).lock().await.expect("it is released");
            executor.sleep(Duration::from_secs(200)).await;
            let status = locks.mutex(STOCK).status().await.expect("all members answer");
            *noted.lock() = Some((Some(guard.token()), status.holders[0].token));
            std::future::pending::<()>().await;
        };
        futures::join!(task(), task());
    });
    for member in [first, second] {
        scene.wait(PAST_DOUBT);
        scene.world().stop(member, State::Crashed);
        scene.world().restart_server(member, Restored::Nothing);
    }
    scene.wait(PAST_DOUBT);
    let (held, shown) = tokens.lock().expect("it has looked");
    assert_eq!(held, shown);
}

/// The install never reaches one member, which keeps the token that it drew itself. Another then dies.
#[test]
fn a_member_that_missed_the_install_learns_the_token_from_a_renewal() {
    let (scene, [first, second, missed]) = Scene::new(Topology::Quorum, 0);
    scene.take(D, "other");
    let delay = |ms| Impairment::Delay(Duration::from_millis(ms));
    scene.world().network.impairments.extend([(A, first, delay(100)), (A, second, delay(100))]);
    let (executor, held) = (scene.executor.clone(), Arc::new(Mutex::new(None)));
    let noted = held.clone();
    scene.start(A, move |locks| async move {
        let _other = locks.mutex("third").lock().await.expect("it is free");
        executor.sleep(Duration::from_secs(2)).await;
        let guard = locks.mutex(STOCK).lock().await.expect("it is free");
        *noted.lock() = Some(guard.token());
        std::future::pending::<()>().await;
    });
    let key = format!("{PREFIX}lock:{STOCK}");
    while scene.world().run_in_engine(missed, &[b"EXISTS", key.as_bytes()]) == Value::Int(0) {
        scene.wait_for(Duration::from_millis(10));
    }
    scene.cut(&[A], &[missed]);
    scene.wait(1);
    scene.world().reset_connections(missed);
    scene.wait(3);
    scene.heal(missed);
    scene.world().network.impairments.push((missed, B, delay(10)));
    scene.wait(PAST_DOUBT);
    scene.world().stop(first, State::Crashed);
    let shown = Arc::new(Mutex::new(None));
    let noted = shown.clone();
    scene.start(B, move |locks| async move {
        let status = locks.mutex(STOCK).status().await.expect("most members answer");
        *noted.lock() = Some(status.holders[0].token);
    });
    scene.wait(10);
    let (held, shown) = (*held.lock(), shown.lock().expect("it has looked"));
    assert_eq!(shown, held);
}
