//! One round trip: some jobs, as a pipeline of script calls that may end with a `WAIT`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::health::{Health, Outlook};
use super::info::Incarnation;
use super::job::{Job, Parcel, Work};
use super::landing::{Landing, Leg, ops_of, reply_positions};
use super::listener::Listener;
use super::session::Session;
use crate::backend::{Command, Event, Value};
use crate::machine::Lane;
use crate::protocol::batch::{self, Envelope, millis};
use crate::protocol::{Failure, script};
use crate::{Error, Result};

const LEAST_TIMEOUT: Duration = Duration::from_millis(300);

/// A connection that is opened when a flight needs it.
pub(super) struct Runway<'a> {
    pub(super) health: &'a Health,
    listener: &'a Listener,
    pub(super) lane: Lane,
    /// Whether its flights wait for the replicas, if there are any.
    confirms: bool,
    open: futures::lock::Mutex<Option<Arc<Open>>>,
    last_nonce: AtomicU64,
}

struct Open {
    session: Session,
    incarnation: Option<Incarnation>,
}

impl<'a> Runway<'a> {
    pub(super) fn new(
        health: &'a Health,
        listener: &'a Listener,
        lane: Lane,
        confirms: bool,
    ) -> Self {
        Self { health, listener, lane, confirms, open: None.into(), last_nonce: AtomicU64::new(0) }
    }

    /// Answers or redirects every job. Returns an error if the connection failed.
    pub(super) async fn fly(&self, mut parcel: Parcel) -> Result<()> {
        let result = match self.connect().await {
            Ok(open) => self.exchange(&open, &mut parcel).await.map_err(Failure::unknown),
            Err(error) => Err(Failure::not_run(error)),
        };
        result.map_err(|failure| {
            self.health.context.with_driver(|driver| driver.router.doubt());
            parcel.fail(&failure);
            failure.error
        })
    }

    async fn connect(&self) -> Result<Arc<Open>> {
        let mut open = self.open.lock().await;
        let is_good =
            |it: &&Arc<Open>| !it.session.is_closed() && self.health.is_current(it.incarnation);
        if let Some(open) = open.as_ref().filter(is_good) {
            return Ok(open.clone());
        }
        *open = None;
        // Boxed, so that every flight's future need not have room for it.
        Ok(open.insert(Arc::new(Box::pin(self.reopen()).await?)).clone())
    }

    async fn reopen(&self) -> Result<Open> {
        let context = self.health.context.clone();
        let on_event = move |_: Event<'_>| context.with_driver(|driver| driver.reconnected());
        let started = self.health.context.now();
        let mut session =
            Session::open(&self.health.context, self.lane, &self.health.endpoint, on_event).await?;
        let replies = session.send(&Health::probe(true)).await?;
        let info = self.health.observe(&replies).map_err(|error| session.named(error))?;
        if self.lane == Lane::Watchdog {
            // One silent connection must not use up a short lease, unless the link is that slow.
            let third = self.health.context.settings.lease / 3;
            session.shorten_timeout(
                third.max((self.health.context.now() - started) * 2).max(LEAST_TIMEOUT),
            );
        }
        Ok(Open { session, incarnation: info.and_then(|info| info.incarnation) })
    }

    async fn exchange(&self, open: &Open, parcel: &mut Parcel) -> Result<()> {
        let (session, sent) = (&open.session, self.health.context.now());
        let mut outlook = self.health.outlook(sent);
        let required =
            |outlook: &Outlook| if self.confirms { outlook.required_replicas } else { 0 };
        parcel.jobs.sort_by(|a, b| flight_order(a).cmp(&flight_order(b)));
        let (legs, mut commands) = self.encode(&parcel.jobs, &outlook, session);

        let (mut awaited, leg_commands) = (required(&outlook), commands.len());
        if outlook.needs_probe {
            commands.extend(Health::probe(outlook.refuses_wait));
        }
        if awaited > 0 {
            commands.push(wait_for(awaited, session));
        }
        let mut replies = session.send(&commands).await?;
        if !self.health.is_current(open.incarnation) {
            return Err(
                session.named(Error::Unreachable("another server has its address now".into()))
            );
        }
        let mut confirmed = if awaited > 0 { replies.pop() } else { None };
        if outlook.needs_probe {
            let probed = replies.split_off(leg_commands);
            self.health.observe(&probed).inspect_err(|_| session.close())?;
            outlook = self.health.outlook(self.health.context.now());
        }
        if load_missing_scripts(session, &legs, &commands, &mut replies).await? {
            self.health.script_loads.fetch_add(1, Relaxed);
            (awaited, confirmed) = (0, None);
        }
        if required(&outlook) > awaited {
            awaited = required(&outlook);
            confirmed = session.send(&[wait_for(awaited, session)]).await?.pop();
        }

        let landing = Landing {
            health: self.health,
            listener: self.listener,
            lane: self.lane,
            session,
            sent,
            incarnation: open.incarnation,
            is_durable: self.confirms,
            unconfirmed: confirmed.and_then(|reply| shortfall(reply, awaited, session)),
            objection: outlook.objection,
        };
        landing.land(parcel, &legs, replies);
        Ok(())
    }

