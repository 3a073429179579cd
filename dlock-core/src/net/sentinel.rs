//! Follows which server the Sentinels name as the primary.
//!
//! A deposed primary takes writes for about ten more seconds and reports no replicas, so the
//! number that must confirm comes from the Sentinels and never from the primary alone.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;

use super::Context;
use super::router::{Replicas, Shard, next_look};
use super::session::Session;
use super::tally::majority_of;
use crate::backend::{Command, Value};
use crate::clock::Instant;
use crate::machine::Lane;
use crate::target::{Address, Discovery, Endpoint, Target};
use crate::{Error, Result};

const LOOK_EVERY: Duration = Duration::from_millis(400);
const FORGET_VIEW_AFTER: Duration = Duration::from_secs(3);
/// Sentinels greet each other every 2 s.
const LONGEST_SILENCE_MS: i64 = 5000;
const LONGEST_PING_MS: i64 = 1000;

/// What one Sentinel says.
#[derive(Clone)]
struct View {
    epoch: u64,
    primary: Address,
    replicas: Replicas,
    at: Instant,
}

/// Is ready once one Sentinel has named the primary. Each is then asked in a task of its own, so
/// that a silent one delays nothing.
pub(super) async fn watch(context: &Arc<Context>, target: &Target) -> Result<()> {
    let Discovery::Sentinel { service, credentials } = &target.discovery else { return Ok(()) };
    let seeds = target.seeds();
    let views = Arc::new(Mutex::new(vec![None; seeds.len()]));
    let (first_looks, mut results) = futures::channel::mpsc::unbounded();
    for (index, address) in seeds.into_iter().enumerate() {
        let (own_context, service, views) = (context.clone(), service.clone(), views.clone());
        let (credentials, tls) = (credentials.clone(), target.endpoint.tls);
        let sentinel = Endpoint { address, credentials, database: 0, tls };
        let mut first_look = Some(first_looks.clone());
        context.watchdog.spawn(Box::pin(async move {
            let (context, mut session) = (&*own_context, None);
            loop {
                let looked = look(context, &sentinel, &service, &mut session).await;
                let looked = looked.map(|view| adopt(context, &mut views.lock(), index, view));
                first_look.take().map(|sender| sender.unbounded_send(looked));
                if next_look(context, LOOK_EVERY).await.is_none() {
                    return;
                }
            }
        }));
    }
    drop(first_looks);
    let mut worst: Option<Error> = None;
    while let Some(result) = results.next().await {
        match result {
            Ok(()) => return Ok(()),
            Err(error) => worst = worst.filter(|worst| !worst.is_transient()).or(Some(error)),
        }
    }
    Err(worst.unwrap_or(Error::ShutDown))
}

/// The latest epoch names the primary, and the most cautious view the replicas.
fn adopt(context: &Context, views: &mut [Option<View>], index: usize, view: View) {
    let oldest = view.at - FORGET_VIEW_AFTER;
    views[index] = Some(view);
    let fresh = views.iter().flatten().filter(|view| view.at >= oldest);
    if let Some(best) = fresh.max_by_key(|view| (view.epoch, view.replicas)) {
        let shard = Shard::whole(best.primary.clone(), best.replicas);
        context.with_driver(|driver| driver.router.set_shards(vec![shard]));
    }
}

async fn look(
    context: &Context,
    sentinel: &Endpoint,
    service: &str,
    session: &mut Option<Session>,
) -> Result<View> {
    let session = match session.take().filter(|session| !session.is_closed()) {
        Some(open) => session.insert(open),
        None => session.insert(Session::open(context, Lane::Watchdog, sentinel, |_| {}).await?),
    };
    // The address comes last: if a failover falls between these, the old primary is not named
    // together with what was said of the new one's replicas.
    let questions = ["MASTER", "REPLICAS", "SENTINELS", "GET-MASTER-ADDR-BY-NAME"];
    let [state, replicas, peers, primary] =
        session.ask(questions.map(|it| Command::new("SENTINEL").arg(it).arg(service))).await?;
    if primary == Value::Nil {
        let sentinel = &sentinel.address;
        return Err(Error::BadInput(format!("the Sentinel {sentinel} monitors no {service:?}")));
    }
    let checked = |reply: Value| reply.into_result().map_err(|error| session.named(error));
    parse_view(
        &checked(state)?,
        &checked(replicas)?,
        &checked(peers)?,
        &checked(primary)?,
        context.now(),
    )
    .ok_or_else(|| Error::unexpected_reply("SENTINEL"))
}

fn number(record: &Value, name: &str) -> Option<i64> {
    record.field(name)?.parse().ok()
}

/// Whether a Sentinel has heard from a majority within the last `ms`. A greeting carries any
/// failover with it, so one that has is neither cut off nor behind.
fn has_heard_majority(peers: &[Value], ms: i64) -> bool {
    let is_heard = |peer: &&Value| {
        number(peer, "last-hello-message").is_some_and(|age| age < ms.min(LONGEST_SILENCE_MS))
            // One that has just started counts its peers' silence from its own start.
            && number(peer, "last-ping-sent").is_some_and(|age| age < LONGEST_PING_MS)
    };
    peers.iter().filter(is_heard).count() + 1 >= majority_of(peers.len() + 1)
}

fn parse_view(
    state: &Value,
    replicas: &Value,
    peers: &Value,
    primary: &Value,
    at: Instant,
) -> Option<View> {
    let [host, port] = primary.as_array()? else { return None };
    let (mut counts, peers) = (Replicas::default(), peers.as_array()?);
    for replica in replicas.as_array()? {
        let number = |name| number(replica, name);
        let is_primary = replica.field("ip") == host.as_str() && number("port") == port.as_int();
        let is_down = number("s-down-time").is_some_and(|ms| has_heard_majority(peers, ms));
        // A former primary is listed as a replica before it is one, and before it has any data.
        let has_never_synced = replica.field("master-host") == Some("?")
            || number("master-link-down-time").is_some_and(|ms| ms < 0);
        if !is_primary && !is_down {
            counts.up += 1;
            counts.in_sync += u32::from(!has_never_synced || !has_heard_majority(peers, i64::MAX));
        }
    }
    Some(View {
        epoch: state.field("config-epoch")?.parse().ok()?,
        primary: Address::Tcp(host.as_str()?.into(), port.as_int()?.try_into().ok()?),
        replicas: counts,
        at,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str) -> Value {
        Value::Array(text.split(' ').map(|word| Value::Bytes(word.into())).collect())
    }

    /// What a Sentinel with one replica, and two peers that are alike, makes a client require.
    fn required(replica: &str, hello_ms: u32, ping_ms: u32) -> u32 {
        let peer = words(&format!("last-hello-message {hello_ms} last-ping-sent {ping_ms}"));
        let (replicas, peers) = (Value::Array(vec![words(replica)]), Value::Array(vec![peer; 2]));
        let view = parse_view(
            &words("config-epoch 1"),
            &replicas,
            &peers,
            &words("primary 6379"),
            Instant::ZERO,
        );
        view.unwrap().replicas.in_sync
    }

    #[test]
    fn a_replica_is_only_let_off_by_a_sentinel_that_is_in_touch() {
        assert_eq!(required("s-down-time 3000", 1000, 0), 0);
        assert_eq!(required("master-host ?", 1000, 0), 0);

        let (being_cut_off, just_back, restarted) = (
            required("s-down-time 500", 1500, 0),
            required("s-down-time 60000", 20_000, 0),
            required("master-host ?", 1500, 1500),
        );
        assert_eq!((being_cut_off, just_back, restarted), (1, 1, 1));
    }
}
