//! Cluster nodes and Sentinels whose addresses change, or go to strangers.

use super::resharding::{cluster, cluster_in_use};
use super::*;
use crate::world::{ADDRESS, range_of};

/// The name of a lock, other than those in use, that `node` has.
fn name_on(scene: &Scene, node: Host) -> &'static str {
    let is_there = |name: &&str| {
        scene.world().owner_of(range_of(format!("{PREFIX}lock:{name}").as_bytes())) == node
    };
    ["a", "b", "c", "d", "e", "f", "g", "h"].into_iter().find(is_there).expect("it has one")
}

#[test]
fn a_primary_that_is_listed_with_no_address_does_not_stop_the_others() {
    let (scene, _, [node, lost, _]) = cluster_in_use(1);
    scene.world().lose_identity(lost);
    scene.wait(40);
    assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
    let pause = scene.take(B, name_on(&scene, node));
    assert!(pause < Duration::from_secs(1), "{pause:?}");
}

/// Restarts a node with its data, at what is a new address to the node itself.
fn restart_elsewhere(scene: &Scene, node: Host) {
    let mut world = scene.world();
    let old = world.add_node();
    world.retire(old);
    world.stop(node, State::Crashed);
    world.restart_server(node, Restored::Everything);
    world.keep_old_address(node, old);
}

#[test]
fn a_replica_that_lists_itself_at_an_old_address_takes_over() {
    let (scene, _, [old, ..]) = cluster_in_use(1);
    let (heir, name) = (scene.replica_of(old), name_on(&scene, old));
    restart_elsewhere(&scene, heir);
    scene.wait(PAST_DOUBT);
    scene.world().ask_for_votes(heir);
    let pause = scene.take(B, name);
    assert!(pause < Duration::from_secs(5), "{pause:?}");
    scene.wait(40);
    assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
}

#[test]
fn primaries_that_list_themselves_at_old_addresses_serve() {
    let (scene, _, nodes) = cluster_in_use(0);
    for node in nodes {
        restart_elsewhere(&scene, node);
        scene.wait(PAST_DOUBT);
        assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
    }
    let pause = scene.take(B, name_on(&scene, nodes[0]));
    assert!(pause < Duration::from_secs(1), "{pause:?}");
    scene.isolate(&[A]);
    scene.assert_is_handed_over(A, D);
}

#[test]
fn old_addresses_do_not_put_off_the_first_lock() {
    let (scene, _, nodes) = cluster(0);
    nodes.into_iter().for_each(|node| restart_elsewhere(&scene, node));
    scene.wait(PAST_DOUBT);
    let pause = scene.take(A, STOCK);
    assert!(pause < Duration::from_secs(4), "{pause:?}");
}

#[test]
fn primaries_that_have_swapped_addresses_serve() {
    let (scene, _, nodes @ [one, other, _]) = cluster_in_use(0);
    for node in [one, other] {
        scene.world().stop(node, State::Crashed);
        scene.world().restart_server(node, Restored::Everything);
    }
    scene.world().swap_addresses(one, other);
    scene.wait(PAST_DOUBT);
    assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
    for (client, node) in [(B, nodes[1]), (D, nodes[2])] {
        let pause = scene.take(client, name_on(&scene, node));
        assert!(pause < Duration::from_secs(1), "{pause:?}");
    }
}

#[test]
fn primaries_that_change_to_host_names_one_by_one_serve() {
    for first in 0..3 {
        let (scene, _, mut nodes) = cluster_in_use(0);
        nodes.rotate_left(first);
        for (node, client) in nodes.into_iter().zip([B, D, BYSTANDER]) {
            scene.world().prefer_names(node);
            scene.wait(40);
            assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
            let pause = scene.take(client, name_on(&scene, node));
            assert!(pause < Duration::from_secs(1), "{pause:?}");
        }
    }
}

/// As a pod gets an IP that another has just had. The other Cluster is the larger one.
#[test]
fn a_node_of_another_cluster_at_the_address_of_a_dead_one_is_not_followed() {
    let (scene, _, [old, ..]) = cluster_in_use(1);
    let heir = scene.replica_of(old);
    scene.ask(B, STOCK);
    let strangers = [(); 4].map(|()| scene.world().add_server(None));
    let servers: Vec<_> = scene.world().servers.keys().copied().collect();
    scene.world().form_cluster(&strangers);
    scene.cut(&strangers, &servers[..servers.len() - strangers.len()]);
    scene.wait(5);

    scene.world().retire(old);
    scene.world().address.heirs.insert((A, old), strangers[0]);
    scene.wait(5);
    scene.world().ask_for_votes(heir);
    scene.wait(PAST_DOUBT);
    assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
    assert!(!scene.holds.lock().contains_key(&B), "two holders");
}

