//! Which servers to talk to.

mod dotnet;
mod mapping;
mod options;
#[cfg(test)]
mod secrecy_test;
mod url;

use std::fmt;
use std::path::PathBuf;

pub use self::mapping::AddressMap;
pub use self::options::UrlOptions;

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

    /// Reads `host` or `host:port` as a user typed it. Anything else may hold a password.
    fn typed(text: &str, default_port: u16) -> Option<Self> {
        let address = Self::parse(text).filter(Self::is_plausible);
        address.or_else(|| Some(Self::tcp(text, default_port)).filter(Self::is_plausible))
    }

    fn is_plausible(&self) -> bool {
        let is_name = |host: &str| {
            host.starts_with(|first| first != '-')
                && host.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it))
        };
        self.host().is_some_and(|host| is_name(host) || host.parse::<std::net::Ipv6Addr>().is_ok())
    }

    pub(crate) fn host(&self) -> Option<&str> {
        match self {
            Self::Tcp(host, _) => Some(host),
            Self::Unix(_) => None,
        }
    }

    fn tcp(host: &str, port: u16) -> Self {
        Self::Tcp(host.trim_matches(['[', ']']).into(), port)
    }

    pub(crate) fn port(&self) -> Option<u16> {
        match self {
            Self::Tcp(_, port) => Some(*port),
            Self::Unix(_) => None,
        }
    }

    pub(crate) fn is_loopback(&self) -> bool {
        self.host().is_some_and(|host| {
            host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
        })
    }

    /// Whether whoever listens here could have listened at `other` too.
    pub(crate) fn is_on_host_of(&self, other: &Self) -> bool {
        self.host().is_some() && self.host() == other.host()
            || self.is_loopback() && other.is_loopback()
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

/// A user name and a password. `Debug` hides both, since `redis://PASSWORD@host` is a common slip.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Credentials {
    /// The ACL user; the default user if `None`.
    pub username: Option<String>,
    /// The password.
    pub password: Option<String>,
}

impl Credentials {
    /// The credentials of an ACL user.
    pub fn new(username: impl Into<String>, password: impl Into<String>) -> Self {
        Self { username: Some(username.into()), password: Some(password.into()) }
    }

    /// A password for the user that is named elsewhere, or else for the default user.
    pub fn password(password: impl Into<String>) -> Self {
        Self { username: None, password: Some(password.into()) }
    }

    /// Takes whatever `other` has in place of its own.
    #[doc(hidden)]
    pub fn override_with(&mut self, other: Self) {
        self.username = other.username.or(self.username.take());
        self.password = other.password.or(self.password.take());
        if self.username.as_ref().is_some_and(|name| name != "default") {
            // Both clients would otherwise skip the login, and act as the default user.
            self.password.get_or_insert_default();
        }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

/// Certificates for TLS, each as PEM. `Debug` hides them.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Certificates {
    /// The authorities to trust in place of the system's, or a server's own certificate.
    pub root_ca: Option<Vec<u8>>,
    /// The client's certificate chain and its private key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    /// Whether to take any certificate that a server presents.
    pub insecure: bool,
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
