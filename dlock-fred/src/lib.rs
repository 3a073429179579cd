//! dlock's connections on the fred client.
//!
//! Each connection is a centralized client with no reconnect policy. fred's Cluster client can
//! hand a reply to the wrong caller while a slot moves, and any policy makes it re-send scripts.

mod connection;
mod tls;

use std::fmt;
use std::sync::Arc;

use async_compat::CompatExt;
use dlock_core::backend::{Backend, Connection, Events};
use dlock_core::target::{Address, Certificates, Credentials, Discovery, Endpoint, Target};
use dlock_core::{CredentialsProvider, Error, Result, Runtime};
use fred::types::RespVersion;
use fred::types::config::{Config, Server, ServerConfig};
use futures::FutureExt;
use futures::future::BoxFuture;

/// The fred backend.
#[derive(Clone, Default)]
pub struct Fred {
    /// Where TLS settings and a provider of credentials come from.
    template: Config,
}

impl Fred {
    /// A backend that uses these certificates where an endpoint asks for TLS.
    pub fn with_certificates(certificates: &Certificates) -> Result<Self> {
        Ok(Self { template: tls::with_certificates(Config::default(), certificates)? })
    }

    /// A backend with the application's own TLS settings, and the deployment that they name.
    pub fn from_config(config: Config) -> Result<(Self, Target)> {
        let tcp = |server: &Server| Address::Tcp(server.host.to_string(), server.port);
        let mut seeds: Vec<_> = config.server.hosts().iter().map(tcp).collect();
        let discovery = match config.server.clone() {
            ServerConfig::Centralized { .. } => Discovery::Direct,
            ServerConfig::Clustered { .. } => Discovery::Cluster,
            ServerConfig::Sentinel { service_name, username, password, .. } => {
                Discovery::Sentinel {
                    service: service_name,
                    credentials: Credentials { username, password },
                }
            }
            #[cfg(unix)]
            ServerConfig::Unix { path } => {
                seeds = vec![Address::Unix(path)];
                Discovery::Direct
            }
        };
        if seeds.is_empty() {
            return Err(Error::BadInput("the fred configuration names no server".into()));
        }
        let endpoint = Endpoint {
            address: seeds.remove(0),
            credentials: Credentials {
                username: config.username.clone(),
                password: config.password.clone(),
            },
            database: config.database.unwrap_or(0).into(),
            tls: config.uses_tls(),
        };
        Ok((Self { template: config }, Target { endpoint, more_seeds: seeds, discovery }))
    }

    fn config_for(&self, endpoint: &Endpoint, tls_name: Option<&str>) -> Result<Config> {
        let Endpoint { address, credentials, database, tls } = endpoint.clone();
        let database = u8::try_from(database).map_err(|_| {
            Error::BadInput(format!("fred cannot select database {database}").into())
        })?;
        let mut config = self.template.clone();
        config.server = match address {
            Address::Tcp(host, port) => {
                ServerConfig::Centralized { server: tls::server(host, port, tls_name) }
            }
            #[cfg(unix)]
            Address::Unix(path) => ServerConfig::Unix { path },
            #[cfg(not(unix))]
            Address::Unix(_) => {
                return Err(Error::BadInput("this system has no unix sockets".into()));
            }
        };
        config.username = credentials.username.as_deref().map(inline_word);
        config.password = credentials.password.as_deref().map(inline_word);
        // The core has asked it. fred would also give it a task that outlives the connection.
        config.credential_provider = None;
        (config.version, config.fail_fast) = (RespVersion::RESP3, true);
        config.database = (database > 0).then_some(database);
        if tls && !config.uses_tls() {
            return tls::with_certificates(config, &Certificates::default());
        }
        Ok(config)
    }

    fn dial(
        &self,
        endpoint: &Endpoint,
        tls_name: Option<&str>,
        runtime: Arc<dyn Runtime>,
        events: Events,
    ) -> BoxFuture<'static, Result<Box<dyn Connection>>> {
        let config = self.config_for(endpoint, tls_name);
        async move { Ok(Box::new(connection::open(config?, &*runtime, events).await?) as _) }
            .boxed()
    }
}

/// fred sends `HELLO` as an inline command and quotes nothing, so a space would split a password
/// and a line break would start another command.
fn inline_word(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => char::from(byte).into(),
        _ => format!("\\x{byte:02x}"),
    };
    format!("\"{}\"", text.bytes().map(escape).collect::<String>())
}

impl Backend for Fred {
    fn connect(
        &self,
        endpoint: &Endpoint,
        runtime: Arc<dyn Runtime>,
        events: Events,
    ) -> BoxFuture<'static, Result<Box<dyn Connection>>> {
        self.dial(endpoint, None, runtime, events)
    }

    fn connect_as(
        &self,
        endpoint: &Endpoint,
        tls_name: &str,
        runtime: Arc<dyn Runtime>,
        events: Events,
    ) -> BoxFuture<'static, Result<Box<dyn Connection>>> {
        self.dial(endpoint, Some(tls_name), runtime, events)
    }

    fn credentials(&self) -> Option<CredentialsProvider> {
        let provider = self.template.credential_provider.clone()?;
        Some(CredentialsProvider::for_each_server(move |address| {
            let server = match address {
                Address::Tcp(host, port) => Some(Server::new(host, *port)),
                Address::Unix(_) => None,
            };
            let provider = provider.clone();
            async move {
                let (username, password) = provider.fetch(server.as_ref()).compat().await?;
                Ok(Credentials { username, password })
            }
        }))
    }
}

/// fred's own `Debug` prints the password.
impl fmt::Debug for Fred {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fred").finish_non_exhaustive()
    }
}
