//! Opens connections: where to, under which TLS name, and with which credentials.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;

use super::Connection;
use super::login::Login;
use crate::backend::{self, Backend, Event, Events};
use crate::error::Reason;
use crate::runtime::until;
use crate::target::{Address, AddressMap, Credentials, Endpoint};
use crate::{Error, Result, Runtime, Settings};

pub(crate) struct Dialer {
    backend: Arc<dyn Backend>,
    connect_timeout: Duration,
    response_timeout: Duration,
    login: Option<Login>,
    sentinel_login: Option<Login>,
    address_map: AddressMap,
    /// The addresses that the user gave. Every other one was announced by a server.
    seeds: Vec<Address>,
    /// The last name that worked in place of a server's own, which saves a failed handshake.
    tls_name: Mutex<Option<String>>,
}

impl Dialer {
    pub(crate) fn new(
        backend: Arc<dyn Backend>,
        foreground: &Arc<dyn Runtime>,
        settings: &Settings,
        seeds: Vec<Address>,
        is_quorum: bool,
    ) -> Self {
        let login = |provider| {
            Login::new(provider, foreground.clone(), settings.connect_timeout, is_quorum)
        };
        Self {
            backend,
            connect_timeout: settings.connect_timeout,
            response_timeout: settings.response_timeout,
            login: settings.credentials.clone().map(login),
            sentinel_login: settings.sentinel_credentials.clone().map(login),
            address_map: settings.address_map.clone(),
            seeds,
            tls_name: Mutex::default(),
        }
    }

    /// `events` hears of a close only if the connection did not end by our own doing.
    pub(crate) async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        endpoint: &Endpoint,
        events: impl Fn(Event<'_>) + Send + Sync + 'static,
    ) -> Result<Connection> {
        self.log_in(runtime, endpoint, self.login.as_ref(), Arc::new(events)).await
    }

    pub(crate) async fn connect_to_sentinel(
        &self,
        runtime: &Arc<dyn Runtime>,
        endpoint: &Endpoint,
    ) -> Result<Connection> {
        self.log_in(runtime, endpoint, self.sentinel_login.as_ref(), Arc::new(|_| {})).await
    }

    async fn log_in(
        &self,
        runtime: &Arc<dyn Runtime>,
        endpoint: &Endpoint,
        login: Option<&Login>,
        events: Events,
    ) -> Result<Connection> {
        let announced = &endpoint.address;
        let dialed = endpoint.at(self.address_map.resolve(announced));
        if dialed.address.port() == Some(0) {
            let cause = format!("{announced}: no address is known for this server");
            return Err(Error::unreachable(Reason::NotReady, cause));
        }
        let Some(login) = login else { return self.open(runtime, announced, dialed, events).await };
        let open = |provided| {
            let mut dialed = dialed.clone();
            dialed.credentials.override_with(provided);
            self.open(runtime, announced, dialed, events.clone())
        };
        login.open_with(&**runtime, &dialed.address, open).await
    }

    async fn open(
        &self,
        runtime: &Arc<dyn Runtime>,
        announced: &Address,
        dialed: Endpoint,
        events: Events,
    ) -> Result<Connection> {
        let limit = self.connect_timeout;
        let opening = self.open_under_any_name(runtime, announced, &dialed, events);
        let opened = until(runtime.sleep(limit), opening).await.unwrap_or_else(|| {
            Err(Error::unreachable(Reason::NoAnswer, format!("no connection within {limit:?}")))
        });
        let (connection, is_closed) = opened.map_err(|error| {
            error.map_cause(|cause| {
                let cause = explain(&cause, &dialed.credentials);
                match &dialed.address {
                    address if address == announced => format!("{announced}: {cause}"),
                    address => format!("{announced}, mapped to {address}: {cause}"),
                }
            })
        })?;
        let (address, timeout) = (announced.clone(), self.response_timeout);
        Ok(Connection::new(connection, address, timeout, runtime.clone(), is_closed))
    }

    async fn open_under_any_name(
        &self,
        runtime: &Arc<dyn Runtime>,
        announced: &Address,
        dialed: &Endpoint,
        events: Events,
    ) -> Result<(Box<dyn backend::Connection>, Arc<AtomicBool>)> {
        let mut first_error = None;
        for name in self.tls_names(announced, dialed) {
            let is_closed = Arc::new(AtomicBool::new(false));
            let (flag, events) = (Arc::downgrade(&is_closed), events.clone());
            let events: Events = Arc::new(move |event| match event {
                Event::Closed if flag.upgrade().is_none_or(|flag| flag.swap(true, SeqCst)) => {}
                event => events(event),
            });
            let is_own = dialed.address.host().is_none_or(|host| host == name);
            let opening = match is_own {
                true => self.backend.connect(dialed, runtime.clone(), events),
                false => self.backend.connect_as(dialed, name, runtime.clone(), events),
            };
            match opening.await {
                Ok(connection) => {
                    if !is_own {
                        *self.tls_name.lock() = Some(name.into());
                    }
                    return Ok((connection, is_closed));
                }
                Err(error) if error.reason() == Some(Reason::Certificate) => {
                    first_error.get_or_insert(error)
                }
                Err(error) => return Err(error),
            };
        }
        Err(first_error.unwrap_or_else(|| Error::Unreachable("it has no name".into())))
    }

    /// The names for which the server's certificate may be. Servers announce IP addresses, while
    /// their certificates often name only the host in the URL.
    fn tls_names<'a>(&'a self, announced: &'a Address, dialed: &'a Endpoint) -> Vec<&'a str> {
        let mut names = vec![dialed.address.host().unwrap_or_default()];
        if dialed.tls {
            let seeds = if self.seeds.contains(announced) { &[] } else { &self.seeds[..] };
            for host in [announced].into_iter().chain(seeds).filter_map(Address::host) {
                if !names.contains(&host) {
                    names.push(host);
                }
            }
            let last = self.tls_name.lock();
            names.sort_by_key(|name| Some(*name) != last.as_deref());
        }
        names
    }
}

/// Says what to do about a failed login, where the server's own words do not.
fn explain(cause: &str, credentials: &Credentials) -> String {
    // A server that does not know HELLO quotes its arguments.
    let cause = cause.split(", with args").next().unwrap_or_default();
    let lowercase = cause.to_lowercase();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| lowercase.contains(phrase));
    let has_only_a_user = credentials.username.is_some()
        && credentials.password.as_deref().unwrap_or_default().is_empty();
    if says(&["noproto"]) || says(&["hello"]) && says(&["unknown command", "support"]) {
        "it does not speak RESP3, which dlock needs. Use Redis 6.2 or later, or Valkey, with HELLO \
         allowed and no proxy in front that speaks only RESP2"
            .into()
    } else if has_only_a_user && says(&["wrongpass", "authentication"]) {
        format!(
            "{cause} (there is a user and no password; a password alone goes after a colon, as in \
             redis://:PASSWORD@HOST)"
        )
    } else if says(&["tls failed"]) && says(&["unknownissuer", "causedasendentity"]) {
        format!(
            "{cause} (to trust it, give its certificate or its authority's to .tls_root_ca(..))"
        )
    } else {
        cause.into()
    }
}
