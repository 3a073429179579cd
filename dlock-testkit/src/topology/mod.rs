//! Deployments of several servers.

mod cluster;
mod deployment;
mod migration;
mod nodes;
mod options;
mod quorum;
mod replicated;
mod replication;
mod sentinel;
pub(crate) mod slots;

use std::{fmt, str::FromStr};

pub use cluster::Cluster;
pub use deployment::Deployment;
pub use migration::Migration;
pub use options::Options;
pub use quorum::Quorum;
pub use replicated::Replicated;
pub use sentinel::Sentinel;

use crate::Error;

/// A way to deploy servers. As text, it is its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Topology {
    /// One server.
    Single,
    /// A primary with replicas, and no automatic failover.
    Replicated,
    /// A primary with replicas, watched by three Sentinels.
    Sentinel,
    /// A Cluster of three primaries.
    Cluster,
    /// Independent servers.
    Quorum,
}

impl Topology {
    /// Every topology.
    pub const ALL: [Self; 5] =
        [Self::Single, Self::Replicated, Self::Sentinel, Self::Cluster, Self::Quorum];

    fn name(self) -> &'static str {
        match self {
            Self::Single => "single",
            Self::Replicated => "replicated",
            Self::Sentinel => "sentinel",
            Self::Cluster => "cluster",
            Self::Quorum => "quorum",
        }
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Topology {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = Self::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(text));
        found.ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Error::invalid(format!("{text:?} is no topology: choose one of {names}"))
        })
    }
}
