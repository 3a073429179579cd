//! One round trip: some script calls, and then commands about the server that ran them.

use std::sync::Arc;

use super::connection::Connection;
use super::request::{Request, Route, Work};
use crate::Result;
use crate::backend::{Command, Value};
use crate::protocol::batch::{self, Envelope, millis};
use crate::protocol::keys::Keyspace;
use crate::protocol::script::{self, Script};
use crate::protocol::{Op, Outcome, reply};

/// What every call of one pipeline has in common.
pub(crate) struct CallContext<'a> {
    pub(crate) keyspace: &'a Keyspace,
    /// `"pid host "`.
    pub(crate) process: &'a str,
    /// The least that the server's clock reads now.
    pub(crate) server_ms: u64,
    /// By the slot of a call.
    pub(crate) may_grant: &'a (dyn Fn(u16) -> bool + Sync),
    pub(crate) must_write: bool,
    pub(crate) sharded: bool,
    /// Whether the server could evict keys with a TTL, so that ours must have none.
    pub(crate) has_no_ttl: bool,
}

impl CallContext<'_> {
    /// After this, on the server's clock, a script refuses to make anything.
    pub(crate) fn not_after_ms(&self, connection: &Connection) -> u64 {
        self.server_ms + millis(connection.timeout)
    }
}

pub(crate) struct Pipeline {
    commands: Vec<Command>,
    calls: Vec<EncodedCall>,
}

/// One command, for this many requests in a row.
struct EncodedCall {
    requests: usize,
    nonce: u64,
    script: Option<Arc<Script>>,
    /// Its place among the commands. An `ASKING` may stand before it.
    at: usize,
    asking: bool,
}

pub(crate) struct Replies {
    pub(crate) to_requests: Vec<Reply>,
    pub(crate) to_trailer: Vec<Value>,
    /// The server lacked a script, so later pipelines may have run before some of these calls.
    pub(crate) was_resent: bool,
}

/// What a server has said to one request.
pub(crate) enum Reply {
    /// With the server's time in ms, or 0.
    Outcome(Outcome, u64),
    Value(Value),
    /// To its whole call.
    Error(String),
    Mismatched,
}

impl Pipeline {
    /// Sorts `requests` into the order of their replies.
    pub(crate) fn new(
        requests: &mut [Request],
        connection: &Connection,
        context: &CallContext<'_>,
    ) -> Self {
        requests.sort_by(|a, b| order(a, context).cmp(&order(b, context)));
        let CallContext { keyspace, process, must_write, sharded, .. } = *context;
        let not_after_ms = context.not_after_ms(connection);
        let share_a_call = |a: &Request, b: &Request| {
            (a.as_op().is_some() && b.as_op().is_some() && !a.route.alone)
                && group(a, context) == group(b, context)
        };
        let (mut calls, mut commands) = (Vec::new(), Vec::new());
        for requests in requests
            .chunk_by(share_a_call)
            .flat_map(|it| it.chunks(batch::most_ops(it.iter().filter_map(Request::as_op))))
        {
            let (route, nonce) = (requests[0].route, connection.fresh_nonce());
            let (command, script) = match &requests[0].work {
                Work::Call(call, _) if call.script.is_none() => (call.command.clone(), None),
                Work::Call(call, _) => {
                    let publish = if sharded { "SPUBLISH" } else { "PUBLISH" };
                    (call.command.clone().arg(publish).number(not_after_ms), call.script.clone())
                }
                Work::Op(..) => {
                    let has_no_ttl = group(&requests[0], context).2;
                    let may_grant = (context.may_grant)(requests[0].slot()) && !route.alone;
                    let envelope = Envelope {
                        keyspace,
                        process,
                        nonce,
                        not_after_ms,
                        may_grant,
                        has_no_ttl,
                        must_write,
                        sharded,
                    };
                    (batch::encode(&ops_of(requests), &envelope), Some(script::LOCK.clone()))
                }
            };
            commands.extend(route.asking.then(|| Command::new("ASKING")));
            calls.push(EncodedCall {
                requests: requests.len(),
                nonce,
                script,
                at: commands.len(),
                asking: route.asking,
            });
            commands.push(command);
        }
        Self { commands, calls }
    }

