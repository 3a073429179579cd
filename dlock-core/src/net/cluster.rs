//! Follows which node of a Cluster has which slots.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_ok;

use super::Context;
use super::router::{Replicas, Shard, next_look};
use super::session::Session;
use crate::backend::{Command, Value};
use crate::machine::Lane;
use crate::target::{Address, Endpoint, Target};
use crate::{Error, Result};

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Reads the slots, and goes on doing so in the background.
pub(super) async fn watch(context: &Arc<Context>, target: &Target) -> Result<()> {
    let (own_context, target) = (context.clone(), target.clone());
    let (found, is_found) = futures::channel::oneshot::channel();
    context.watchdog.spawn(Box::pin(async move {
        let context = &*own_context;
        let seeds = target.seeds().into_iter().map(|seed| target.endpoint.at(seed));
        match select_ok(seeds.map(|seed| first_look(context, seed).boxed())).await {
            Ok(((session, nodes), slower)) => {
                drop((slower, found.send(Ok(()))));
                follow(context, &target, session, nodes).await;
            }
            Err(error) => drop(found.send(Err(error))),
        };
    }));
    is_found.await.unwrap_or(Err(Error::ShutDown))
}

async fn follow(context: &Context, target: &Target, session: Session, mut nodes: Vec<Address>) {
    let mut session = Some(session);
    while let Some(is_doubted) = next_look(context, LOOK_EVERY).await {
        // After a failure, ask another node: this one may be the one that is cut off.
        let looked = match session.take().filter(|_| !is_doubted) {
            Some(session) => look(context, &session).await.map(|nodes| (session, nodes)),
            None => {
                let known = [nodes.clone(), target.seeds()].concat();
                let some = fastrand::Rng::with_seed(context.watchdog.random())
                    .choose_multiple(known, 2)
                    .into_iter();
                let looks = some.map(|node| first_look(context, target.endpoint.at(node)).boxed());
                select_ok(looks).await.map(|(first, _)| first)
            }
        };
        match looked {
            Ok(looked) => (session, nodes) = (Some(looked.0), looked.1),
            Err(error) => tracing::debug!(target: "dlock", %error, "cannot read the slots"),
        }
    }
}

async fn first_look(context: &Context, node: Endpoint) -> Result<(Session, Vec<Address>)> {
    let session = Session::open(context, Lane::Watchdog, &node, |_| {}).await?;
    let nodes = look(context, &session).await?;
    Ok((session, nodes))
}

/// Updates the router, and returns every node that was named.
async fn look(context: &Context, session: &Session) -> Result<Vec<Address>> {
    let [reply] = session.ask([Command::new("CLUSTER").arg("SLOTS")]).await?;
    let reply = reply.into_result().map_err(|error| session.named(error))?;
    let (shards, nodes) = parse_slots(&reply, &session.address)
        .ok_or_else(|| Error::unexpected_reply("CLUSTER SLOTS"))?;
    if shards.is_empty() {
        return Err(session.named(Error::Unreachable("its Cluster has no slots assigned".into())));
    }
    context.with_driver(|driver| driver.router.set_shards(shards));
    Ok(nodes)
}

/// The reply leaves out replicas that a majority has marked as failed, which is the only safe
/// ground for waiting for fewer.
fn parse_slots(reply: &Value, asked: &Address) -> Option<(Vec<Shard>, Vec<Address>)> {
    let address = |node: &Value| {
        let [host, port] = node.as_array()?.first_chunk()?;
        let host = host.as_str().unwrap_or_default().into();
        Some(Address::Tcp(host, port.as_int()?.try_into().ok()?).or_host_of(asked))
    };
    let (mut shards, mut nodes) = (Vec::new(), std::collections::BTreeSet::new());
    for range in reply.as_array()? {
        let ([first, last], servers) = range.as_array()?.split_first_chunk()?;
        let replicas = servers.len().checked_sub(1)? as u32;
        shards.push(Shard {
            first_slot: first.as_int()?.try_into().ok()?,
            last_slot: last.as_int()?.try_into().ok()?,
            primary: address(servers.first()?)?,
            replicas: Replicas { in_sync: replicas, up: replicas },
        });
        nodes.extend(servers.iter().filter_map(address));
    }
    Some((shards, nodes.into_iter().collect()))
}