/// The other primaries answer `CLUSTERDOWN` until the dead one has been replaced.
#[test]
fn a_cluster_that_is_down_for_a_failover_is_not_left_for_another() {
    let (scene, _, [first, second, dead]) = cluster_in_use(1);
    let (heir, gone) = (scene.replica_of(dead), scene.replica_of(second));
    scene.ask(B, STOCK);
    scene.wait(1);
    let servers: Vec<_> = scene.world().servers.keys().copied().collect();
    let strangers = [(); 3].map(|()| scene.world().add_server(None));
    scene.world().form_cluster(&strangers);
    scene.cut(&strangers, &servers);
    scene.world().retire(gone);
    scene.world().address.heirs.insert((B, gone), strangers[0]);
    scene.wait(PAST_DOUBT);

    scene.world().retire(dead);
    [first, second].into_iter().for_each(|it| scene.world().set_lacks_coverage(it, true));
    scene.wait(12);
    scene.world().ask_for_votes(heir);
    [first, second].into_iter().for_each(|it| scene.world().set_lacks_coverage(it, false));
    scene.wait(PAST_DOUBT);
    assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
    assert!(!scene.holds.lock().contains_key(&B), "two holders");
}

/// The URL is a service's name, which is dead until the new nodes are up. The old nodes fall silent.
#[test]
fn a_holder_follows_its_url_to_a_cluster_that_was_built_anew_at_other_addresses() {
    let mut overlaps = Vec::new();
    for outage in [1, 4, 7, 10, 13] {
        let (mut scene, _, [old, ..]) = cluster(1);
        scene.url = Some(format!("redis-cluster://{ADDRESS}"));
        scene.world().address = MovingAddress::to(old);
        scene.take_confirmed(A);
        let servers: Vec<_> = scene.world().servers.keys().copied().collect();
        servers.iter().for_each(|&node| scene.isolate(&[node]));
        let new = [(); 3].map(|()| scene.world().add_server(None));
        scene.world().form_cluster(&new);
        scene.cut(&new, &servers);
        scene.wait(outage);
        scene.world().address = MovingAddress::to(new[0]);
        scene.ask(B, STOCK);
        scene.wait(PAST_DOUBT);
        let holds = scene.holds.lock().clone();
        let overlap = holds.get(&B).filter(|it| it.start < holds[&A].end);
        overlaps.extend(overlap.map(|it| (outage, holds[&A].end - it.start)));
    }
    assert!(overlaps.is_empty(), "two holders: {overlaps:?}");
}

#[test]
fn a_holder_follows_its_url_to_a_cluster_that_was_built_anew() {
    let (scene, _, old) = cluster_in_use(0);
    old.into_iter().for_each(|node| scene.world().retire(node));
    let new = old.map(|_| scene.world().add_server(None));
    scene.world().form_cluster(&new);
    scene.wait(3);
    for (old, new) in old.into_iter().zip(new) {
        scene.world().address.heirs.extend([A, B, C].map(|client| ((client, old), new)));
    }
    scene.ask(B, STOCK);
    scene.wait(PAST_DOUBT);
    assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
    assert!(!scene.holds.lock().contains_key(&B), "two holders");
}

/// Servers and Sentinels that know nothing of the others, with the same service name and a higher epoch.
fn another_sentinel_deployment(scene: &Scene) -> [Host; 3] {
    let primary = scene.world().add_server(None);
    scene.world().add_server(Some(primary));
    let sentinels = [(); 3].map(|()| scene.world().add_sentinel(primary));
    scene.wait(5);
    scene.world().fail_over_by_sentinel(sentinels[0]);
    scene.wait(3);
    sentinels
}

#[test]
fn a_sentinel_of_another_deployment_at_the_address_of_a_dead_one_is_not_followed() {
    let (scene, []) = Scene::new(Topology::Sentinel, 1);
    let [dead, ..] = scene.sentinels();
    scene.take_confirmed(A);
    scene.ask(B, STOCK);
    scene.wait(1);
    let [stranger, ..] = another_sentinel_deployment(&scene);
    scene.world().stop(dead, State::Crashed);
    scene.world().address.heirs.insert((B, dead), stranger);
    scene.wait(PAST_DOUBT);
    assert!(scene.valid_for(A) > Duration::ZERO, "the holder has lost its lock");
    assert!(!scene.holds.lock().contains_key(&B), "two holders");
}

#[test]
fn a_client_follows_its_url_to_sentinels_that_were_built_anew() {
    let (scene, servers) = Scene::new::<2>(Topology::Sentinel, 1);
    let old = scene.sentinels();
    scene.take_confirmed(A);
    scene.ask(B, STOCK);
    scene.wait(1);
    old.into_iter().chain(servers).for_each(|host| scene.world().stop(host, State::Crashed));
    for (old, new) in old.into_iter().zip(another_sentinel_deployment(&scene)) {
        scene.world().address.heirs.insert((B, old), new);
    }
    let pause = scene.await_grant(B);
    assert!(pause < Duration::from_secs(32), "{pause:?}");
    scene.assert_no_overlap(A, B);
}
