//! A client's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;

use crate::limits::{self, check};
use crate::protocol::keys;
use crate::target::{Address, AddressMap, Credentials};
use crate::{Error, Result};

/// A client's settings. The facade's builder documents and sets each of them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The start of every key and channel.
    pub prefix: String,
    /// How long a hold lasts with no renewal.
    pub lease: Duration,
    /// How long to try to reach a server.
    pub connect_timeout: Duration,
    /// How long to wait for one reply.
    pub response_timeout: Duration,
    /// How long a caller that is already waiting rides out an outage.
    pub outage_tolerance: Duration,
    /// How long a hold can be trusted after the last contact with its server.
    pub horizon: Duration,
    /// How many replicas each grant and renewal waits for.
    pub replicas: Option<u32>,
    /// Whether the user vouches that the server does not evict keys.
    pub assume_no_eviction: bool,
    /// Whether the user accepts two holders, on a server that may evict a lock.
    pub accept_eviction: bool,
    /// Whether the user vouches that the server has every write after a restart.
    pub assume_fsync_always: bool,
    /// Gives each name its label `group` in metrics.
    pub grouping: Option<Grouping>,
    /// Is asked before each connection to a data server.
    pub credentials: Option<CredentialsProvider>,
    /// Is asked before each connection to a Sentinel.
    pub sentinel_credentials: Option<CredentialsProvider>,
    /// Where to dial in place of the addresses that servers announce.
    pub address_map: AddressMap,
}

/// Why a provider has no credentials to give. Its text becomes part of dlock's error.
pub type ProviderError = Box<dyn std::error::Error + Send + Sync>;

type Providing = BoxFuture<'static, Result<Credentials, ProviderError>>;

/// A function that gives the credentials for a new connection.
#[derive(Clone)]
pub struct CredentialsProvider(pub(crate) Arc<dyn Fn(&Address) -> Providing + Send + Sync>);

impl CredentialsProvider {
    /// Wraps an async function.
    pub fn new<F>(provide: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, ProviderError>> + Send + 'static,
    {
        Self::for_each_server(move |_| provide())
    }

    /// Wraps one that is told which server the connection is to.
    pub fn for_each_server<F>(provide: impl Fn(&Address) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, ProviderError>> + Send + 'static,
    {
        Self(Arc::new(move |server| Box::pin(provide(server))))
    }
}

impl fmt::Debug for CredentialsProvider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("CredentialsProvider")
    }
}

/// A function from a lock's name to its group.
#[derive(Clone)]
pub struct Grouping(pub Arc<dyn Fn(&str) -> String + Send + Sync>);

impl fmt::Debug for Grouping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("Grouping")
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            prefix: "dlock:".into(),
            lease: Duration::from_secs(30),
            connect_timeout: Duration::from_secs(3),
            response_timeout: Duration::from_secs(2),
            outage_tolerance: Duration::from_secs(45),
            horizon: Duration::from_secs(30),
            replicas: None,
            assume_no_eviction: false,
            accept_eviction: false,
            assume_fsync_always: false,
            grouping: None,
            credentials: None,
            sentinel_credentials: None,
            address_map: AddressMap::default(),
        }
    }
}

impl Settings {
    pub(crate) fn check(&self) -> Result<()> {
        check("the prefix's length in bytes", self.prefix.len(), limits::LABEL_BYTES)?;
        check("the lease", self.lease, limits::LEASE)?;
        check("the horizon", self.horizon, limits::HORIZON)?;
        check("the connect timeout", self.connect_timeout, limits::TIMEOUT)?;
        check("the response timeout", self.response_timeout, limits::TIMEOUT)?;
        if self.prefix.contains('{') && keys::hash_tag(&self.prefix).is_none() {
            return Err(Error::bad_input("a { in the prefix must open a whole tag, as in {shop}:"));
        }
        Ok(())
    }
}
