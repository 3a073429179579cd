//! What a test is given: its cell, its servers, and a key prefix of its own.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use dlock::{Builder, Client, Source};
use dlock_testkit::{Deployment, Options, Proxy, Server, Topology};
use futures::future::RemoteHandle;

use super::cell::Cell;
use super::waiting::eventually;

/// Outlasts any test, so a lock that becomes free was released and did not just expire.
pub const LONG_LEASE: Duration = Duration::from_secs(600);
/// Can be waited out, and still leaves a busy machine time to renew.
pub const SHORT_LEASE: Duration = Duration::from_secs(3);
/// The least that dlock allows, and so the shortest pause after a loss of data.
pub const SHORT_HORIZON: Duration = Duration::from_secs(10);
const DEFAULT_HORIZON: Duration = Duration::from_secs(30);
/// A busy machine must not pass for a server that is down.
const TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Clone)]
pub struct Context {
    pub cell: Cell,
    pub topology: Topology,
    pub prefix: String,
    pub lease: Duration,
    pub horizon: Duration,
    /// Whether its servers evict keys with a TTL.
    pub(super) evicts: bool,
    pub(super) own: Option<Arc<Deployment>>,
    /// In place of the deployment's.
    urls: Option<Vec<String>>,
}

impl Context {
    pub(super) fn new(cell: Cell, topology: Topology) -> Self {
        static TESTS: AtomicU32 = AtomicU32::new(0);
        let prefix = format!("test{}:", TESTS.fetch_add(1, Relaxed));
        Self {
            cell,
            topology,
            prefix,
            lease: LONG_LEASE,
            horizon: DEFAULT_HORIZON,
            evicts: false,
            own: None,
            urls: None,
        }
    }

    /// The same context on new servers of its topology, which are this test's alone to break.
    /// They stop with the last clone of the result.
    pub fn with_own_servers(&self, options: &Options) -> Result<Self> {
        self.require_real_server();
        let own = Deployment::start_with(self.topology, options)?;
        if self.evicts {
            own.servers().iter().try_for_each(super::evicting::make_evict)?;
        }
        Ok(Self { own: Some(Arc::new(own)), urls: None, ..self.clone() })
    }

    /// Like [`Self::with_own_servers`], with a proxy before each.
    pub fn with_proxy(&self) -> Result<Self> {
        self.with_own_servers(&Options::default().proxied())
    }

    /// The same context, for clients that go past the proxy of a single server.
    pub fn direct(&self) -> Self {
        self.with_urls(vec![self.server().url()])
    }

    pub fn with_urls(&self, urls: Vec<String>) -> Self {
        Self { urls: Some(urls), ..self.clone() }
    }

    pub fn with_lease(&self, lease: Duration) -> Self {
        Self { lease, ..self.clone() }
    }

    pub fn with_horizon(&self, horizon: Duration) -> Self {
        Self { horizon, ..self.clone() }
    }

    /// The test's own servers, or else those that all tests of its topology share.
    pub fn deployment(&self) -> &Deployment {
        static SHARED: [OnceLock<Deployment>; Topology::ALL.len()] =
            [const { OnceLock::new() }; Topology::ALL.len()];
        self.require_real_server();
        self.own.as_deref().unwrap_or_else(|| {
            SHARED[self.topology as usize].get_or_init(|| {
                let never_fails_over = Options::default().failure_timeout(Duration::from_secs(60));
                Deployment::start_with(self.topology, &never_fails_over).expect("servers start")
            })
        })
    }

    pub fn server(&self) -> &Server {
        self.deployment().as_single().expect("the topology is a single server")
    }

    pub fn proxy(&self) -> &Proxy {
        self.deployment().proxy_of(self.server()).expect("the server has a proxy")
    }

    pub fn urls(&self) -> Vec<String> {
        self.urls.clone().unwrap_or_else(|| self.deployment().urls())
    }

    pub fn builder(&self) -> Builder {
        match self.topology {
            Topology::Quorum => self.configure(dlock::quorum(self.urls())),
            _ if self.cell.is_in_memory => self.builder_for(&self.memory()),
            _ => self.builder_for(&self.urls()[0]),
        }
    }

    pub fn builder_for(&self, source: impl Into<Source>) -> Builder {
        self.configure(dlock::builder(source))
    }

    /// Gives `builder` this test's cell, prefix, lease and horizon, and generous timeouts.
    pub fn configure(&self, builder: Builder) -> Builder {
        let builder = builder.backend(self.cell.backend).runtime(self.cell.runtime);
        let builder = builder.connect_timeout(TIMEOUT).response_timeout(TIMEOUT);
        builder.prefix(&self.prefix).lease(self.lease).horizon(self.horizon)
    }

    pub async fn connect(&self) -> Result<Client> {
        Ok(self.builder().connect().await?)
    }

    /// Two clients, which share nothing but the servers.
    pub async fn pair(&self) -> Result<(Client, Client)> {
        Ok((self.connect().await?, self.connect().await?))
    }

    /// Starts a task on the cell's runtime. Dropping the handle cancels it.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> RemoteHandle<T> {
        self.cell.spawn(task)
    }

    /// A name that no other test uses, for keys to which dlock adds no prefix.
    pub fn unique(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn lock_key(&self, name: &str) -> String {
        self.unique(&format!("lock:{name}"))
    }

    /// This test's keys, but for token marks and the records of terms, which are meant to stay,
    /// and the set of expiries, which is cleared later.
    pub fn keys(&self) -> Result<Vec<String>> {
        let (mark, term) = (self.unique("token"), self.unique("term"));
        let mut keys = match self.cell.is_in_memory {
            true => self.keys_in_memory()?,
            false => self.deployment().keys(&self.unique("*"))?,
        };
        keys.retain(|key| {
            !key.starts_with(&mark) && !key.starts_with(&term) && *key != self.unique("expiries")
        });
        Ok(keys)
    }

    /// This test's channels that a waiter has subscribed to.
    pub fn channels(&self) -> Result<Vec<String>> {
        let revocations = self.unique("revoked:");
        Ok(self.all_channels()?.into_iter().filter(|it| !it.starts_with(&revocations)).collect())
    }

    fn all_channels(&self) -> Result<Vec<String>> {
        if self.cell.is_in_memory {
            return self.channels_in_memory();
        }
        let (pattern, mut channels) = (format!("*{}*", self.prefix), Vec::new());
        for server in self.deployment().primaries()? {
            let sharded = (server.version().major >= 7).then_some("SHARDCHANNELS");
            for kind in sharded.into_iter().chain(["CHANNELS"]) {
                channels.extend(server.query::<Vec<String>>(&["PUBSUB", kind, &pattern])?);
            }
        }
        Ok(channels)
    }

    pub async fn wait_until_subscribed(&self) -> Result<()> {
        eventually("a waiter subscribes", async || Ok(!self.channels()?.is_empty())).await
    }

    pub async fn wait_until_no_keys(&self) -> Result<()> {
        eventually("no key is left", async || Ok(self.keys()?.is_empty())).await
    }
}
