//! Makes a client from a backend and a runtime.

use std::sync::Arc;

use crate::backend::Backend;
use crate::driver::{Driver, Servers};
use crate::target::{Discovery, Target};
use crate::{Client, Error, Result, Runtime, Settings};

/// Everything that a client is made of, but for its servers.
#[derive(Clone)]
pub struct Connector {
    /// The client's settings.
    pub settings: Settings,
    /// What opens its connections.
    pub backend: Arc<dyn Backend>,
    /// Where its acquires and releases run. The watchdog gets a dedicated one of the same kind.
    pub runtime: Arc<dyn Runtime>,
}

impl Connector {
    /// A client for one deployment, which connects in the background.
    pub fn start(self, target: Target) -> Result<Client> {
        self.start_on(Servers::One(target))
    }

    /// The same for the independent servers of a quorum.
    pub fn start_quorum(self, targets: Vec<Target>) -> Result<Client> {
        if targets.len() < 3 {
            let count = targets.len();
            return Err(Error::bad_input(format!(
                "a quorum needs at least 3 servers, not {count}"
            )));
        }
        for (index, Target { endpoint, discovery, .. }) in targets.iter().enumerate() {
            let address = &endpoint.address;
            if *discovery != Discovery::Direct {
                return Err(Error::bad_input(format!(
                    "{address} in a quorum must be a plain server"
                )));
            } else if targets[..index].iter().any(|other| other.endpoint.address == *address) {
                return Err(Error::bad_input(format!(
                    "the quorum lists the same server twice: {address}"
                )));
            }
        }
        self.start_on(Servers::Quorum(targets.into_iter().map(|it| it.endpoint).collect()))
    }

    fn start_on(self, servers: Servers) -> Result<Client> {
        let Self { mut settings, backend, runtime } = self;
        settings.check()?;
        settings.credentials = settings.credentials.or(backend.credentials());
        if let Servers::One(Target { discovery: Discovery::Sentinel { credentials, .. }, .. }) =
            &servers
            && credentials.password.is_none()
        {
            settings.sentinel_credentials = settings.sentinel_credentials.or(backend.credentials());
        }
        Ok(Client::new(Driver::start(servers, settings, backend, runtime)?))
    }
}