    fn encode(
        &self,
        jobs: &[Job],
        outlook: &Outlook,
        session: &Session,
    ) -> (Vec<Leg>, Vec<Command>) {
        let context = &self.health.context;
        let not_after_ms = outlook.server_ms + millis(session.timeout);
        let share_a_call = |a: &Job, b: &Job| {
            (a.as_op().is_some() && b.as_op().is_some() && !a.detour.alone)
                && (a.slot(), a.detour) == (b.slot(), b.detour)
        };
        let (mut legs, mut commands) = (Vec::new(), Vec::new());
        for jobs in jobs.chunk_by(share_a_call).flat_map(|jobs| jobs.chunks(batch::MAX_OPS)) {
            let (detour, nonce) = (jobs[0].detour, self.last_nonce.fetch_add(1, Relaxed));
            let (command, script) = match &jobs[0].work {
                Work::Call(call, _) if call.script.is_none() => (call.command.clone(), None),
                Work::Call(call, _) => {
                    let publish = if outlook.sharded { "SPUBLISH" } else { "PUBLISH" };
                    (call.command.clone().arg(publish).number(not_after_ms), call.script.clone())
                }
                Work::Op(..) => {
                    let envelope = Envelope {
                        keyspace: &context.keyspace,
                        process: &context.process,
                        nonce,
                        not_after_ms,
                        may_grant: !detour.alone,
                        must_write: self.confirms && outlook.required_replicas > 0,
                        sharded: outlook.sharded,
                    };
                    (batch::encode(&ops_of(jobs), &envelope), Some(script::LOCK.clone()))
                }
            };
            commands.extend(detour.asking.then(|| Command::new("ASKING")));
            commands.push(command);
            legs.push(Leg { jobs: jobs.len(), nonce, script, asking: detour.asking });
        }
        (legs, commands)
    }
}

/// Puts together the jobs that can share a call, and within those the ones on one key. There the
/// older entries come first, and so releases before the acquires that they make room for.
fn flight_order(job: &Job) -> impl Ord {
    (job.slot(), job.detour, job.as_op().map(|op| (op.lock.digest, &op.lock.key, op.entry.number)))
}

/// Repeats the calls whose script the server lacked, which did not run. Returns whether any were.
async fn load_missing_scripts(
    session: &Session,
    legs: &[Leg],
    commands: &[Command],
    replies: &mut [Value],
) -> Result<bool> {
    let (mut again, mut positions, mut loaded) = (Vec::new(), Vec::new(), None);
    for (leg, at) in reply_positions(legs) {
        if let (Value::Error(text), Some(script)) = (&replies[at], &leg.script)
            && text.starts_with("NOSCRIPT")
        {
            again.extend(leg.asking.then(|| Command::new("ASKING")));
            positions.push((again.len(), at));
            let is_loaded = loaded.replace(script).is_some_and(|last| Arc::ptr_eq(last, script));
            again.push(if is_loaded {
                commands[at].clone()
            } else {
                script.with_source(&commands[at])
            });
        }
    }
    if again.is_empty() {
        return Ok(false);
    }
    let mut fresh = session.send(&again).await?;
    for (from, to) in positions {
        std::mem::swap(&mut replies[to], &mut fresh[from]);
    }
    Ok(true)
}

/// Leaves most of the response timeout to spare, so that a slow replica is not taken for a dead
/// primary.
fn wait_for(replicas: u32, session: &Session) -> Command {
    Command::new("WAIT").number(replicas.into()).number(millis(session.timeout / 4))
}

fn shortfall(reply: Value, required: u32, session: &Session) -> Option<Error> {
    let (address, waited) = (&session.address, session.timeout / 4);
    match reply.into_result().map(|reply| reply.as_count().unwrap_or(0)) {
        Ok(confirmed) if confirmed >= required.into() => None,
        Ok(confirmed) => Some(Error::Unconfirmed(format!(
            "{confirmed} of the {required} replicas of {address} answered within {waited:?}. \
             If one is gone for good, set the number with .replicas(n)"
        ))),
        Err(error) => Some(session.named(error)),
    }
}
