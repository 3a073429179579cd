//! A loopback proxy that injects faults.

mod disguise;
mod link;
mod replies;
mod request;
mod requests;
mod resp;
mod rule;
mod state;

use std::{
    collections::BTreeMap,
    fmt,
    net::{Ipv4Addr, TcpListener, TcpStream},
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::Mutex;

use link::Link;
pub use request::Request;
pub use rule::{Fault, Rule, Then};
use state::{Mode, PendingRule, State};

use crate::Result;

/// Stands between clients and one server, and loses, delays or repeats what passes.
///
/// It follows pipelined RESP2 and RESP3 on any number of connections. It cannot see into TLS or a
/// replication stream: there, only latency and the faults on whole connections apply.
///
/// ```
/// use dlock_testkit::{Fault, Proxy, Server, Then, redis};
///
/// let server = Server::start()?;
/// let proxy = Proxy::start(server.port())?;
/// let mut client = redis::Client::open(proxy.url())?.get_connection()?;
///
/// proxy.on_next(|request| request.name() == "INCR", Fault::DropReply(Then::Close));
/// assert!(redis::cmd("INCR").arg("orders").exec(&mut client).is_err());
/// assert_eq!(server.query::<u32>(&["GET", "orders"])?, 1);
/// # Ok::<(), dlock_testkit::Error>(())
/// ```
pub struct Proxy {
    port: u16,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    /// Listens on a free loopback port, and forwards to `server_port` on loopback.
    pub fn start(server_port: u16) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        // The default backlog of 128 would stall a burst of clients for a second.
        socket2::SockRef::from(&listener).listen(4096)?;
        let port = listener.local_addr()?.port();
        let state = Arc::new(Mutex::new(State { server_port, ..State::default() }));
        let shared = state.clone();
        thread::Builder::new().name("proxy".into()).spawn(move || accept(&listener, &shared))?;
        Ok(Self { port, state })
    }

    /// A plain `redis://` URL for clients, with no password.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// The port on 127.0.0.1 that clients connect to.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Closes the present connections. New ones are not affected.
    pub fn cut(&self) {
        self.state.lock().close_links(|_| true);
    }

    /// Closes the present connections, and each new one as it arrives, until [`heal`](Self::heal).
    pub fn refuse(&self) {
        self.close_all_and_enter(Mode::Refuse);
    }

    /// Swallows everything in both directions, hang-ups and new connections included, until
    /// [`heal`](Self::heal).
    pub fn blackhole(&self) {
        self.state.lock().mode = Mode::Blackhole;
    }

    /// Ends [`refuse`](Self::refuse) and [`blackhole`](Self::blackhole), and closes the connections
    /// that lost something. Latency, rules and the other switches stay as they are.
    pub fn heal(&self) {
        let mut state = self.state.lock();
        state.mode = Mode::Forward;
        state.close_links(Link::is_silent);
    }

    /// Closes the present connections and sends new ones to another server, as a moved IP address does.
    pub fn redirect(&self, server_port: u16) {
        self.redirect_new(server_port);
        self.cut();
    }

    /// Sends new connections to another server and leaves the present ones, as a moved DNS name does.
    pub fn redirect_new(&self, server_port: u16) {
        self.state.lock().server_port = server_port;
    }

    /// Adds `latency` to every round trip, all of it on the way from the server to the client.
    /// Pipelined requests wait side by side.
    pub fn set_latency(&self, latency: Duration) {
        self.state.lock().latency = latency;
    }

    /// Sets whether published messages are lost. Subscriptions are still confirmed.
    pub fn drop_pushes(&self, enabled: bool) {
        self.state.lock().drop_pushes = enabled;
    }

    /// Sets whether every script call that no rule matches gets [`Fault::Repeat`].
    pub fn repeat_scripts(&self, enabled: bool) {
        self.state.lock().repeat_scripts = enabled;
    }

    /// Applies `fault` to the next request, on any connection, that `matches` accepts.
    ///
    /// A request fires only the oldest rule that it matches. `matches` must not call this proxy.
    pub fn on_next(
        &self,
        matches: impl Fn(&Request) -> bool + Send + 'static,
        fault: Fault,
    ) -> Rule {
        let handle = Rule::default();
        let rule = PendingRule { matches: Box::new(matches), fault, handle: handle.clone() };
        self.state.lock().rules.push(rule);
        handle
    }

    /// Applies `fault` to the next script call.
    ///
    /// That may be an `EVALSHA` of a script that the server lacks, so run the script once before.
    pub fn on_next_script(&self, fault: Fault) -> Rule {
        self.on_next(Request::is_script, fault)
    }

    /// Calls off the rules that have not fired.
    pub fn clear_rules(&self) {
        self.state.lock().rules.clear();
    }

    /// How many requests clients have sent, by upper-case command name. Duplicates that the proxy
    /// made, and what a silent connection swallowed, do not count.
    pub fn requests(&self) -> BTreeMap<String, u64> {
        self.state.lock().requests.clone()
    }

    /// How many of the [`requests`](Self::requests) were this command, in any case.
    pub fn count(&self, command: &str) -> u64 {
        self.state.lock().requests.get(&command.to_ascii_uppercase()).copied().unwrap_or(0)
    }

    /// How many of the [`requests`](Self::requests) were script calls.
    pub fn script_calls(&self) -> u64 {
        ["EVAL", "EVALSHA", "EVAL_RO", "EVALSHA_RO"].iter().map(|name| self.count(name)).sum()
    }

    /// The [`script_calls`](Self::script_calls) to one server, less those of heartbeats, which
    /// depend on how long a test takes.
    pub fn lock_calls(&self) -> u64 {
        self.state.lock().lock_calls
    }

    /// Starts counting requests from zero.
    pub fn reset_counts(&self) {
        let mut state = self.state.lock();
        state.requests.clear();
        state.lock_calls = 0;
    }

    /// How many connections clients have open.
    pub fn open_connections(&self) -> usize {
        self.state.lock().links.iter().filter(|link| link.has_client()).count()
    }

    fn close_all_and_enter(&self, mode: Mode) {
        let mut state = self.state.lock();
        state.mode = mode;
        state.close_links(|_| true);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.close_all_and_enter(Mode::Stopped);
        // Only a connection wakes the thread that accepts them.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Proxy").field("port", &self.port).finish_non_exhaustive()
    }
}

fn accept(listener: &TcpListener, state: &Arc<Mutex<State>>) {
    for client in listener.incoming().take_while(|_| state.lock().mode != Mode::Stopped).flatten() {
        let state = state.clone();
        thread::spawn(move || Link::serve(client, &state));
    }
}
