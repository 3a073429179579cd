//! How a server works through the requests of one connection.

use std::collections::VecDeque;
use std::time::Duration;

use dlock::Value;
use dlock::extend::Command;
use dlock_workload::clock::Time;

use super::{ConnectionId, Host, Inbound, Request, World, ip_of};

#[derive(Default)]
pub(super) struct Session {
    inbox: VecDeque<Request>,
    /// To the commands of the first request that have run.
    replies: Vec<Value>,
    /// The replication offset that a `WAIT` is about.
    offset: u64,
    /// How many replicas a `WAIT` is blocked for, and until when.
    waiting: Option<(usize, Time)>,
    is_asking: bool,
}

pub(super) fn text(text: impl ToString) -> Value {
    Value::Bytes(text.to_string().into())
}

impl World {
    pub(super) fn receive(&mut self, id: ConnectionId, request: Request) {
        self.network.connections.entry(id).and_modify(|it| it.session.inbox.push_back(request));
        self.serve(id);
    }

    /// Looks again at every `WAIT` on this server.
    pub(super) fn serve_waiting(&mut self, host: Host) {
        let all = self.network.connections.iter();
        let waiting = all.filter(|(_, it)| it.server == host && it.session.waiting.is_some());
        waiting.map(|(id, _)| *id).collect::<Vec<_>>().into_iter().for_each(|id| self.serve(id));
    }

    fn serve(&mut self, id: ConnectionId) {
        let Some(connection) = self.network.connections.get_mut(&id) else { return };
        let (host, mut session) = (connection.server, std::mem::take(&mut connection.session));
        if self.is_running(host) {
            while let Some(replies) = self.answer_first(id, host, &mut session) {
                session.inbox.pop_front();
                self.reply(id, Inbound::Replies(replies));
            }
        } else if self.is_up(host) {
            self.after_some(50..400, move |world| world.serve(id));
        }
        self.network.connections.entry(id).and_modify(|it| it.session = session);
    }

    /// `None` if there is no request, or it is blocked.
    fn answer_first(
        &mut self,
        id: ConnectionId,
        host: Host,
        session: &mut Session,
    ) -> Option<Vec<Value>> {
        loop {
            if let Some((wanted, until)) = session.waiting {
                let confirmed = self.servers[&host].replicas_at(session.offset);
                if confirmed < wanted && self.now < until {
                    return None;
                }
                session.waiting = None;
                session.replies.push(Value::Int(confirmed as i64));
            }
            let engine = self.servers.get_mut(&host).map(|server| &mut server.engine);
            let command = match (session.inbox.front_mut()?, engine) {
                (Request::Commands(commands), _) => commands.pop_front(),
                (Request::Subscribe(channel), Some(engine)) => {
                    engine.subscribe(id, channel);
                    None
                }
                (Request::Unsubscribe(channel), Some(engine)) => {
                    engine.unsubscribe(id, |it| it == channel);
                    None
                }
                (Request::Goodbye, _) => {
                    self.close(id);
                    return None;
                }
                _ => None,
            };
            let Some(command) = command else { return Some(std::mem::take(&mut session.replies)) };
            let reply = self.run_command(id, host, session, &command);
            session.replies.extend(reply);
        }
    }

    /// `None` if it blocks.
    fn run_command(
        &mut self,
        id: ConnectionId,
        host: Host,
        session: &mut Session,
        command: &Command,
    ) -> Option<Value> {
        let words: Vec<&[u8]> =
            [command.name().as_bytes()].into_iter().chain(command.arguments()).collect();
        let Some(server) = self.servers.get(&host) else {
            let reply = self.ask_sentinel(host, &words);
            self.trace(id, &words, &reply);
            return Some(reply);
        };
        let (is_asking, offset_before) =
            (std::mem::take(&mut session.is_asking), server.stream.offset);
        let number = |word: &[u8]| str::from_utf8(word).ok().and_then(|it| it.parse::<u64>().ok());
        let reply = match words[..] {
            [b"INFO", b"commandstats"] => text(self.command_statistics(host)),
            [b"INFO", ..] => text(self.info(host)),
            [b"CLIENT", b"INFO"] => {
                let ip =
                    if self.deployment.is_behind_nat { "192.168.0.2".into() } else { ip_of(host) };
                text(format!("id={id} laddr={ip}:6379 db=0\n"))
            }
            [b"TIME"] => self.run_in_engine(host, &words),
            _ if server.is_loading => {
                Value::Error("LOADING Redis is loading the dataset in memory".into())
            }
            [b"OBJECT", b"IDLETIME", key] => server.idle_time(key, self.now),
            [b"ASKING"] => {
                session.is_asking = true;
                text("OK")
            }
            [b"CLUSTER", b"SLOTS"] if server.cluster.is_some() => self.cluster_slots(host),
            [b"CLUSTER", b"INFO"] if server.cluster.is_some() => self.cluster_info(host),
            [b"CLUSTER", b"NODES"] if server.cluster.is_some() => self.cluster_nodes(host),
            [b"WAIT", ..] if server.upstream.is_some() => {
                Value::Error("ERR WAIT cannot be used with replica instances.".into())
            }
            [b"WAIT", wanted, timeout] => {
                let timeout = Duration::from_millis(number(timeout)?);
                session.waiting = Some((number(wanted)? as usize, self.now + timeout));
                self.ask_for_acks(host);
                self.after(timeout, move |world| world.serve(id));
                return None;
            }
            _ => match self.redirect(host, &words, is_asking) {
                Some(redirect) => Value::Error(redirect),
                None => self.run_in_engine(host, &words),
            },
        };
        self.trace(id, &words, &reply);
        let offset = self.servers[&host].stream.offset;
        if offset != offset_before || !self.deployment.waits_only_for_own_writes {
            session.offset = offset;
        }
        Some(reply)
    }

    pub fn run_in_engine(&mut self, host: Host, words: &[&[u8]]) -> Value {
        let now = self.now;
        let server = self.server(host);
        let reply = server.engine.run(server.clock(now), words);
        for message in server.engine.take_messages() {
            self.reply(message.to, Inbound::Message(message.channel, message.payload));
        }
        self.propagate(host);
        reply
    }
}
