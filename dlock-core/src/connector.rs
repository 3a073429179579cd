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
    /// Connects to one deployment, and checks that it is safe.
    pub async fn connect(self, target: Target) -> Result<Client> {
        let client = self.start(Servers::One(target.clone())).await?;
        if target.discovery == Discovery::Direct && client.driver().has_found_cluster().await {
            return self
                .start(Servers::One(Target { discovery: Discovery::Cluster, ..target }))
                .await;
        }
        Ok(client)
    }

    /// Connects to the independent servers of a quorum, and checks that they are safe.
    pub async fn connect_quorum(self, targets: Vec<Target>) -> Result<Client> {
        if targets.len() < 3 {
            let count = targets.len();
            return Err(Error::BadInput(format!("a quorum needs at least 3 servers, not {count}")));
        }
        for (index, Target { endpoint, discovery, .. }) in targets.iter().enumerate() {
            let address = &endpoint.address;
            if *discovery != Discovery::Direct {
                return Err(Error::BadInput(format!(
                    "{address} in a quorum must be a plain server"
                )));
            } else if targets[..index].iter().any(|other| other.endpoint.address == *address) {
                return Err(Error::BadInput(format!(
                    "the quorum lists the same server twice: {address}"
                )));
            }
        }
        self.start(Servers::Quorum(targets.into_iter().map(|it| it.endpoint).collect())).await
    }

    async fn start(&self, servers: Servers) -> Result<Client> {
        let Self { settings, backend, runtime } = self.clone();
        settings.check()?;
        let client = Client::new(Driver::start(servers, settings, backend, runtime)?);
        client.driver().connect_to_servers().await?;
        Ok(client)
    }
}
