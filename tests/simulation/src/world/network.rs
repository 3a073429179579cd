//! TCP connections, and what can come between two hosts.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use dlock::Value;
use dlock::extend::{Address, Channel, Command};
use dlock_workload::clock::{Time, some_millis};
use futures::channel::mpsc::UnboundedSender;

use super::commands::Session;
use super::{Host, State, World};
use crate::executor::Thread;

pub type ConnectionId = u64;

#[derive(Clone)]
pub enum Request {
    Hello,
    Commands(VecDeque<Command>),
    Subscribe(Channel),
    Unsubscribe(Channel),
    Goodbye,
}

pub enum Inbound {
    Replies(Vec<Value>),
    Message(String, Vec<u8>),
    Reset,
}

/// Something wrong with the way from one host to another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Impairment {
    /// Nothing passes. TCP delivers it once this ends.
    Cut,
    Delay(Duration),
    /// Some packets are lost, and hold up their own connection for up to this long.
    Loss(Duration),
    DropsMessages,
    /// Some replies are lost with their connection, after the request has run.
    BreaksAtReply,
    /// Some requests arrive a second time, as through a proxy that retries.
    Repeats,
}

/// From, to, and what.
type LinkImpairment = (Host, Host, Impairment);

/// Kept by link, since a storm that replaces replicas ends up partitioning hundreds of hosts.
#[derive(Default)]
pub struct Impairments(BTreeMap<(Host, Host), Vec<Impairment>>);

impl Impairments {
    pub fn push(&mut self, (from, to, impairment): LinkImpairment) {
        self.0.entry((from, to)).or_default().push(impairment);
    }

    pub fn extend(&mut self, added: impl IntoIterator<Item = LinkImpairment>) {
        added.into_iter().for_each(|it| self.push(it));
    }

    /// Removes one, so that the same impairment by another fault stays.
    pub fn remove(&mut self, (from, to, impairment): LinkImpairment) {
        if let Some(all) = self.0.get_mut(&(from, to)) {
            _ = all.iter().position(|&it| it == impairment).map(|at| all.remove(at));
        }
    }

    pub fn retain(&mut self, keeps: impl Fn(&LinkImpairment) -> bool) {
        for (&(from, to), all) in &mut self.0 {
            all.retain(|&it| keeps(&(from, to, it)));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.values().all(Vec::is_empty)
    }

    fn on(&self, from: Host, to: Host) -> &[Impairment] {
        self.0.get(&(from, to)).map_or(&[], Vec::as_slice)
    }
}

#[derive(Default)]
pub struct Network {
    pub(super) connections: BTreeMap<ConnectionId, Connection>,
    pub impairments: Impairments,
    /// Whose request was repeated while the original was still on its way, and when.
    pub overtaken: Vec<(Host, Time)>,
}

pub(super) struct Connection {
    pub(super) client: Host,
    pub(super) server: Host,
    /// The run of the server that accepted it.
    run: Option<u64>,
    /// `None` once the client has let go of it.
    reader: Option<UnboundedSender<Inbound>>,
    requests: Pipe<Request>,
    replies: Pipe<Inbound>,
    /// Nothing passes any more, and nobody is told.
    is_dead: bool,
    pub(super) session: Session,
}

/// What is on its way in one direction, in order, and when each may arrive.
struct Pipe<T> {
    packets: VecDeque<(Time, T)>,
    is_moving: bool,
}

impl<T> Pipe<T> {
    fn new() -> Self {
        Self { packets: VecDeque::new(), is_moving: false }
    }

    /// Returns whether a delivery has to be scheduled.
    fn push(&mut self, arrives: Time, packet: T) -> bool {
        self.packets.push_back((arrives, packet));
        !std::mem::replace(&mut self.is_moving, true)
    }

    /// The next packet if it has arrived, or else how long until it does, if there is one.
    fn pop(&mut self, now: Time) -> Result<T, Option<Duration>> {
        let wait = self.packets.front().map(|(arrives, _)| *arrives - now);
        self.is_moving = wait.is_some();
        self.packets.pop_front_if(|(arrives, _)| *arrives <= now).map(|(_, it)| it).ok_or(wait)
    }
}

impl World {
    pub fn reaches(&self, from: Host, to: Host) -> bool {
        !self.network.impairments.on(from, to).contains(&Impairment::Cut)
    }

