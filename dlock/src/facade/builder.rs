//! Connecting.

use std::sync::Arc;
use std::time::Duration;

use dlock_core::target::{Certificates, Credentials, Discovery, Target};
use dlock_core::{Client, Connector, CredentialsProvider, Error, ProviderError, Result, Settings};

use super::blocking::Block;
use super::choices::Choice;
#[cfg(feature = "memory")]
use super::source::InMemory;
use super::{Backend, Runtime, Source};
use crate::extend;

/// Connects with the default settings. See [`Source`] for URLs.
///
/// ```no_run
/// # async fn example() -> dlock::Result<()> {
/// let locks = dlock::connect("redis://127.0.0.1").await?;
/// # Ok(()) }
/// ```
pub async fn connect(source: impl Into<Source>) -> Result<Client> {
    builder(source).connect().await
}

/// Starts a [`Builder`] for one deployment. See [`Source`] for URLs.
pub fn builder(source: impl Into<Source>) -> Builder {
    Builder::new(vec![source.into()], false)
}

/// Starts a [`Builder`] for RedLock over three or more independent servers, of which a majority
/// must grant each lock. A quorum offers the mutex and the multi-lock.
///
/// ```no_run
/// # async fn example() -> dlock::Result<()> {
/// let locks = dlock::quorum(["redis://a", "redis://b", "redis://c"]).connect().await?;
/// # Ok(()) }
/// ```
pub fn quorum(sources: impl IntoIterator<Item: Into<Source>>) -> Builder {
    Builder::new(sources.into_iter().map(Into::into).collect(), true)
}

/// A client's settings.
///
/// ```no_run
/// # async fn example() -> dlock::Result<()> {
/// let locks = dlock::builder("redis://127.0.0.1")
///     .lease(std::time::Duration::from_secs(10))
///     .prefix("shop:")
///     .connect()
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing connects until `connect` is awaited"]
pub struct Builder {
    sources: Vec<Source>,
    is_quorum: bool,
    settings: Settings,
    /// Apart from the settings, since a default must not override the URL.
    horizon: Option<Duration>,
    credentials: Credentials,
    sentinel_credentials: Credentials,
    mapped_addresses: Vec<(String, String)>,
    database: Option<u32>,
    certificates: Option<Certificates>,
    backend: Option<Choice<Backend, dyn extend::Backend>>,
    runtime: Option<Choice<Runtime, dyn extend::Runtime>>,
}

impl Builder {
    fn new(sources: Vec<Source>, is_quorum: bool) -> Self {
        Self {
            sources,
            is_quorum,
            settings: Settings::default(),
            horizon: None,
            credentials: Credentials::default(),
            sentinel_credentials: Credentials::default(),
            mapped_addresses: Vec::new(),
            database: None,
            certificates: None,
            backend: None,
            runtime: None,
        }
    }

