//! Sentinels that all lose their configuration, so that their epochs start over.

use super::*;

/// `first` has a record of epoch 2, and `C` holds a lock. The Sentinels then start over.
fn start_over() -> (Scene, [Host; 2]) {
    let (scene, servers @ [first, _]) = Scene::new(Topology::Sentinel, 1);
    let [sentinel, ..] = scene.sentinels();
    for _ in 0..2 {
        scene.world().fail_over_by_sentinel(sentinel);
        scene.wait(40);
    }
    scene.take(C, "other");
    scene.wait(PAST_DOUBT);
    scene.world().restart_sentinels_afresh(first);
    (scene, servers)
}

#[test]
fn a_deposed_primary_that_is_chosen_again_waits_though_epochs_have_started_over() {
    let (scene, [first, second]) = start_over();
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