    /// Whether two running processes could exchange a request and a reply now.
    pub fn can_talk(&self, a: Host, b: Host) -> bool {
        self.is_running(a) && self.is_running(b) && self.reaches(a, b) && self.reaches(b, a)
    }

    pub(super) fn latency(&mut self, from: Host, to: Host) -> Duration {
        let mut latency = self.deployment.latency.mul_f64(0.5 + self.random.f64());
        for &impairment in self.network.impairments.on(from, to) {
            match impairment {
                Impairment::Delay(delay) => latency += delay,
                Impairment::Loss(most) if self.random.u8(..4) == 0 => {
                    latency += most.mul_f64(self.random.f64())
                }
                _ => {}
            }
        }
        latency
    }

    pub fn connect(
        &mut self,
        from: Thread,
        to: &Address,
        reader: UnboundedSender<Inbound>,
    ) -> ConnectionId {
        // Nothing listens on port 0.
        let leads_nowhere = matches!(to, Address::Tcp(_, 0));
        let server = if leads_nowhere { from.host } else { self.resolve(from.host, to) };
        // A process that has crashed is still being dropped, and must not be heard.
        let is_dead = self.processes[from.host].run != from.run || !self.is_up(from.host);
        let id = self.open(from.host, server, Some(reader));
        self.network.connections.entry(id).and_modify(|it| it.is_dead = is_dead || leads_nowhere);
        id
    }

    fn open(
        &mut self,
        client: Host,
        server: Host,
        reader: Option<UnboundedSender<Inbound>>,
    ) -> ConnectionId {
        let (id, requests, replies) = (self.fresh_number(), Pipe::new(), Pipe::new());
        let session = Session::default();
        let connection = Connection {
            client,
            server,
            run: None,
            reader,
            requests,
            replies,
            is_dead: false,
            session,
        };
        self.network.connections.insert(id, connection);
        id
    }

    pub fn send(&mut self, id: ConnectionId, request: Request) {
        let Some(&Connection { client, server, is_dead: false, .. }) =
            self.network.connections.get(&id)
        else {
            return;
        };
        if !self.is_up(client) {
            return;
        }
        let repeats = self.network.impairments.on(client, server).contains(&Impairment::Repeats);
        if repeats && matches!(request, Request::Commands(_)) && self.random.u8(..4) == 0 {
            let (copy, run) = (request.clone(), self.processes[server].run);
            self.after_some(50..5000, move |world| {
                if world.processes[server].run == run {
                    let original = world.network.connections.get(&id);
                    if original.is_some_and(|it| !it.requests.packets.is_empty()) {
                        world.network.overtaken.push((client, world.now));
                    }
                    let id = world.open(client, server, None);
                    [Request::Hello, copy, Request::Goodbye]
                        .into_iter()
                        .for_each(|it| world.transmit(id, it));
                }
            });
        }
        self.transmit(id, request);
    }

    fn transmit(&mut self, id: ConnectionId, request: Request) {
        let Some(&Connection { client, server, .. }) = self.network.connections.get(&id) else {
            return;
        };
        let (latency, now) = (self.latency(client, server), self.now);
        if self
            .network
            .connections
            .get_mut(&id)
            .is_some_and(|it| it.requests.push(now + latency, request))
        {
            self.after(latency, move |world| world.deliver_requests(id));
        }
    }

    /// What the client has sent still arrives.
    pub fn hang_up(&mut self, id: ConnectionId) {
        match self.network.connections.get_mut(&id) {
            Some(connection) if !connection.is_dead => {
                connection.reader = None;
                self.transmit(id, Request::Goodbye);
            }
            _ => self.close(id),
        }
    }

    pub(super) fn close(&mut self, id: ConnectionId) {
        let closed = self.network.connections.remove(&id);
        if let Some(server) = closed.and_then(|it| self.servers.get_mut(&it.server)) {
            server.engine.unsubscribe(id, |_| true);
        }
    }

