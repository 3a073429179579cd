//! Which servers to talk to.

mod url;

use std::fmt;
use std::path::PathBuf;

/// Where a server listens.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Address {
    /// A host name or IP address, without brackets, and a port.
    Tcp(String, u16),
    /// A unix socket.
    Unix(PathBuf),
}

impl Address {
    /// Reads `host:port`, where an IPv6 host may or may not be in brackets.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        Some(Self::tcp(host, port.parse().ok()?))
    }

    fn tcp(host: &str, port: u16) -> Self {
        Self::Tcp(host.trim_matches(['[', ']']).into(), port)
    }

    /// Whether whoever listens here could have listened at `other` too.
    pub(crate) fn is_on_host_of(&self, other: &Self) -> bool {
        let is_local = |host: &str| {
            host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
        };
        match (self, other) {
            (Self::Tcp(a, _), Self::Tcp(b, _)) => a == b || is_local(a) && is_local(b),
            _ => false,
        }
    }

    /// Fills in the host that Cluster leaves out when it means "the one you are talking to".
    pub(crate) fn or_host_of(self, asked: &Self) -> Self {
        match (self, asked) {
            (Self::Tcp(host, port), Self::Tcp(asked, _)) if host.is_empty() => {
                Self::Tcp(asked.clone(), port)
            }
            (address, _) => address,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

/// A user name and a password. `Debug` hides the password.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Credentials {
    /// The ACL user; the default user if `None`.
    pub username: Option<String>,
    /// The password.
    pub password: Option<String>,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

/// Certificates for TLS, each as PEM. `Debug` hides them.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Certificates {
    /// The authorities to trust, in place of the system's.
    pub root_ca: Option<Vec<u8>>,
    /// The client's certificate chain and its private key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl fmt::Debug for Certificates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Certificates").finish_non_exhaustive()
    }
}

/// One server and how to log in to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// Where it listens.
    pub address: Address,
    /// Who to log in as.
    pub credentials: Credentials,
    /// The database to select.
    pub database: u32,
    /// Whether to use TLS. A backend that cannot must fail.
    pub tls: bool,
}

impl Endpoint {
    pub(crate) fn at(&self, address: Address) -> Self {
        Self { address, ..self.clone() }
    }
}

/// How to find the server that has a lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Discovery {
    /// The address is a primary, or a node of a Cluster.
    Direct,
    /// The addresses are nodes of a Cluster.
    Cluster,
    /// The addresses are Sentinels.
    Sentinel {
        /// The name under which they monitor the primary.
        service: String,
        /// How to log in to the Sentinels themselves.
        credentials: Credentials,
    },
}

/// A deployment: what one URL names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The first address, and how to log in to every data server.
    pub endpoint: Endpoint,
    /// More addresses at which to start discovery.
    pub more_seeds: Vec<Address>,
    /// What the addresses are.
    pub discovery: Discovery,
}

impl Target {
    pub(crate) fn seeds(&self) -> Vec<Address> {
        [&self.endpoint.address].into_iter().chain(&self.more_seeds).cloned().collect()
    }
}