    /// `requests` are those that it was made of. The commands of `trailer` run after all of them.
    pub(crate) async fn send(
        mut self,
        connection: &Connection,
        requests: &[Request],
        trailer: Vec<Command>,
    ) -> Result<Replies> {
        let length = self.commands.len();
        self.commands.extend(trailer);
        let mut values = connection.send(&self.commands).await?;
        let was_resent = self.load_missing_scripts(connection, length, &mut values).await?;
        let after = values.split_off(length);

        let (mut replies, mut requests) = (Vec::with_capacity(requests.len()), requests);
        for call in &self.calls {
            let own = requests.split_off(..call.requests).unwrap_or_default();
            match (std::mem::replace(&mut values[call.at], Value::Nil), &ops_of(own)[..]) {
                (Value::Error(text), _) => {
                    replies.extend(own.iter().map(|_| Reply::Error(text.clone())))
                }
                (value, []) => replies.push(Reply::Value(value)),
                (value, ops) => match reply::decode(ops, call.nonce, &value) {
                    Some((ms, outcomes)) => {
                        replies.extend(outcomes.into_iter().map(|it| Reply::Outcome(it, ms)))
                    }
                    None => replies.extend(own.iter().map(|_| Reply::Mismatched)),
                },
            }
        }
        Ok(Replies { to_requests: replies, to_trailer: after, was_resent })
    }

    /// Repeats the calls whose script the server lacked, which did not run, and the trailer after them.
    /// Returns whether there were any.
    async fn load_missing_scripts(
        &self,
        connection: &Connection,
        length: usize,
        values: &mut [Value],
    ) -> Result<bool> {
        let (mut again, mut places, mut loaded) = (Vec::new(), Vec::new(), None);
        for call in &self.calls {
            if let (Value::Error(text), Some(script)) = (&values[call.at], &call.script)
                && text.starts_with("NOSCRIPT")
            {
                again.extend(call.asking.then(|| Command::new("ASKING")));
                places.push((again.len(), call.at));
                let command = &self.commands[call.at];
                let is_loaded =
                    loaded.replace(script).is_some_and(|last| Arc::ptr_eq(last, script));
                again.push(if is_loaded { command.clone() } else { script.with_source(command) });
            }
        }
        if again.is_empty() {
            return Ok(false);
        }
        places.extend((again.len()..).zip(length..self.commands.len()));
        again.extend_from_slice(&self.commands[length..]);
        let mut fresh = connection.send(&again).await?;
        places.into_iter().for_each(|(from, to)| std::mem::swap(&mut values[to], &mut fresh[from]));
        Ok(true)
    }
}

/// Puts together the requests that can share a call, and within those the ones on one key. There the
/// older entries come first, and so releases before the acquires that they make room for.
fn order<'a>(request: &'a Request, context: &CallContext<'_>) -> impl Ord + use<'a> {
    let op = request.as_op().map(|op| (op.lock.digest, &op.lock.key, op.entry.number));
    let follows_ops = matches!(&request.work, Work::Call(call, _) if call.follows_ops);
    (follows_ops, op.is_some(), group(request, context), op)
}

/// What the requests of one call have in common. Another library relies on the TTL of its key.
fn group(request: &Request, context: &CallContext<'_>) -> (u16, Route, bool) {
    let has_no_ttl =
        context.has_no_ttl && request.as_op().is_some_and(|op| !op.lock.kind.is_foreign());
    (context.keyspace.shard_of(request.slot()), request.route, has_no_ttl)
}

fn ops_of(requests: &[Request]) -> smallvec::SmallVec<[&Op; 4]> {
    requests.iter().filter_map(Request::as_op).collect()
}
