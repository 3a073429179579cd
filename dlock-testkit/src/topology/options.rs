use std::time::Duration;

use crate::ServerBuilder;

/// The shape of a deployment. Each topology ignores what does not apply to it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) server: ServerBuilder,
    pub(super) replicas: usize,
    pub(super) quorum_size: usize,
    pub(super) failure_timeout: Duration,
    pub(super) proxied: bool,
    pub(super) stock_timeouts: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            server: ServerBuilder::default(),
            replicas: 1,
            quorum_size: 3,
            failure_timeout: Duration::from_secs(2),
            proxied: false,
            stock_timeouts: false,
        }
    }
}

impl Options {
    /// The settings of every data server: program, password, TLS, persistence and so on.
    /// Sentinels take only the program and TLS.
    pub fn server(self, server: ServerBuilder) -> Self {
        Self { server, ..self }
    }

    /// How many replicas each primary has. The default is 1.
    pub fn replicas(self, replicas: usize) -> Self {
        Self { replicas, ..self }
    }

    /// How many servers a quorum has. The default is 3.
    pub fn quorum_size(self, quorum_size: usize) -> Self {
        Self { quorum_size, ..self }
    }

    /// How long a server may be silent before Sentinel or Cluster takes it for dead. The default
    /// is 2 s. Sentinels ping once a second, so with 1 s or less a mere reconnect can look like death.
    pub fn failure_timeout(self, failure_timeout: Duration) -> Self {
        Self { failure_timeout, ..self }
    }

    /// Leaves the timing of Sentinel and Cluster as Redis ships it, whatever the
    /// [failure timeout](Self::failure_timeout). A failover after a crash then takes 15 s or more.
    pub fn stock_timeouts(self) -> Self {
        Self { stock_timeouts: true, ..self }
    }

    /// Puts a [`Proxy`](crate::Proxy) in front of each data server, and has the server announce it
    /// as its address.
    ///
    /// Under Sentinel and in a Cluster, replicas and Sentinels use that address too, so they share
    /// the proxy's faults and show in its counters. The Cluster bus, and connections to a Sentinel,
    /// stay direct.
    pub fn proxied(self) -> Self {
        Self { proxied: true, ..self }
    }
}