    fn deliver_requests(&mut self, id: ConnectionId) {
        while let Some(connection) = self.network.connections.get(&id).filter(|it| !it.is_dead) {
            let (process, server) = (&self.processes[connection.server], connection.server);
            let is_stalled =
                process.state == State::Off || process.state == State::Up && process.pauses > 0;
            if is_stalled || !self.reaches(connection.client, server) {
                return self.after_some(50..400, move |world| world.deliver_requests(id));
            }
            let (is_up, run) = (process.state == State::Up, process.run);
            let Some(connection) = self.network.connections.get_mut(&id) else { return };
            let request = match connection.requests.pop(self.now) {
                Ok(request) => request,
                Err(Some(wait)) => {
                    return self.after(wait, move |world| world.deliver_requests(id));
                }
                Err(None) => return,
            };
            if is_up && *connection.run.get_or_insert(run) == run {
                self.receive(id, request);
            } else if matches!(request, Request::Goodbye) {
                self.close(id);
            } else {
                self.reset(id);
            }
        }
    }

    pub(super) fn reply(&mut self, id: ConnectionId, packet: Inbound) {
        let Some(&Connection { client, server, .. }) = self.network.connections.get(&id) else {
            return;
        };
        if matches!(packet, Inbound::Message(..))
            && self.network.impairments.on(server, client).contains(&Impairment::DropsMessages)
        {
            return;
        }
        let breaks =
            self.network.impairments.on(server, client).contains(&Impairment::BreaksAtReply);
        if breaks && matches!(packet, Inbound::Replies(_)) && self.random.u8(..16) == 0 {
            return self.after(Duration::ZERO, move |world| world.reset_and_lose_replies(id));
        }
        let (latency, now) = (self.latency(server, client), self.now);
        if self
            .network
            .connections
            .get_mut(&id)
            .is_some_and(|it| it.replies.push(now + latency, packet))
        {
            self.after(latency, move |world| world.deliver_replies(id));
        }
    }

    fn deliver_replies(&mut self, id: ConnectionId) {
        while let Some(connection) = self.network.connections.get(&id).filter(|it| !it.is_dead) {
            if !self.reaches(connection.server, connection.client) {
                return self.after_some(50..400, move |world| world.deliver_replies(id));
            }
            let Some(connection) = self.network.connections.get_mut(&id) else { return };
            match connection.replies.pop(self.now) {
                Ok(packet) => drop(connection.reader.as_ref().map(|it| it.unbounded_send(packet))),
                Err(Some(wait)) => return self.after(wait, move |world| world.deliver_replies(id)),
                Err(None) => return,
            }
        }
    }

    /// Closes the server's end, and tells the client.
    fn reset(&mut self, id: ConnectionId) {
        let Some(connection) = self.network.connections.get_mut(&id) else { return };
        // No process has this number, so whatever else arrives is refused.
        (connection.run, connection.session) = (Some(0), Session::default());
        if let Some(server) = self.servers.get_mut(&connection.server) {
            server.engine.unsubscribe(id, |_| true);
        }
        self.reply(id, Inbound::Reset);
    }

    fn connections_of(&self, host: Host) -> Vec<ConnectionId> {
        let all = self.network.connections.iter();
        all.filter(|(_, it)| it.client == host || it.server == host).map(|(id, _)| *id).collect()
    }

    pub fn reset_connections(&mut self, host: Host) {
        self.connections_of(host).into_iter().for_each(|id| self.reset(id));
    }

    /// As a proxy does that breaks: each has lost a request or a reply, if one was on its way.
    pub fn reset_some_connections(&mut self, host: Host) {
        for id in self.connections_of(host) {
            if self.random.bool() {
                self.reset_and_lose_replies(id);
            }
        }
    }

    fn reset_and_lose_replies(&mut self, id: ConnectionId) {
        self.network.connections.entry(id).and_modify(|it| it.replies.packets.clear());
        self.reset(id);
    }

    /// As a firewall does that has forgotten them.
    pub fn silence_some_connections(&mut self, host: Host) {
        for id in self.connections_of(host) {
            let is_struck = self.random.bool();
            self.network.connections.entry(id).and_modify(|it| it.is_dead |= is_struck);
        }
    }

    pub fn some_time(&mut self, millis: std::ops::Range<u64>) -> Duration {
        some_millis(&mut self.random, millis)
    }
}
