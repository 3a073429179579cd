//! A URL, or a Redis client's own configuration.

use std::fmt;
use std::sync::Arc;

use dlock_core::Result;
use dlock_core::target::Target;

use super::Backend;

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
///
/// `rediss` in place of `redis` means TLS, and `valkey` and `valkeys` work alike.
#[derive(Clone)]
pub struct Source {
    pub(super) target: Result<Target>,
    /// The backend that a configuration belongs to.
    pub(super) configured: Option<(Backend, Arc<dyn dlock_core::backend::Backend>)>,
}

impl Source {
    fn configured(
        kind: Backend,
        parts: Result<(impl dlock_core::backend::Backend, Target)>,
    ) -> Self {
        match parts {
            Ok((backend, target)) => {
                Self { target: Ok(target), configured: Some((kind, Arc::new(backend))) }
            }
            Err(error) => Self { target: Err(error), configured: None },
        }
    }
}

impl From<&str> for Source {
    fn from(url: &str) -> Self {
        Self { target: Target::parse(url), configured: None }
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
