//! A URL, or a Redis client's own configuration.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use dlock_core::Result;
use dlock_core::target::{Target, UrlOptions};

use super::Backend;
#[cfg(feature = "memory")]
use super::memory::Server;

const MEMORY_SCHEME: &str = "memory://";

/// What names a deployment. It converts from a URL, and from the application's own
/// `redis::ConnectionInfo`, `redis::Client` or `fred::types::config::Config`. Of those dlock takes
/// the addresses, credentials, database and TLS settings, and opens connections of its own.
///
/// | URL | Deployment |
/// |---|---|
/// | `redis://[user:password@]host[:port][/db]` | one primary and its replicas, or a Cluster by one of its nodes |
/// | `redis+unix:///path[?db=n&user=u&pass=p]` | a unix socket |
/// | `redis-cluster://host:port?node=host:port` | a Cluster |
/// | `redis-sentinel://host:port?sentinelServiceName=name&node=host:port` | Sentinels; also `sentinelUsername`, `sentinelPassword` |
/// | `memory://`, `memory://name` | with the feature `memory`, a server inside the process: a new one for each client, or the one of that name |
///
/// `rediss` in place of `redis` means TLS, and `valkey` and `valkeys` work alike. A .NET
/// connection string, such as `host:6380,password=secret,ssl=True`, serves as a URL too.
///
/// The parameters `replicas=N`, `horizon=45s`, `assume_no_eviction`, `accept_eviction` and
/// `assume_fsync_always` do what the [`Builder`](crate::Builder)'s methods of those names do.
/// `#insecure` or `ssl_cert_reqs=none` turns off the check of the server's certificate.
#[derive(Clone)]
pub struct Source {
    pub(super) target: Result<Target>,
    pub(super) options: UrlOptions,
    /// The backend that a configuration belongs to.
    pub(super) configured: Option<(Backend, Arc<dyn dlock_core::backend::Backend>)>,
    #[cfg(feature = "memory")]
    pub(super) memory: Option<InMemory>,
}

/// Which server inside the process.
#[cfg(feature = "memory")]
#[derive(Clone)]
pub(super) enum InMemory {
    NewForEachClient,
    Shared(Server),
}

impl Source {
    /// The horizon that the URL sets, if it does.
    pub fn horizon(&self) -> Option<Duration> {
        self.options.horizon
    }

    fn new(target: Result<Target>) -> Self {
        Self {
            target,
            options: UrlOptions::default(),
            configured: None,
            #[cfg(feature = "memory")]
            memory: None,
        }
    }

    #[cfg(feature = "memory")]
    fn in_memory(server: InMemory) -> Self {
        // The address only names the server in messages.
        let target = Target::parse("redis://memory").map(|mut target| {
            target.endpoint.address = crate::extend::Address::Unix("memory".into());
            target
        });
        Self { memory: Some(server), ..Self::new(target) }
    }

    #[cfg(feature = "memory")]
    fn memory_url(name: &str) -> Self {
        Self::in_memory(match name {
            "" => InMemory::NewForEachClient,
            name => InMemory::Shared(Server::named(name)),
        })
    }

    #[cfg(not(feature = "memory"))]
    fn memory_url(_name: &str) -> Self {
        Self::new(Err(crate::Error::BadInput("memory:// needs dlock's `memory` feature".into())))
    }

    #[cfg(any(feature = "redis-rs", feature = "fred"))]
    fn configured(
        kind: Backend,
        parts: Result<(impl dlock_core::backend::Backend, Target)>,
    ) -> Self {
        match parts {
            Ok((backend, target)) => {
                Self { configured: Some((kind, Arc::new(backend))), ..Self::new(Ok(target)) }
            }
            Err(error) => Self::new(Err(error)),
        }
    }
}

impl From<&str> for Source {
    fn from(url: &str) -> Self {
        match url.trim().split_at_checked(MEMORY_SCHEME.len()) {
            Some((scheme, name)) if scheme.eq_ignore_ascii_case(MEMORY_SCHEME) => {
                Self::memory_url(name)
            }
            _ => match Target::parse_with_options(url) {
                Ok((target, options)) => Self { options, ..Self::new(Ok(target)) },
                Err(error) => Self::new(Err(error)),
            },
        }
    }
}

impl From<&String> for Source {
    fn from(url: &String) -> Self {
        url.as_str().into()
    }
}

impl From<String> for Source {
    fn from(url: String) -> Self {
        url.as_str().into()
    }
}

#[cfg(feature = "memory")]
impl From<&Server> for Source {
    fn from(server: &Server) -> Self {
        Self::in_memory(InMemory::Shared(server.clone()))
    }
}

#[cfg(feature = "redis-rs")]
impl From<redis::ConnectionInfo> for Source {
    fn from(config: redis::ConnectionInfo) -> Self {
        Self::configured(Backend::RedisRs, dlock_redis_rs::RedisRs::from_config(config))
    }
}

#[cfg(feature = "redis-rs")]
impl From<redis::Client> for Source {
    fn from(client: redis::Client) -> Self {
        client.get_connection_info().clone().into()
    }
}

#[cfg(feature = "fred")]
impl From<fred::types::config::Config> for Source {
    fn from(config: fred::types::config::Config) -> Self {
        Self::configured(Backend::Fred, dlock_fred::Fred::from_config(config))
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").field(&self.target).finish()
    }
}

#[cfg(all(test, not(feature = "memory")))]
mod tests {
    use super::*;

    #[test]
    fn a_memory_url_names_the_feature_that_it_needs() {
        let error = Source::from("memory://").target.unwrap_err();
        assert!(error.to_string().contains("`memory` feature"), "{error}");
    }
}
