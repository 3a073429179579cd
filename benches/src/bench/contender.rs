//! Who is measured, and what each can do.

use super::Setting;
use super::workload::Workload;
use crate::executor::Executor;
use crate::protocol::{Library, Topology};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Contender {
    /// redis-rs on tokio, the default cell
    Dlock,
    /// redis-rs on async-std
    DlockAsyncStd,
    /// fred on tokio
    DlockFred,
    /// fred on async-std
    DlockFredAsyncStd,
    /// The blocking API, a thread for each task; measured only if named
    DlockBlocking,
    /// The default cell, with `WAIT` denied so that no replica confirms; only with a replica
    DlockUnconfirmed,
    Rslock,
    /// rslock, trying again sooner than by default
    RslockEager,
    Rlock,
    /// rlock, trying again sooner than by default
    RlockEager,
    Redisson,
    /// Its semaphore whose permits expire, as dlock's do
    RedissonLeased,
    Rueidislock,
    Redsync,
    /// redsync, trying again sooner than by default
    RedsyncEager,
    /// A limit: one PING in place of the lock
    RoundTrip,
    /// The same under async-std
    RoundTripAsyncStd,
    /// A limit: one task in the critical section, with no lock
    NoLock,
    /// The same under async-std
    NoLockAsyncStd,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Dlock,
    Peer,
    Limit,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Host {
    Rust(Executor),
    Java,
    Go,
}

impl Contender {
    pub fn library(self) -> Library {
        match self {
            Self::Dlock | Self::DlockAsyncStd | Self::DlockBlocking => Library::DlockRedisRs,
            Self::DlockFred | Self::DlockFredAsyncStd => Library::DlockFred,
            Self::DlockUnconfirmed => Library::DlockUnconfirmed,
            Self::Rslock | Self::RslockEager => Library::Rslock,
            Self::Rlock | Self::RlockEager => Library::Rlock,
            Self::Redisson => Library::Redisson,
            Self::RedissonLeased => Library::RedissonLeased,
            Self::Rueidislock => Library::Rueidislock,
            Self::Redsync | Self::RedsyncEager => Library::Redsync,
            Self::RoundTrip | Self::RoundTripAsyncStd => Library::RoundTrip,
            Self::NoLock | Self::NoLockAsyncStd => Library::NoLock,
        }
    }

    pub fn host(self) -> Host {
        match self {
            Self::DlockAsyncStd
            | Self::DlockFredAsyncStd
            | Self::RoundTripAsyncStd
            | Self::NoLockAsyncStd => Host::Rust(Executor::AsyncStd),
            Self::DlockBlocking => Host::Rust(Executor::Threads),
            Self::Redisson | Self::RedissonLeased => Host::Java,
            Self::Rueidislock | Self::Redsync | Self::RedsyncEager => Host::Go,
            _ => Host::Rust(Executor::Tokio),
        }
    }

    pub fn role(self) -> Role {
        match self.library() {
            Library::DlockRedisRs | Library::DlockFred | Library::DlockUnconfirmed => Role::Dlock,
            Library::RoundTrip | Library::NoLock => Role::Limit,
            _ => Role::Peer,
        }
    }

    pub fn polls(self) -> bool {
        matches!(self.library(), Library::Rslock | Library::Rlock | Library::Redsync)
    }

    pub fn is_eager(self) -> bool {
        matches!(self, Self::RslockEager | Self::RlockEager | Self::RedsyncEager)
    }

    /// None for a library that leaves renewal to the application.
    pub fn renewals_per_lease(self) -> Option<u32> {
        match self {
            Self::Rlock | Self::Rueidislock => Some(2),
            _ => (self == Self::Redisson || self.role() == Role::Dlock).then_some(3),
        }
    }

    pub fn runs(self, workload: Workload) -> bool {
        match (self, workload) {
            _ if self.role() == Role::Dlock => true,
            (Self::RoundTrip | Self::RoundTripAsyncStd, _) => workload == Workload::Solo,
            (Self::NoLock | Self::NoLockAsyncStd, _) => {
                matches!(workload, Workload::Stock | Workload::Sale)
            }
            (Self::RedissonLeased, _) => workload == Workload::Semaphore,
            // No other peer releases a lock that is dropped.
            (_, Workload::Solo) => self.library() == Library::Rlock,
            // With no contention, the pause between tries never comes.
            (
                _,
                Workload::Orders
                | Workload::SaleSolo
                | Workload::SoloAwaited
                | Workload::Loop
                | Workload::Spread,
            ) => !self.is_eager(),
            (
                _,
                Workload::Hot | Workload::Sale | Workload::Stock | Workload::Pods | Workload::Relay,
            ) => true,
            (_, Workload::Reads) => self == Self::Redisson || self.library() == Library::Rlock,
            (_, Workload::Semaphore) => self == Self::Redisson,
            (_, Workload::Plain) => matches!(self.library(), Library::Rslock | Library::Redsync),
            (_, Workload::Hold) => self.renewals_per_lease().is_some(),
            (_, Workload::Scaling) => false,
        }
    }

    pub fn supports(self, setting: Setting) -> bool {
        let has_one_thread_mode = self.host() != Host::Java;
        let reaches_topology = match setting.topology {
            topology if self == Self::DlockUnconfirmed => topology == Topology::Replica,
            _ if self.role() != Role::Peer => true,
            Topology::Single | Topology::Replica => true,
            Topology::Sentinel => false,
            Topology::Cluster => self.library() != Library::Rlock,
            // Redisson has deprecated its RedLock.
            Topology::Quorum => matches!(self.library(), Library::Rslock | Library::Redsync),
        };
        reaches_topology && (setting.threads > 1 || has_one_thread_mode)
    }
}