    /// How long a hold lasts if its process dies. It is renewed every third of this, or of the
    /// [horizon](Self::horizon) if that is shorter. Default: 30 s.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = lease;
        self
    }

    /// The start of every key and channel. Clients share locks only if they share this.
    /// Default: `dlock:`.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.settings.prefix = prefix.into();
        self
    }

    /// How long to wait for a connection, and for how long a new call is retried after its first
    /// failure. Default: 3 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout = timeout;
        self
    }

    /// How long to wait for one reply. Replicas get a quarter of it to confirm. Default: 2 s.
    pub fn response_timeout(mut self, timeout: Duration) -> Self {
        self.settings.response_timeout = timeout;
        self
    }

    /// For how long a caller that is already waiting for a lock rides out an outage.
    /// Default: 45 s, which covers a failover with Sentinel's and Cluster's defaults.
    pub fn outage_tolerance(mut self, tolerance: Duration) -> Self {
        self.settings.outage_tolerance = tolerance;
        self
    }

    /// Adds the label `group` to a lock's metrics. Names make poor labels, since there is no end to
    /// them, so `group_of` should give one of a few.
    ///
    /// ```
    /// let builder = dlock::builder("redis://127.0.0.1")
    ///     .metrics_group(|name| name.split(':').next().unwrap_or_default().into());
    /// ```
    pub fn metrics_group(
        mut self,
        group_of: impl Fn(&str) -> String + Send + Sync + 'static,
    ) -> Self {
        self.settings.grouping = Some(dlock_core::Grouping(Arc::new(group_of)));
        self
    }

    /// The ACL user, in place of the URL's.
    pub fn username(mut self, username: impl Into<String>) -> Self {
        self.credentials.username = Some(username.into());
        self
    }

    /// The password, in place of the URL's. It needs no percent-encoding here.
    pub fn password(mut self, password: impl Into<String>) -> Self {
        self.credentials.password = Some(password.into());
        self
    }

    /// Asks `provider` before each new connection to a data server, for passwords that are rotated
    /// and tokens that expire. What it gives takes the place of the URL's user or password.
    ///
    /// It runs on the application's runtime. If it fails, or takes more than 100 ms, its last
    /// answer is tried first. It is asked often, so it should cache what is costly.
    ///
    /// ```
    /// let builder = dlock::builder("redis://127.0.0.1").credentials(|| async {
    ///     let token = std::fs::read_to_string("/run/secrets/redis")?;
    ///     Ok(dlock::Credentials::new("app", token.trim_end()))
    /// });
    /// ```
    pub fn credentials<F>(mut self, provider: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, ProviderError>> + Send + 'static,
    {
        self.settings.credentials = Some(CredentialsProvider::new(provider));
        self
    }

    /// The user for the Sentinels themselves, in place of the URL's `sentinelUsername`.
    pub fn sentinel_username(mut self, username: impl Into<String>) -> Self {
        self.sentinel_credentials.username = Some(username.into());
        self
    }

    /// The password for the Sentinels themselves, in place of the URL's `sentinelPassword`.
    pub fn sentinel_password(mut self, password: impl Into<String>) -> Self {
        self.sentinel_credentials.password = Some(password.into());
        self
    }

    /// Like [`credentials`](Self::credentials), for each new connection to a Sentinel.
    pub fn sentinel_credentials<F>(
        mut self,
        provider: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Credentials, ProviderError>> + Send + 'static,
    {
        self.settings.sentinel_credentials = Some(CredentialsProvider::new(provider));
        self
    }

    /// Dials `reachable` wherever a server is known as `announced`, for NAT and port forwards. Each
    /// is `HOST:PORT` or `HOST`. A bare `announced` matches every port, and a bare `reachable` keeps
    /// the port.
    pub fn map_address(
        mut self,
        announced: impl Into<String>,
        reachable: impl Into<String>,
    ) -> Self {
        self.mapped_addresses.push((announced.into(), reachable.into()));
        self
    }

    /// The database, in place of the URL's.
    pub fn database(mut self, database: u32) -> Self {
        self.database = Some(database);
        self
    }

    /// The longest that a hold is trusted after the last contact with its server, whatever its
    /// lease, and so how long new locks pause after a server has lost data. Give all clients of a
    /// deployment the same. Default: 30 s.
    pub fn horizon(mut self, horizon: Duration) -> Self {
        self.horizon = Some(horizon);
        self
    }

    /// Vouches that a server with no replicas runs with `appendfsync always`, and so has every lock
    /// after a restart. New locks then do not pause for one.
    pub fn assume_fsync_always(mut self) -> Self {
        self.settings.assume_fsync_always = true;
        self
    }

    /// Makes each grant and renewal wait for this many replicas, and fail with fewer. Locks are safe
    /// through a failover without that. It is for a server that hides its replicas, and for as long
    /// as clients of version 0.1 share the locks.
    pub fn replicas(mut self, replicas: u32) -> Self {
        self.settings.replicas = Some(replicas);
        self
    }

    /// Uses a server that is known to evict locks: one with an `allkeys-*` policy, or any evicting
    /// one for a lock that is shared with another library. An evicted lock has two holders.
    pub fn accept_eviction(mut self) -> Self {
        self.settings.accept_eviction = true;
        self
    }

    /// Vouches that the server never evicts keys, where it does not say. An evicted lock has two
    /// holders.
    pub fn assume_no_eviction(mut self) -> Self {
        self.settings.assume_no_eviction = true;
        self
    }

    /// Trusts the authorities in this PEM text, in place of the system's. A server that presents
    /// one of these very certificates is trusted under any name. Needs the `tls` feature.
    pub fn tls_root_ca(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.certificates.get_or_insert_default().root_ca = Some(pem.into());
        self
    }

    /// Presents this client certificate and its key, both as PEM text. Needs the `tls` feature.
    pub fn tls_identity(
        mut self,
        certificate: impl Into<Vec<u8>>,
        key: impl Into<Vec<u8>>,
    ) -> Self {
        self.certificates.get_or_insert_default().identity = Some((certificate.into(), key.into()));
        self
    }

    /// Chooses among the Redis clients that are built in. `memory://` needs none, and ignores it.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = Some(Choice::BuiltIn(backend));
        self
    }

    /// Opens every connection through a backend of your own, which also sees to certificates.
    pub fn custom_backend(mut self, backend: impl extend::Backend) -> Self {
        self.backend = Some(Choice::Custom(Arc::new(backend)));
        self
    }

    /// Chooses among the runtimes that are built in.
    pub fn runtime(mut self, runtime: Runtime) -> Self {
        self.runtime = Some(Choice::BuiltIn(runtime));
        self
    }

    /// Takes tasks, timers, the clock and randomness from a runtime of your own.
    pub fn custom_runtime(mut self, runtime: impl extend::Runtime) -> Self {
        self.runtime = Some(Choice::Custom(Arc::new(runtime)));
        self
    }

    /// Connects, and refuses a server that is set up so that it could lose a lock.
    ///
    /// # Cancel safety
    ///
    /// Dropping it closes whatever it had opened.
    pub async fn connect(self) -> Result<Client> {
        self.connect_lazy()?.connected().await
    }

    /// Gives a client at once, which connects in the background, so that a service can start while
    /// its server is down. Only a mistake in the settings is an error here. Calls on the client fail
    /// while the server is out of reach or unsafe, and [`Client::health`] says which.
    pub fn connect_lazy(self) -> Result<Client> {
        self.start_on(Runtime::of_caller(), false)
    }

    /// Connects with no async runtime; see [`blocking`](crate::blocking).
    pub fn connect_blocking(self) -> Result<Client> {
        self.start_on(Runtime::ALL[0], true)?.connected().block()
    }

    /// Brings together what the URLs and the methods have set.
    fn settle(&mut self) -> Result<()> {
        self.sources.iter().try_for_each(|source| source.target.clone().map(drop))?;
        let options = self.sources.first().map(|it| it.options.clone()).unwrap_or_default();
        if self.sources.iter().any(|source| source.options != options) {
            return Err(Error::BadInput(
                "settings apply to a whole quorum, so all its URLs must have the same".into(),
            ));
        }
        options.apply_to(&mut self.settings);
        self.settings.horizon = self.horizon.unwrap_or(self.settings.horizon);
        if options.tls_insecure {
            let certificates = self.certificates.get_or_insert_default();
            if certificates.root_ca.is_some() {
                return Err(Error::BadInput(
                    "a root CA is set, but the URL asks not to verify the server".into(),
                ));
            }
            certificates.insecure = true;
        }
        let map = &mut self.settings.address_map;
        self.mapped_addresses.iter().try_for_each(|(from, to)| map.add(from, to))
    }

    fn start_on(mut self, usual: Runtime, own_thread: bool) -> Result<Client> {
        self.settle()?;
        let targets = self.sources.iter().map(|source| self.target(source));
        let mut targets = targets.collect::<Result<Vec<_>>>()?;
        let backend = self.build_backend()?;
        let runtime = match self.runtime.unwrap_or(Choice::BuiltIn(usual)) {
            Choice::BuiltIn(runtime) => runtime.build(own_thread)?,
            Choice::Custom(runtime) => runtime,
        };
        let connector = Connector { settings: self.settings, backend, runtime };
        if self.is_quorum {
            connector.start_quorum(targets)
        } else {
            connector.start(targets.remove(0))
        }
    }

    #[cfg(feature = "memory")]
    fn build_memory_backend(&self, server: &InMemory) -> Result<Arc<dyn extend::Backend>> {
        let prefix = &self.settings.prefix;
        match (server, &self.backend) {
            _ if self.is_quorum => {
                Err(Error::BadInput("memory:// cannot be a server of a quorum".into()))
            }
            (_, Some(Choice::Custom(_))) => Err(Error::BadInput(
                "memory:// is a backend itself, and takes no custom one".into(),
            )),
            (InMemory::NewForEachClient, _) => Ok(super::memory::Server::new().backend_for(prefix)),
            (InMemory::Shared(server), _) => Ok(server.backend_for(prefix)),
        }
    }

    fn build_backend(&self) -> Result<Arc<dyn extend::Backend>> {
        #[cfg(feature = "memory")]
        if let Some(server) = self.sources.iter().find_map(|source| source.memory.as_ref()) {
            return self.build_memory_backend(server);
        }
        let configured = self.sources.iter().find_map(|source| source.configured.clone());
        match (configured, self.backend.clone(), &self.certificates) {
            (None, None, certificates) => Backend::preferred()?.build(certificates.as_ref()),
            (None, Some(Choice::BuiltIn(kind)), certificates) => kind.build(certificates.as_ref()),
            (None, Some(Choice::Custom(backend)), None) | (Some((_, backend)), None, None) => {
                Ok(backend)
            }
            (None, ..) => {
                Err(Error::BadInput("a custom backend sets the certificates itself".into()))
            }
            (Some((kind, backend)), Some(Choice::BuiltIn(chosen)), None) if chosen == kind => {
                Ok(backend)
            }
            (Some((kind, _)), ..) => Err(Error::BadInput(
                format!("a {kind} configuration sets the backend and the certificates itself")
                    .into(),
            )),
        }
    }

    fn target(&self, source: &Source) -> Result<Target> {
        let mut target = source.target.clone()?;
        let endpoint = &mut target.endpoint;
        endpoint.credentials.override_with(self.credentials.clone());
        endpoint.database = self.database.unwrap_or(endpoint.database);
        if let Discovery::Sentinel { credentials, .. } = &mut target.discovery {
            credentials.override_with(self.sentinel_credentials.clone());
        }
        if self.certificates.is_some() && !endpoint.tls {
            return Err(Error::BadInput(
                "certificates are set, but the URL is not rediss://".into(),
            ));
        }
        let root_ca = self.certificates.as_ref().and_then(|it| it.root_ca.as_deref());
        if root_ca.is_some_and(|pem| !String::from_utf8_lossy(pem).contains("BEGIN CERTIFICATE")) {
            return Err(Error::BadInput(
                "the root CA must be the text of a PEM certificate".into(),
            ));
        }
        Ok(target)
    }
}
